"""Bring the faults that the kernels count on the device, and a slow path that lasts, into the engine's log."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from indexfuse.hooks import Call, NotNeeded, Patch, PatchContext
from indexfuse.hooks.engine import Engine
from indexfuse.patches.common.indexer_patch import applied_mode

if TYPE_CHECKING:
    from indexfuse.kernels.common.counters import CounterReader, Counters

INTERVAL_SECONDS = 60.0
# Looks in a row that must each find rows without room in the scratch.
PERSISTENT = 3
MEANINGS = {
    "nan_rows": "rows with NaN scores",
    "bad_pages": "reads of a page outside the pool",
    "bad_slots": "slots outside the pool or beyond int32",
    "bad_positions": "positions outside the RoPE table",
}


class FaultLog:
    """Looks at most once an interval, and never waits for the device."""

    def __init__(
        self, reader: "CounterReader", log: logging.Logger, scratch_bytes: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:  # fmt: skip
        self._reader, self._log, self._scratch_mib, self._clock = reader, log, scratch_bytes >> 20, clock
        self._due, self._slow_looks = clock(), 0
        self._seen: Counters | None = None

    def poll(self) -> None:
        if (counters := self._reader.collect()) is not None:
            # The first reading holds what the engine's dummy batches counted.
            new, self._seen = counters.since(self._seen or counters), counters
            if faults := [
                f"{count} {what}" for name, what in MEANINGS.items() if (count := getattr(new, name))
            ]:
                self._log.warning(
                    "indexfuse counted %s since its last look. Answers may be wrong.", ", ".join(faults)
                )
            self._note_slow_rows(new.overflow_rows)
        if self._clock() >= self._due:
            self._due = self._clock() + INTERVAL_SECONDS
            self._reader.request()

    def _note_slow_rows(self, rows: int) -> None:
        if self._slow_looks >= PERSISTENT:
            return
        self._slow_looks = self._slow_looks + 1 if rows else 0
        if self._slow_looks == PERSISTENT:
            self._log.warning(
                "indexfuse: for minutes now, decode steps have had more scores than fit in %d MiB. They are "
                "right, but slower. Raise INDEXFUSE_SCRATCH_MIB: each million keys in a batch need 4.",
                self._scratch_mib,
            )


def fault_log_patch(engine: Engine, warm_up: str, step: str, tested: str) -> Patch:
    def apply(context: PatchContext) -> None:
        if (mode := applied_mode(context)) is None:
            raise NotNeeded("no indexer is replaced")
        from indexfuse.kernels.common.counters import CounterReader

        log: FaultLog | None = None

        # vLLM's warm-up takes steps too, and an elastic job repeats it.
        @context.wrap(warm_up)
        def warm_up_unwatched(call: Call) -> Any:
            nonlocal log
            log = None
            result = call()
            log = FaultLog(CounterReader(), logging.getLogger(engine.logger), mode.scratch_bytes)
            return result

        @context.wrap(step)
        def poll_then_step(call: Call) -> Any:
            if log:
                log.poll()
            return call()

    return Patch(
        name="fault-log",
        engine=engine.name,
        target=step,
        tested=tested,
        why="The kernels step around NaN scores and pages outside the pool, which an operator should hear of.",
        until="The indexer patches go.",
        apply=apply,
        is_fix=False,
    )
