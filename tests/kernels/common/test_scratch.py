from dataclasses import replace

import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.step import Step
from indexfuse.kernels.common import scratch
from indexfuse.kernels.common.launch import Target
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.score.scorer import Scorer
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.patches.common.choice import HOPPER, Gpu, Setup, choose_mode
from indexfuse.patches.common.warm_up import warm_up
from indexfuse.settings import Settings
from tests.indexer.support import SMALL
from tests.support import DEVICE, TARGET, captured, filled_cache, ints, queries, randn

SPEC = replace(IndexerSpec.from_config(SMALL), top_k=8)


def worker(**setup):
    mode = choose_mode(SPEC, Gpu(HOPPER, TARGET), Setup(**setup), Settings())
    layer = LayerIndexer(SPEC, mode)
    warm_up(layer, lambda: filled_cache([1])[0])
    return layer


def selection(layer, keys, table_width=None):
    cache, table = filled_cache(keys, table_width)
    step, inputs = Step(Rows(table, ints(keys))), (*queries(len(keys), SPEC.heads), cache)
    return lambda: layer.select(step, *inputs)


@pytest.mark.parametrize("overlaps", [False, True])
def test_only_batches_that_cannot_overlap_write_to_the_workers_scratch(overlaps):
    worker()
    select, held = (
        selection(worker(overlaps_batches=overlaps), [100]),
        scratch._held[DEVICE].scores[:100].zero_(),
    )
    select()
    assert bool(held.any()) != overlaps


@pytest.mark.parametrize("heads", [4, 16, 32, 64])
def test_the_held_row_starts_serve_the_largest_launch(heads):
    worker()
    rows = Rows(ints([[0]]), ints([0] * 20000), ints([0] * 20000))
    operands = Operands(*queries(1, heads), filled_cache([1])[0])
    most = Scorer(rows, operands, Target(90, 132)).chunk_rows()
    assert len(scratch._held[DEVICE].row_starts) >= 2 * most


def test_a_layer_copies_weights_whose_last_stride_is_not_one():
    layer, (cache, table), (q_fp8, weights) = worker(), filled_cache([100, 90]), queries(2, SPEC.heads)
    step = Step(Rows(table, ints([100, 90])))
    expected = layer.select(step, q_fp8, weights, cache)
    assert torch.equal(layer.select(step, q_fp8, weights.T.contiguous().T, cache), expected)


def test_shared_tickets_are_zero_again_after_each_selection(monkeypatch):
    layer, lengths = worker(why_selection_alone="a test"), ints([30000])
    monkeypatch.setattr(torch.Tensor, "new_zeros", None)
    for scores in randn(2, 1, 30000):
        picked = layer.select_from_scores(ScoreRows(scores, lengths), 8)
        assert torch.equal(picked[0].long(), scores[0].topk(8).indices.sort().values)
    assert not scratch._held[DEVICE].tickets.any()


@pytest.mark.gpu
def test_25_graphs_add_no_scratch_to_the_workers():
    layer = worker()
    selects = [selection(layer, [3000] * rows, table_width=16384) for rows in range(1, 26)]
    graphs = [captured(select) for select in selects]
    pools = [
        each
        for each in torch.cuda.memory_snapshot()
        if tuple(each["segment_pool_id"]) in {graph.pool() for graph, _ in graphs}
    ]
    assert 0 < max(each["total_size"] for each in pools) <= 20 << 20
    for select, (graph, picked) in zip(selects, graphs, strict=True):
        graph.replay()
        assert torch.equal(picked, select())


@pytest.mark.gpu
@pytest.mark.parametrize("in_graphs", [False, True])
def test_batches_on_two_streams_keep_their_own_scores(in_graphs):
    layer = worker(overlaps_batches=True)
    selects, streams = (
        [selection(layer, [60000] * 4) for _ in range(2)],
        [torch.cuda.Stream() for _ in range(2)],
    )
    expected, graphs = [select() for select in selects], [captured(select) for select in selects]
    torch.cuda.synchronize()
    picks = []
    for side in [0, 1] * 50:
        with torch.cuda.stream(streams[side]):
            picks.append(
                (graphs[side][0].replay() or graphs[side][1].clone()) if in_graphs else selects[side]()
            )
    torch.cuda.synchronize()
    assert all(torch.equal(picked, expected[turn % 2]) for turn, picked in enumerate(picks))
