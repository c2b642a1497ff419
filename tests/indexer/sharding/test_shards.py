import itertools
import logging
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.hooks import Host, PatchContext
from indexfuse.indexer.config import read_config
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.sharding import links
from indexfuse.indexer.sharding.planner import Prefill
from indexfuse.indexer.sharding.shards import Shards
from indexfuse.indexer.step import Step
from indexfuse.kernels.common.rows import Rows
from indexfuse.patches.common.sharding import HostTimes, Sharding, selecting_layers
from indexfuse.settings import Settings, ShardRows
from indexfuse.tools.models.small import find_config
from tests.indexer.support import SMALL
from tests.ranks import GlooRanks, on_ranks, world
from tests.support import TARGET, counting, filled_cache, ints, queries

SPEC = replace(IndexerSpec.from_config(SMALL), top_k=8)


def model_with(*selecting):
    layers = torch.nn.ModuleList(torch.nn.Module() for _ in selecting)
    for layer, selects in zip(layers, selecting, strict=True):
        layer.indexer, layer.skip_topk = None if selects is None else object(), selects is False
    return layers


def started(ranks, setting=ShardRows.AUTO, log=None):
    context = PatchContext(Host("1", read_config(find_config("glm-5"))), Settings(shard_rows=setting))
    sharding = Sharding(context, lambda: ranks, log or logging.getLogger(__name__), HostTimes(0, 0))
    sharding.start(model_with(True), heads=2)
    return sharding


def random_bounds(rng, start, end, size):
    return (start, *sorted(rng.choices(range(start, end + 1), k=size - 1)), end)


def attention(q, rows):
    """Each output depends on its own head's query and on its row, and is exact."""
    return q[..., :3] * 2 + torch.arange(rows.start, rows.stop)[:, None, None]


@pytest.mark.parametrize("size", [2, 4])
def test_any_cut_gives_every_rank_the_unsplit_indices(size):
    layer, (cache, table) = LayerIndexer(SPEC, Mode(target=TARGET)), filled_cache([90, 70, 40])
    q_fp8, weights = queries(12, SPEC.heads)
    # A decode row, two requests' prefill, a row that is in no `Rows`, and padding.
    rows = (
        Rows(table, ints([90])),
        Rows(table, ints([66, 67, 68, 69, 70, 5]), ints([1] * 5 + [2]), offsets=ints(range(6)), start=1),
        Rows(table, ints([39, 40]), ints([2, 2]), slot_table=table, start=8),
    )
    expected = layer.select(Step(*rows), q_fp8, weights, cache)

    def run(rank):
        rng, idle = random.Random(size), 0
        for gathers in (True, True, False):
            shards = Shards(GlooRanks(world()), random_bounds(rng, 1, rng.choice([9, 10]), size), gathers)
            wider = torch.full((12, SPEC.top_k + gathers), -7, dtype=torch.int32)
            with counting() as counted:
                picked = layer.select(Step(*rows, shards=shards), q_fp8, weights, cache, wider[:, : SPEC.top_k])
            wanted = expected.clone()
            if not gathers:
                wanted[1 : shards.own.start] = wanted[shards.own.stop : shards.bounds[-1]] = -1
            assert torch.equal(picked, wanted)
            assert (wider[:, SPEC.top_k :] == -7).all()
            assert counted.score_launches > 0
            idle += shards.own.start == shards.own.stop
        return idle

    assert sum(on_ranks(size, run)) >= size // 4


@pytest.mark.parametrize("size", [2, 4])
def test_attention_for_own_rows_is_attention_for_own_heads(size):
    def run(rank):
        rng, idle = random.Random(0), 0
        for rows in rng.choices(range(1, 9), k=40):
            # Queries may have padding, or lack rows that were only padding.
            given = max(rows + rng.choice([0, 0, 3, -1]), 0)
            q = torch.randn(given, 2, 5, generator=torch.Generator().manual_seed(rank))
            shards = Shards(GlooRanks(world()), random_bounds(rng, 0, rows, size), attends=True)
            expected = attention(q, slice(0, given))
            expected[rows:] = 0
            assert torch.equal(shards.attend(q, 3, attention), expected)
            idle += shards.own.start == shards.own.stop
        return idle

    assert all(on_ranks(size, run))


def test_ranks_whose_clocks_differ_take_the_same_branch_in_every_step(monkeypatch):
    def run(rank):
        clock = itertools.count(step=100_000 * (rank + 1))
        monkeypatch.setattr(links, "time", SimpleNamespace(perf_counter_ns=clock.__next__))
        sharding, rng, plans = started(GlooRanks(world())), random.Random(0), []
        for _ in range(300):
            new = [int(2 ** rng.uniform(0, 12)) for _ in range(rng.randint(1, 4))]
            lengths = [each + int(2 ** rng.uniform(0, 20)) for each in new]
            shards = sharding.plan(Prefill(new, lengths, 0, rng.random() < 0.7, rng.random() < 0.3))
            plans.append(shards and (shards.bounds, shards.gathers, shards.attends))
        return plans

    first, *others = on_ranks(4, run)
    assert all(each == first for each in others)
    assert {each and each[1:] for each in first} == {None, (True, False), (True, True), (False, True)}


def test_one_slow_link_turns_it_off_on_all_ranks(monkeypatch):
    monkeypatch.setattr(links, "TIMED_ROWS", 16)

    class Slow(GlooRanks):
        def gather(self, rows, own, sizes):
            time.sleep(0.002 * len(rows) * self.rank)
            GlooRanks.gather(rows, own, sizes)

        def all_to_all(self, sent, *sizes):
            time.sleep(0.002 * len(sent) * self.rank)
            return super().all_to_all(sent, *sizes)

    def run(rank):
        lines = []
        sharding = started(
            Slow(world()), log=SimpleNamespace(info=lambda text, *facts: lines.append(text % facts))
        )
        return sharding.plan(Prefill([8192], [2**17], can_attend=True)), lines

    line = (
        "indexfuse: 2 ranks split a prefill by rows never on 8K cached tokens, and never on 128K cached tokens."
    )
    assert on_ranks(2, run) == [(None, [line]), (None, [])]


def test_one_rank_that_cannot_gather_turns_it_off_on_all():
    def run(rank):
        ranks = GlooRanks(world())
        ranks.can_gather = lambda: rank == 0
        return started(ranks, ShardRows.ALWAYS).plan(Prefill([8192], [8192]))

    assert on_ranks(2, run) == [None, None]


def test_layers_without_an_indexer_or_with_a_reused_selection_do_not_select():
    assert selecting_layers(model_with(True, False, None, None)) == 25
