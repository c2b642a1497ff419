import pytest
import torch

from indexfuse import score_paged
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front import reference
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.score.paged import plan_scorer
from tests.support import DEVICE, TARGET, counting, filled_cache, ints, queries, same_bytes


def assert_scores_close(actual, expected):
    # Hopper's FP8 tensor cores accumulate with fewer bits than fp32.
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 if actual.is_cuda else 1e-5)


@pytest.mark.parametrize("heads", [3, 32, 64, 128])
def test_decode_matches_the_reference(heads):
    lengths = [130, 0, 64, 1, 700, 65]
    inputs = (*queries(len(lengths), heads), *filled_cache(lengths), ints(lengths))
    with counting() as counted:
        scores = score_paged(*inputs)
    assert_scores_close(scores, score_reference.score_paged(*inputs))
    assert (counted.score_launches, counted.bad_pages) == (1, 0)


@pytest.mark.parametrize("heads", [32, 64])
def test_prefill_rows_of_mixed_requests_match_the_reference(heads):
    requests, lengths = ints([2, 2, 2, 0, 1, 1, 0, 2, 1]), ints([298, 299, 300, 5, 127, 129, 70, 0, 128])
    inputs = (*queries(9, heads), *filled_cache([70, 129, 300]), lengths)
    with counting() as counted:
        scores = score_paged(*inputs, requests=requests)
    assert_scores_close(scores, score_reference.score_paged(*inputs, requests=requests))
    assert counted.bad_pages == 0


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("drafts", [2, 3, 4])
def test_a_row_has_the_same_bytes_as_decode_draft_and_prefill(heads, drafts):
    cache, table = filled_cache([200, 131])
    q_fp8, weights = queries(2 * drafts, heads)
    requests = ints([0, 1]).repeat_interleave(drafts)
    lengths = ints([*range(201 - drafts, 201), *range(132 - drafts, 132)])
    decode = score_paged(q_fp8, weights, cache, table[requests], lengths)
    assert same_bytes(score_paged(q_fp8, weights, cache, table, lengths, rows_per_request=drafts), decode)
    assert same_bytes(score_paged(q_fp8, weights, cache, table, lengths, requests=requests), decode)
    assert same_bytes(score_paged(q_fp8[-1:], weights[-1:], cache, table[1:], lengths[-1:]), decode[-1:])


@pytest.mark.parametrize("heads", [20, 32, 64, 128])
def test_packed_bundles_have_the_bytes_of_single_rows(heads):
    """On Hopper this compares the Gluon kernel with the Triton one."""
    scale = 40 if DEVICE.type == "cuda" else 1
    cache, table = filled_cache([70 * scale, 130 * scale, 200 * scale])
    table[2, 1] = -1
    requests = ints([2] * 5 + [0] + [1] * 5)
    lengths = ints([196, 197, 198, 199, 200, 70, 1, 0, 64, 65, 130]) * scale
    query = queries(len(lengths), heads)
    packed, starts = torch.zeros(4096 * scale, device=DEVICE), ints([-5] * 2 * len(lengths))
    operands, rows = Operands(*query, cache), Rows(table, lengths, requests)
    score = plan_scorer(rows, slice(0, len(rows)), operands, TARGET, scratch_pages=len(packed) // 64)
    score(operands.tensors(rows, scores=packed, row_starts=starts))
    expected = score_paged(*query, cache, table[requests], lengths)
    for row, length in enumerate(lengths.tolist()):
        assert same_bytes(packed[starts[row] * 64 :][:length], expected[row, :length])


def test_more_rows_than_one_launch_takes():
    lengths = [0] * 300
    lengths[3], lengths[255], lengths[256], lengths[299] = 70, 3, 64, 9
    inputs = (*queries(300, 3), *filled_cache(lengths), ints(lengths))
    assert_scores_close(score_paged(*inputs), score_reference.score_paged(*inputs))


def test_out_is_written_only_inside_each_row():
    inputs = (*queries(2, 64), *filled_cache([100, 10]), ints([100, 10]))
    surroundings = torch.full((2, 95), 7.0, device=DEVICE)
    score_paged(*inputs, out=surroundings[:, 3:93])
    expected = torch.full_like(surroundings, 7.0)
    expected[:, 3:93] = score_reference.score_paged(*inputs)[:, :90].nan_to_num(neginf=7.0)
    assert_scores_close(surroundings, expected)


def test_strided_pages_and_wide_integers():
    cache, table = filled_cache([150])
    q_fp8, weights = queries(1, 64)
    spread = torch.stack([cache, cache.flip(0)], dim=1)[:, 0]
    scores = score_paged(q_fp8, weights, spread, table.long(), ints([150], torch.int64))
    assert same_bytes(scores, score_paged(q_fp8, weights, cache, table, ints([150])))


@pytest.mark.parametrize("page", [-1, 5, 2**31 - 1])
def test_a_page_outside_the_pool_scores_minus_infinity_and_is_counted(page):
    cache, table = filled_cache([192])
    inputs = (*queries(1, 64), cache, table, ints([10**6]))
    expected = score_reference.score_paged(*inputs)
    table[0, 1], expected[0, 64:128] = page, -torch.inf
    with counting() as counted:
        assert_scores_close(score_paged(*inputs), expected)
    assert counted.bad_pages == 1


def test_a_request_outside_the_table_is_not_dereferenced():
    with counting() as counted:
        scores = score_paged(*queries(2, 64), *filled_cache([64]), ints([64, 64]), requests=ints([0, 10**9]))
    assert scores.isfinite().sum(dim=1).tolist() == [64, 0]
    assert counted.bad_pages == 1


def test_a_nan_key_makes_a_nan_score():
    cache, table = filled_cache([8])
    reference.cache_views(cache)[0][table[0, 0], 5, 17] = 0x7F
    assert score_paged(*queries(1, 64), cache, table, ints([8]))[0].isnan().nonzero().tolist() == [[5]]
