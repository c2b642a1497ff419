"""From a real worker's methods, through vLLM's own serialisation and /metrics route, over HTTP."""
# ruff: noqa: F811

import asyncio
from types import SimpleNamespace

import pytest
import torch

from tests.patches.vllm.support import listen, start  # noqa: F401

# isort: split
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from vllm.entrypoints.serve.instrumentator import metrics as route
from vllm.v1.engine import EngineCoreOutputs, UtilityOutput
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder, UtilityResult
from vllm.v1.worker import gpu_worker

from indexfuse import select_topk
from indexfuse.patches.common import meter
from indexfuse.patches.vllm import metrics_route
from indexfuse.plugin.entry import startup_of
from tests.patches.metrics_support import scraping
from tests.support import ints

RANK = ("dp_rank=1", "pp_rank=0", "tp_rank=1")


class Cores:
    """Stands in for the sockets to two data-parallel engines. The first one's worker has no plugin."""

    core_engines, client_count, is_sleeping = ("first", "second"), 1, False

    def __init__(self, worker):
        self.worker, self.trouble, self.calls = worker, None, 0

    async def _call_utility_async(self, method, *args, engine):
        assert hasattr(AsyncMPClient, "_call_utility_async")
        if method == "is_sleeping":
            return self.is_sleeping
        self.calls += 1
        if self.trouble:
            await self.trouble()
        answers = [getattr(self.worker, args[0])() if engine == "second" else None]
        sent = EngineCoreOutputs(utility_output=UtilityOutput(1, result=UtilityResult(answers)))
        return (
            MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(sent)).utility_output.result.result
        )


@pytest.fixture
def serve(start, monkeypatch):
    def nan_step(self, scheduler_output):
        select_topk(torch.full((1, 4), torch.nan), ints([4]), 2)

    monkeypatch.setattr(gpu_worker.Worker, "compile_or_warm_up_model", lambda self: None)
    monkeypatch.setattr(gpu_worker.Worker, "execute_model", nan_step)
    monkeypatch.setattr(route, "get_prometheus_registry", lambda: CollectorRegistry())
    monkeypatch.setattr(meter, "READ_SECONDS", 0)
    monkeypatch.setattr(metrics_route, "FRESH_SECONDS", 0)

    def place(config):
        vars(config.parallel_config).update(tensor_parallel_size=2, rank=1, data_parallel_index=1)

    def start_server():
        worker, app = start(change=place), FastAPI()
        worker.compile_or_warm_up_model()
        route.attach_router(app)
        app.state.engine_client = SimpleNamespace(engine_core=(cores := Cores(worker)))
        return app, cores

    return start_server


def ours(samples):
    return {
        (name.removeprefix("indexfuse_"), *(each for each in labels if each not in RANK)): value
        for (name, *labels), value in samples.items()
        if name.startswith("indexfuse_") and value and set(RANK) <= set(labels)
    }


def test_each_ranks_metrics_reach_the_route(serve):
    app, cores = serve()
    info = {("info", "deterministic=false", "mode=fused", "version=0.1.0"): 1}
    with scraping(app) as scrape:
        assert ours(scrape()) == info
        for tokens in (5, 0, 2000):
            cores.worker.execute_model(SimpleNamespace(total_num_scheduled_tokens=tokens))
        scrape()
        assert ours(scrape()) == info | {
            ("steps_total", "path=fused", "rows=whole"): 1,
            ("steps_total", "path=the engine's front", "rows=whole"): 1,
            ("launches_total", "kernel=select"): 3,
            ("faults_total", "kind=nan_rows"): 3,
        }


def test_a_worker_that_runs_stock_says_so(serve, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_SKIP", "dsa-indexer")
    with scraping(serve()[0]) as scrape:
        assert [*ours(scrape())] == [("info", "deterministic=false", "mode=stock", "version=0.1.0")]


def test_scrapes_share_one_question_and_outlast_a_busy_or_dead_engine(serve, monkeypatch, caplog):
    async def die():
        raise RuntimeError("the engine is dead")

    listen(caplog, monkeypatch)
    monkeypatch.setattr(metrics_route, "PATIENCE_SECONDS", 0.2)
    app, cores = serve()
    with scraping(app) as scrape:
        cores.trouble = die
        assert [(bool(each), ours(each)) for each in (scrape(), scrape())] == [(True, {})] * 2
        assert caplog.text.count("could not ask the workers") == 1
        cores.trouble = None
        before = ours(scrape())
        cores.trouble, cores.calls = lambda: asyncio.sleep(600), 0
        assert (ours(scrape()), ours(scrape()), cores.calls) == (before, before, 2)


def test_old_counts_are_not_shown_by_one_of_several_servers_nor_for_ever(serve, monkeypatch, caplog):
    listen(caplog, monkeypatch)
    app, cores = serve()
    cores.client_count = 2
    cores.worker.execute_model(SimpleNamespace(total_num_scheduled_tokens=1))
    with scraping(app) as scrape:
        assert {"info", "steps_total"} <= {name for name, *_ in ours(scrape())}
        cores.trouble = lambda: asyncio.sleep(3 * metrics_route.PATIENCE_SECONDS)
        assert {name for name, *_ in ours(scrape())} == {"info"}
        monkeypatch.setattr(metrics_route, "GIVE_UP_SECONDS", 0)
        assert any(not ours(scrape()) for _ in range(20))
        assert "could not ask the workers: TimeoutError" in caplog.text


def test_an_engine_that_failed_because_it_sleeps_is_left_alone_until_it_wakes(serve):
    async def refuse():
        raise RuntimeError("Workers are checkpointed")

    app, cores = serve()
    with scraping(app) as scrape:
        cores.trouble, cores.is_sleeping = refuse, True
        assert (ours(scrape()), ours(scrape()), cores.calls) == ({}, {}, len(cores.core_engines))
        cores.trouble, cores.is_sleeping = None, False
        assert ours(scrape())


def test_a_second_warm_up_is_no_traffic(serve):
    app, cores = serve()
    cores.worker.execute_model(SimpleNamespace(total_num_scheduled_tokens=1))
    cores.worker.compile_or_warm_up_model()
    with scraping(app) as scrape:
        assert [name for name, *_ in ours(scrape())] == ["info"]


def test_a_changed_route_costs_only_our_metrics(serve, monkeypatch, caplog):
    listen(caplog, monkeypatch)
    monkeypatch.setattr(route, "get_prometheus_registry", CollectorRegistry)
    with scraping(serve()[0]) as scrape:
        assert (bool(samples := scrape()), ours(samples)) == (True, {})
    assert "The plugin's metrics go to the log" in caplog.text


@pytest.mark.parametrize(
    ("variables", "options", "is_asked"),
    [({}, None, False), ({}, {"enable": True}, True), ({"INDEXFUSE_SKIP": "metrics"}, {"enable": True}, False)],
)
def test_the_route_asks_only_where_the_plugin_is_on(serve, monkeypatch, variables, options, is_asked):
    monkeypatch.delenv("INDEXFUSE_ENABLE")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(startup_of("vllm"), "_launcher_options", None)
    startup_of("vllm")._share_settings(SimpleNamespace(additional_config={"indexfuse": options}))
    app, cores = serve()
    with scraping(app) as scrape:
        scrape()
    assert bool(cores.calls) == is_asked
