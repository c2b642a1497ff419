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


class WorkerSamples:
    """A Prometheus collector."""

    def __init__(self, app: Any, log: logging.Logger) -> None:
        self._app, self._log = app, log
        self._samples: list[Sample] = []
        self._asking: asyncio.Task[None] | None = None
        self._asked_at, self._has_failed = -FRESH_SECONDS, False

    async def refresh(self) -> None:
        if (self._asking is None or self._asking.done()) and time.monotonic() >= self._asked_at + FRESH_SECONDS:
            self._asked_at, self._asking = time.monotonic(), asyncio.create_task(self._ask())
        if self._asking is not None:
            await asyncio.wait([self._asking], timeout=PATIENCE_SECONDS)

    async def _ask(self) -> None:
        try:
            # The public call returns only the first data-parallel engine's answers.
            client = self._app.state.engine_client.engine_core
            calls = [
                client._call_utility_async("collective_rpc", METRICS_RPC, None, (), None, engine=engine)
                for engine in client.core_engines
            ]
            answers = [answer for each in await asyncio.gather(*calls) for answer in each]
        except Exception as error:
            # vLLM's own metrics matter most when its engine is in trouble.
            if not self._has_failed:
                self._log.warning("indexfuse: /metrics could not ask the workers: %r.", error)
            self._has_failed, answers = True, []
        self._samples = [sample for answer in answers for sample in answer or ()]

    def collect(self) -> Iterator[Any]:
        for name, metric in METRICS.items():
            kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
            family = kind(name, metric.meaning, labels=(*RANK_LABELS, *metric.labels))
            for _, labels, value in (sample for sample in self._samples if sample[0] == name):
                family.add_metric(labels, value)
            if family.samples:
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
