"""From a real runner's methods, through the files that SGLang's own /metrics route reads, over HTTP."""
# ruff: noqa: F811

from types import SimpleNamespace

import pytest
import torch

from tests.patches.sglang.support import start  # noqa: F401

# isort: split
from fastapi import FastAPI
from prometheus_client import values
from sglang.srt.entrypoints.server_utils import add_prometheus_middleware
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel

from indexfuse import select_topk
from indexfuse.patches.common import meter
from tests.patches.metrics_support import scraping
from tests.support import ints


@pytest.fixture
def serve(start, monkeypatch):
    def nan_step(self, forward_batch):
        select_topk(torch.full((1, 4), torch.nan), ints([4]), 2)

    monkeypatch.setattr(ModelRunner, "init_cuda_graphs", lambda self: None)
    monkeypatch.setattr(ModelRunner, "forward", nan_step)
    monkeypatch.setattr(Scheduler, "get_init_info", lambda self: None)
    monkeypatch.setattr(Scheduler, "on_idle", lambda self: None)
    monkeypatch.setattr(meter, "READ_SECONDS", 0)

    def take_steps(rank, modes, goes_idle=True, **arguments):
        runner = start(**arguments)
        runner.model = torch.nn.Module()
        runner.init_cuda_graphs()
        # SGLang can measure its memory on dummy batches after the capture.
        runner.forward(SimpleNamespace(forward_mode=ForwardMode.EXTEND))
        with get_parallel().override(dp_rank=rank):
            Scheduler.get_init_info(None)
        for mode in modes:
            runner.forward(SimpleNamespace(forward_mode=mode))
        for _ in range(2 * goes_idle):
            Scheduler.on_idle(None)

    return take_steps


def test_each_ranks_metrics_reach_the_route(serve, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path_factory.mktemp("metrics")))
    for rank, modes in enumerate([[], [ForwardMode.EXTEND, ForwardMode.DECODE]]):
        # As in a process of its own that was started with the variable.
        monkeypatch.setattr(values, "ValueClass", values.MultiProcessValue(lambda rank=rank: rank))
        serve(rank, modes, enable_metrics=True)
    add_prometheus_middleware(app := FastAPI())
    with scraping(app) as scrape:
        samples = {" ".join(key): value for key, value in scrape().items() if value}
    rank = "pp_rank=0 tp_rank=0"
    assert samples == {
        f"indexfuse_info deterministic=false dp_rank=0 mode=fused {rank} version=0.1.0": 1,
        f"indexfuse_info deterministic=false dp_rank=1 mode=fused {rank} version=0.1.0": 1,
        "indexfuse_steps_total dp_rank=1 path=fused pp_rank=0 rows=whole tp_rank=0": 2,
        f"indexfuse_launches_total dp_rank=1 kernel=select {rank}": 2,
        f"indexfuse_faults_total dp_rank=1 kind=nan_rows {rank}": 2,
    }


def test_without_the_flag_they_go_to_the_log(serve, monkeypatch, caplog):
    monkeypatch.setattr(meter, "LOG_SECONDS", 0)
    caplog.set_level("INFO", "indexfuse")
    serve(0, [ForwardMode.DECODE, ForwardMode.IDLE, ForwardMode.IDLE], goes_idle=False)
    assert (
        "--enable-metrics is off, so its metrics are here: steps_total{fused,whole} 1," in caplog.messages[-1]
    )
