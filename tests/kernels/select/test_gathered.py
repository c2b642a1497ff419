from dataclasses import replace

import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.step import Step
from indexfuse.kernels.common.layout import PAGE_BYTES, PAGE_SIZE, pages_for
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.select import gathered
from indexfuse.kernels.select import reference as select_reference
from tests.indexer.grouped_support import V4
from tests.indexer.support import V32
from tests.support import TARGET, counting, filled_cache, ints, queries

WAVE = gathered.ROWS_PER_MULTIPROCESSOR * TARGET.multiprocessors
K = 32


class Scorer:
    """DeepGEMM's interface over the reference. Like DeepGEMM, it leaves rubbish past each row's end."""

    def __init__(self, padding=256):
        self.padding, self.chunks = padding, []

    def __call__(self, q_fp8, keys_and_scales, weights, starts, ends):
        keys, scales = keys_and_scales
        self.chunks.append(len(q_fp8))
        scores = weights.new_full((len(q_fp8), len(keys) + self.padding), torch.inf)
        for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            exact = score_reference.score(q_fp8[row], weights[row], keys[start:end]) * scales[start:end]
            scores[row, start:end] = exact
        return scores[:, : len(keys)]


def topk_fastest(
    scorer, q_fp8, weights, cache, table, lengths, k, *, model=V32, scratch_bytes=256 << 20, **rows
):
    mode = Mode(target=TARGET, borrows_scorer=True, scratch_bytes=scratch_bytes)
    layer = LayerIndexer(replace(IndexerSpec.from_config(model), top_k=k), mode, scorer)
    return layer.select(Step(Rows(table, lengths, **rows)), q_fp8, weights, cache)


def prefill(rows, earlier=100, heads=64, requests=1):
    cache, table = filled_cache([earlier + rows] * requests)
    lengths = ints(range(earlier + 1, earlier + rows + 1))
    return (*queries(rows, heads), cache, table, lengths, K), ints([0] * rows)


def scratch_for(rows, table):
    return table.numel() * PAGE_BYTES + rows * 4 * (table.numel() * PAGE_SIZE + gathered.SPARE_COLUMNS)


@pytest.mark.parametrize(("mapping", "padding"), [(None, 256), ("slot_table", 256), ("offsets", 4)])
def test_the_engines_scores_are_selected_in_chunks_that_fit(mapping, padding):
    inputs, requests = prefill(2 * WAVE)
    table, scorer = inputs[3], Scorer(padding)
    offsets = ints(range(2 * WAVE))
    options = {mapping: table if mapping == "slot_table" else offsets} if mapping else {}
    with counting() as counted:
        picked = topk_fastest(
            scorer, *inputs, requests=requests, scratch_bytes=scratch_for(WAVE + 1, table), **options
        )
    expected = select_reference.topk_paged(*inputs, requests=requests)
    if mapping == "slot_table":
        expected = table[0, expected // PAGE_SIZE] * PAGE_SIZE + expected % PAGE_SIZE
    assert torch.equal(picked, expected + offsets[:, None] * (mapping == "offsets"))
    assert (scorer.chunks, counted.score_launches, counted.select_launches) == ([WAVE, WAVE], 0, 2)


def test_a_length_beyond_the_table_sees_the_whole_table():
    (*tensors, lengths, k), requests = prefill(WAVE, earlier=8 * PAGE_SIZE - WAVE)
    picked = topk_fastest(Scorer(), *tensors, lengths.long() + 2**32, k, requests=requests)
    assert torch.equal(
        picked, select_reference.topk_paged(*tensors, lengths * 0 + 8 * PAGE_SIZE, k, requests=requests)
    )


def test_a_page_outside_the_pool_is_counted_and_ranks_last():
    inputs, requests = prefill(WAVE)
    inputs[3][0, 0] = len(inputs[2])
    with counting() as counted:
        picked = topk_fastest(Scorer(), *inputs, requests=requests)
    assert (counted.bad_pages, counted.score_launches) == (1, 0)
    assert picked.min() >= PAGE_SIZE


@pytest.mark.parametrize(
    ("shape", "rows_that_fit"),
    [
        pytest.param({"rows": WAVE, "heads": 32}, WAVE, id="32 heads"),
        pytest.param({"rows": WAVE, "requests": 2}, WAVE, id="two requests"),
        pytest.param({"rows": WAVE + 1}, WAVE, id="an almost empty wave"),
        pytest.param({"rows": WAVE}, WAVE - 1, id="no room for a wave"),
    ],
)
def test_other_shapes_keep_our_scorer(shape, rows_that_fit):
    (inputs, requests), scorer = prefill(**shape), Scorer()
    with counting() as counted:
        topk_fastest(scorer, *inputs, requests=requests, scratch_bytes=scratch_for(rows_that_fit, inputs[3]))
    assert not scorer.chunks
    assert counted.score_launches > 0


@pytest.mark.parametrize(("model", "chunks"), [(V32, []), (V4, [WAVE])], ids=["DSA", "V4"])
def test_rows_that_share_a_key_do_not_count_as_short_ones(model, chunks):
    keys = pages_for(WAVE) * PAGE_SIZE
    (*inputs, _), requests = prefill(WAVE, earlier=keys - WAVE)
    scorer = Scorer()
    topk_fastest(scorer, *inputs, keys - WAVE // 4, model=model, requests=requests)
    assert scorer.chunks == chunks
