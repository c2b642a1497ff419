"""Each of SGLang's workers writes its metrics where the server's /metrics reads its own."""

import logging
import os
from typing import Any

from sglang.srt.runtime_context import get_observability, get_parallel

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.common.indexer_patch import applied_mode
from indexfuse.patches.common.meter import Meter
from indexfuse.patches.common.metrics import METRICS, RANK_LABELS, Sample
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.engine import ENGINE
from indexfuse.patches.sglang.targets import IDLE, READY, RUNNER


class SharedFiles:
    def __init__(self) -> None:
        # It chooses its storage when it is first imported, so only now.
        from prometheus_client import Counter, Gauge

        self._written: dict[tuple[str, tuple[str, ...]], int] = {}
        self._metrics: dict[str, Any] = {}
        for name, metric in METRICS.items():
            described = (name, metric.meaning, (*RANK_LABELS, *metric.labels))
            self._metrics[name] = (
                Counter(*described, registry=None)
                if metric.is_counter
                else Gauge(*described, registry=None, multiprocess_mode="max")
            )

    def write(self, samples: list[Sample]) -> None:
        for name, labels, value in samples:
            self._metrics[name].labels(*labels).inc(value - self._written.get((name, labels), 0))
            self._written[name, labels] = value


def _start_meter(context: PatchContext, scheduler: Any) -> Meter:
    parallel, is_on = get_parallel(), get_observability().enable_metrics
    meter = Meter(
        applied_mode(context),
        (releases.data_parallel_rank(scheduler), parallel.pp_rank, parallel.tp_rank),
        logging.getLogger(ENGINE.logger),
        "this worker shares no folder with a /metrics route" if is_on else "--enable-metrics is off",
    )
    if is_on and "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        meter.publish = SharedFiles().write
        meter.publish(meter.take())
    return meter


def declare(context: PatchContext) -> None:
    meter: Meter | None = None

    @context.wrap(READY)
    def start_counting(call: Call, self: Any) -> Any:
        nonlocal meter
        meter = meter or _start_meter(context, self)
        return call()

    @context.wrap(f"{RUNNER}.forward")
    def count_step(call: Call, self: Any, forward_batch: Any) -> Any:
        if meter is None or self.is_draft_worker:
            return call()
        # Under data-parallel attention, a rank takes these for as long as another has work.
        if forward_batch.forward_mode.is_idle():
            meter.poll()
            return call()
        return meter.step(call)

    @context.wrap(IDLE)
    def catch_up(call: Call) -> Any:
        if meter:
            meter.poll()
        return call()
