"""vLLM's front end does not see its workers' Prometheus counters, so a scrape asks them over vLLM's own RPC."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from indexfuse.hooks import Call
from indexfuse.hooks.seams import make_seam
from indexfuse.patches.common.metrics import METRICS, RANK_LABELS, Sample
from indexfuse.patches.vllm.targets import METRICS_MODULE, METRICS_RPC

# An engine answers between two steps, and then starts the next one late. So it is not asked often.
FRESH_SECONDS = 5.0
# Behind a long step, a scrape gets the previous samples.
PATIENCE_SECONDS = 1.0
# vLLM never fails a call to an engine that hangs.
GIVE_UP_SECONDS = 60.0


class WorkerSamples:
    """A Prometheus collector."""

    def __init__(self, app: Any, log: logging.Logger) -> None:
        self._app, self._log = app, log
        self._samples: list[Sample] = []
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = self._answered_at = -FRESH_SECONDS
        self._has_failed = self._is_one_of_several = False

    async def refresh(self) -> None:
        if (self._asking is None or self._asking.done()) and time.monotonic() >= self._asked_at + FRESH_SECONDS:
            self._asked_at, self._asking = time.monotonic(), asyncio.create_task(self._ask())
        if self._asking is not None:
            await asyncio.wait([self._asking], timeout=PATIENCE_SECONDS)

    async def _ask(self) -> None:
        try:
            # The public call returns only the first data-parallel engine's answers.
            client = self._app.state.engine_client.engine_core
            self._is_one_of_several = client.client_count > 1
            calls = asyncio.gather(*(self._ask_engine(client, engine) for engine in client.core_engines))
            replies = await asyncio.wait_for(asyncio.shield(calls), GIVE_UP_SECONDS)
        except Exception as error:
            # vLLM's own metrics matter most when its engine is in trouble.
            if not self._has_failed:
                self._log.warning("indexfuse: /metrics could not ask the workers: %r.", error)
            self._has_failed, replies = True, []
        self._has_failed &= not any(replies)
        self._samples = [sample for answers in replies for answer in answers for sample in answer or ()]
        self._answered_at = time.monotonic()

    async def _ask_engine(self, client: Any, engine: Any) -> Any:
        # A checkpointed engine logs a traceback for each call. Asking this first would double every wait.
        if self._has_failed and await client._call_utility_async("is_sleeping", engine=engine):
            return []
        return await client._call_utility_async("collective_rpc", METRICS_RPC, None, (), None, engine=engine)

    def collect(self) -> Iterator[Any]:
        # Another API server may have shown newer counts since, and a counter that falls reads as a restart.
        is_old = time.monotonic() > self._answered_at + FRESH_SECONDS + PATIENCE_SECONDS
        for name, metric in METRICS.items():
            kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
            family = kind(name, metric.meaning, labels=(*RANK_LABELS, *metric.labels))
            for _, labels, value in (sample for sample in self._samples if sample[0] == name):
                family.add_metric(labels, value)
            if family.samples and not (metric.is_counter and is_old and self._is_one_of_several):
                yield family


def add_to_route(attach_route: Callable[[], Any], app: Any, log: logging.Logger) -> Any:
    samples = WorkerSamples(app, log)

    def register(call: Call) -> Any:
        # With several API servers, each call makes a new registry.
        (registry := call()).register(samples)
        return registry

    def refreshing(app: Any) -> Any:
        async def handle(scope: Any, receive: Any, send: Any) -> None:
            if scope.get("path", "").rstrip("/").endswith("/metrics"):
                await samples.refresh()
            await app(scope, receive, send)

        return handle

    undo = make_seam(f"{METRICS_MODULE}:get_prometheus_registry", register, ignores=None).install()
    app.add_middleware(refreshing)
    try:
        return attach_route()
    finally:
        undo()
