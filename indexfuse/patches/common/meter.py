"""What one worker has done since its warm-up, as samples. Nothing here waits for the device."""

import collections
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import indexfuse
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.sharding.shards import exchanges
from indexfuse.kernels.common.counters import CounterReader, Counters
from indexfuse.kernels.common.launch import compiled_variants
from indexfuse.patches.common import metrics
from indexfuse.patches.common.fault_log import MEANINGS

READ_SECONDS = 1.0
# A worker whose samples nobody has taken for so long logs them.
LOG_SECONDS = 300.0
STOCK = "stock"
_KERNELS = ("project", "prepare", "score", "select", "attention")
_SLOW_CAUSES = {"scratch_full": "overflow_rows", "gate_missed": "redone_rows"}


class Meter:
    """`publish` is called with all samples whenever the device's counters have been read anew."""

    def __init__(
        self, mode: Mode | None, ranks: Sequence[int], log: logging.Logger, why_unread: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:  # fmt: skip
        self._mode, self._ranks, self._reader = mode, tuple(map(str, ranks)), CounterReader()
        self._log, self._why_unread, self._clock = log, why_unread, clock
        self.publish: Callable[[list[metrics.Sample]], None] | None = None
        self._steps: collections.Counter[tuple[str, str]] = collections.Counter()
        self._first: Counters | None = None
        self._counted, self._warm_variants = Counters(), 0
        self._is_stale, self._read_at, self._taken_at = False, -READ_SECONDS, clock()

    def step(self, run: Callable[[], Any], tokens: int = 0) -> Any:
        """`tokens` is needed only in an engine that chooses the front by it."""
        if not self._steps:
            # The first reading holds what the engine's dummy batches counted.
            self._warm_variants, self._is_stale = compiled_variants(), True
        self.poll()
        exchanged, result = exchanges.total(), run()
        path = self._mode.path_of(tokens) if self._mode else STOCK
        self._steps[path, "whole" if exchanges.total() == exchanged else "split"] += 1
        self._is_stale = True
        return result

    def poll(self) -> None:
        """An idle worker must call this too, or its last second of work stays uncounted."""
        if (counters := self._reader.collect()) is not None:
            self._first = self._first or counters
            self._counted = counters.since(self._first)
            self._report()
        if self._is_stale and not self._reader.is_pending and self._clock() >= self._read_at + READ_SECONDS:
            self._is_stale, self._read_at = False, self._clock()
            self._reader.request()
            if not self._reader.is_pending:
                self._report()

    def take(self) -> list[metrics.Sample]:
        self._taken_at = self._clock()
        return self._samples()

    def _report(self) -> None:
        if self.publish:
            self.publish(self.take())
        elif self._clock() >= self._taken_at + LOG_SECONDS:
            counts = [
                f"{name.removeprefix('indexfuse_')}{{{','.join(labels[len(self._ranks) :])}}} {value}"
                for name, labels, value in self.take()
                if value and name != metrics.INFO.name
            ]
            self._log.info("indexfuse: %s, so its metrics are here: %s.", self._why_unread, ", ".join(counts))

    def _samples(self) -> list[metrics.Sample]:
        mode, counted = self._mode, self._counted._asdict()
        about = (
            indexfuse.__version__,
            mode.path if mode else STOCK,
            str(bool(mode and mode.invariant)).lower(),
        )
        values: list[tuple[metrics.Metric, tuple[str, ...], int]] = [
            (metrics.INFO, about, 1),
            *((metrics.STEPS, labels, count) for labels, count in self._steps.items()),
            *((metrics.LAUNCHES, (kernel,), counted[f"{kernel}_launches"]) for kernel in _KERNELS),
            *((metrics.FAULTS, (kind,), counted[kind]) for kind in MEANINGS),
            *((metrics.SLOW_ROWS, (cause,), counted[name]) for cause, name in _SLOW_CAUSES.items()),
            (metrics.LATE_COMPILES, (), compiled_variants() - self._warm_variants if self._steps else 0),
        ]
        return [(metric.name, (*self._ranks, *labels), value) for metric, labels, value in values]
