import logging
from types import SimpleNamespace

import pytest

from indexfuse.hooks import Host, PatchContext
from indexfuse.indexer.config import read_config
from indexfuse.indexer.sharding.links import MICROSECOND, Link
from indexfuse.indexer.sharding.planner import Prefill
from indexfuse.patches.common import sharding
from indexfuse.settings import Settings
from indexfuse.tools.models.small import find_config

EIGHT = SimpleNamespace(rank=0, size=8, can_gather=lambda: True, largest=list)


@pytest.mark.parametrize(
    ("new", "graph_rows", "is_split"), [(2048, 512, False), (2048, 2048, True), (8192, 512, True)]
)
def test_an_eager_step_of_v4_that_waits_for_the_host_stays_whole(monkeypatch, new, graph_rows, is_split):
    monkeypatch.setattr(sharding, "measure_gather", lambda *_: Link(60 * MICROSECOND, 80 * MICROSECOND, 10_000))
    monkeypatch.setattr(sharding, "selecting_layers", lambda model: 50)
    context = PatchContext(Host(version="1", model_config=read_config(find_config("deepseek-v4"))), Settings())
    host = sharding.HostTimes(600, 4400, graph_rows)
    planning = sharding.Sharding(context, lambda: EIGHT, logging.getLogger(__name__), host)
    planning.start(model=None)
    assert bool(planning.plan(Prefill([new], [128 << 10]))) == is_split
