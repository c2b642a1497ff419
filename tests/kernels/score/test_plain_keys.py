"""The scorer and selector over QSA's cache: bf16 or unscaled FP8 keys, in pages of any size."""

import pytest
import torch

from indexfuse import score_paged, topk_paged
from indexfuse.kernels.common.layout import pages_for
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.select import paged
from indexfuse.kernels.select import reference as select_reference
from indexfuse.kernels.select.paged import SCRATCH_PAGE_BYTES
from tests.support import counting, ints, randn

LENGTHS = [130, 0, 47, 147]
formats = pytest.mark.parametrize(
    ("dtype", "page_keys"), [(torch.bfloat16, 16), (torch.bfloat16, 196), (torch.float8_e4m3fn, 49)]
)


def plain_inputs(dtype, page_keys, rows_per_request=1):
    """Pages are shuffled and strided, and the table ends in -1."""
    width = -(-max(LENGTHS) // page_keys)
    cache = randn(len(LENGTHS) * width, 2, page_keys, 128).to(dtype)[:, 1]
    table = ints(torch.randperm(len(cache))).view(-1, width)
    table[ints(range(width)) * page_keys >= ints(LENGTHS)[:, None]] = -1
    lengths = ints([length - back for length in LENGTHS for back in range(rows_per_request)])
    return randn(len(lengths), 4, 128).to(dtype), randn(len(lengths), 4), cache, table, lengths


@formats
def test_scores_match_the_reference(dtype, page_keys):
    inputs = plain_inputs(dtype, page_keys)
    with counting() as counted:
        scores = score_paged(*inputs)
    # Hopper's FP8 products accumulate in about 14 bits.
    torch.testing.assert_close(scores, score_reference.score_paged(*inputs), rtol=0, atol=0.05)
    assert (counted.score_launches, counted.bad_pages) == (1, 0)


@formats
@pytest.mark.parametrize("drafts", [2, 12], ids=["padded heads", "packed heads"])
def test_a_row_has_the_same_scores_as_draft_and_as_prefill(dtype, page_keys, drafts):
    inputs = plain_inputs(dtype, page_keys, rows_per_request=drafts)
    requests = ints(range(len(inputs[0]))) // drafts
    as_prefill = score_paged(*inputs, requests=requests)
    # Not the same bytes: padded heads turn -0.0 into 0.0, which ranks the same.
    assert torch.equal(score_paged(*inputs, rows_per_request=drafts), as_prefill)
    torch.testing.assert_close(
        as_prefill, score_reference.score_paged(*inputs, requests=requests), rtol=0, atol=0.05
    )


@formats
def test_rows_in_the_scratch_and_rows_that_overflow_it_are_selected_exactly(dtype, page_keys):
    inputs = plain_inputs(dtype, page_keys)
    one_row = pages_for(inputs[3].shape[1] * page_keys) * SCRATCH_PAGE_BYTES
    with counting() as counted:
        picked = topk_paged(*inputs, 16, scratch_bytes=one_row)
    assert torch.equal(picked, select_reference.select_topk(score_paged(*inputs), inputs[4], 16))
    assert 0 < counted.overflow_rows < 3


@formats
def test_gated_rows_are_selected_exactly(monkeypatch, dtype, page_keys):
    for name, value in {"MAX_UNGATED_BYTES": 0, "MAX_UNGATED_KEYS": 64, "MIN_GATED_FEW_HEADS": 0}.items():
        monkeypatch.setattr(paged, name, value)
    inputs, requests = plain_inputs(dtype, page_keys), ints(range(4))
    with counting() as counted:
        picked = topk_paged(*inputs, 16, requests=requests)
    assert torch.equal(picked, select_reference.select_topk(score_paged(*inputs), inputs[4], 16))
    assert (counted.score_launches, counted.redone_rows) == (2, 0)


def test_a_page_outside_the_pool_scores_minus_infinity_and_is_counted():
    inputs = plain_inputs(torch.bfloat16, 16)
    inputs[3][0, 1] = len(inputs[2])
    with counting() as counted:
        scores = score_paged(*inputs)[0, : LENGTHS[0]]
    assert scores.isinf().nonzero().flatten().tolist() == list(range(16, 32))
    assert counted.bad_pages == 1


def test_mismatched_formats_are_refused_by_name():
    q, weights, cache, table, lengths = plain_inputs(torch.bfloat16, 16)
    with pytest.raises(TypeError, match="q_fp8"):
        score_paged(q.to(torch.float8_e4m3fn), weights, cache, table, lengths)
    with pytest.raises(ValueError, match="cache"):
        score_paged(q, weights, cache[:, ::2], table, lengths)
    with pytest.raises(ValueError, match="slot_table"):
        topk_paged(q, weights, cache, table, lengths, 16, slot_table=table)
