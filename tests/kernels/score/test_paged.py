from collections import Counter

import pytest
import torch
import triton.language as tl

from indexfuse import score_paged
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front import reference
from indexfuse.kernels.score import paged
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.score.scorer import Scorer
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
@pytest.mark.parametrize("drafts", [2, 3, 4, 6])
def test_a_row_has_the_same_bytes_as_decode_draft_and_prefill(heads, drafts):
    cache, table = filled_cache([200, 131])
    q_fp8, weights = queries(2 * drafts, heads)
    requests = ints([0, 1]).repeat_interleave(drafts)
    lengths = ints([*range(201 - drafts, 201), *range(132 - drafts, 132)])
    decode = score_paged(q_fp8, weights, cache, table[requests], lengths)
    assert same_bytes(score_paged(q_fp8, weights, cache, table, lengths, rows_per_request=drafts), decode)
    assert same_bytes(score_paged(q_fp8, weights, cache, table, lengths, requests=requests), decode)
    assert same_bytes(score_paged(q_fp8[-1:], weights[-1:], cache, table[1:], lengths[-1:]), decode[-1:])


@pytest.mark.parametrize(
    ("heads", "drafts"), [(20, 0), (32, 0), (64, 0), (128, 0), (32, 3), (32, 7), (64, 2), (64, 5), (16, 8)]
)
def test_bundles_have_the_bytes_of_single_rows(heads, drafts):
    """On Hopper this compares the Gluon kernel with the Triton one. Without drafts, it is a prefill."""
    scale = 40 if DEVICE.type == "cuda" else 1
    cache, table = filled_cache([70 * scale, 130 * scale, 200 * scale])
    table[2, 1] = -1
    requests = ints([2] * 5 + [0] + [1] * 5)
    lengths = ints([196, 197, 198, 199, 200, 70, 1, 0, 64, 65, 130]) * scale
    if drafts:
        requests = ints(range(3)).repeat_interleave(drafts)
        lengths = ints([70, 130, 200])[requests] * scale - ints(range(3 * drafts))
    query = queries(len(lengths), heads)
    packed, starts = torch.zeros(8192 * scale, device=DEVICE), ints([-5] * 2 * len(lengths))
    operands, rows = Operands(*query, cache), Rows(table, lengths, None if drafts else requests, drafts or 1)
    scorer, chunk = Scorer(rows, operands, TARGET), slice(0, len(rows))
    score = scorer.packed(chunk, 128 * scale, 0) if drafts else scorer.into_rows(chunk, 256 * scale, 0, 10**6)
    score(operands.tensors(rows, scores=packed, row_starts=starts))
    expected = score_paged(*query, cache, table[requests], lengths)
    for row, length in enumerate(lengths.tolist()):
        assert same_bytes(packed[starts[row] * 64 :][:length], expected[row, :length])


@pytest.mark.parametrize(("heads", "drafts", "reads"), [(32, 3, 1), (32, 7, 1), (64, 3, 1), (64, 5, 2)])
def test_an_odd_number_of_drafts_shares_its_reads(heads, drafts, reads):
    cache, table = filled_cache([64])
    with counting() as counted:
        score_paged(*queries(drafts, heads), cache, table * 0 - 1, ints([64] * drafts), rows_per_request=drafts)
    assert counted.bad_pages == reads


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter can be watched")
def test_programs_take_equal_shares_of_bundles_that_straddle_requests(monkeypatch):
    shares = Counter()

    def count_pages(inputs, first_row, last_row, request, sampled, first_page, end_page, *others):
        shares[tl.program_id(0).handle.data.item()] += max((end_page - first_page).handle.data.item(), 0)

    monkeypatch.setattr(paged, "score_pages", count_pages)
    # One bundle of one request, and one with a row of each of eight.
    requests = ints([0] * 8 + [*range(1, 9)])
    cache, table = filled_cache([1] * 9, table_width=40)
    score_paged(*queries(16, 32), cache, table, ints([2560] * 8 + [640] * 8), requests=requests)
    assert [*shares.values()] == [30] * 4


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
