"""The references and the kernels treat bad pages, requests, lengths and indices alike."""

import random

import pytest
import torch

from indexfuse import score_paged, select_topk, sparse_attention, topk_paged
from indexfuse.kernels.attention import reference as attention_reference
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.select import reference as select_reference
from indexfuse.kernels.select.mapping import to_slots
from tests.support import TARGET, counting, filled_cache, ints, queries, randn

ROWS, PAGES, K = 6, 3, 70


class Draws:
    """Seeded integers, a third of them out of range. Several are in range again once they are narrowed."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random, self.dtype = random.Random(seed), (torch.int32, torch.int64)[seed % 2]

    def one(self, end):
        good = self.random.randrange(end)
        bad = [-1, -2, end, 2**26 + good, 2**31 - 1, -(2**31)]
        if self.dtype == torch.int64:
            bad += [2**32 + good, good - 2**32, 2**58 + good, 2**63 - 1, -(2**63)]
        return self.random.choice(bad) if self.random.random() < 1 / 3 else good

    def __call__(self, end, *shape):
        return ints([self.one(end) for _ in range(torch.Size(shape).numel())], self.dtype).view(shape)


@pytest.fixture(params=range(8))
def draw(request):
    return Draws(request.param)


@pytest.mark.parametrize("page_keys", [64, 48], ids=["scaled", "plain"])
def test_scores_and_selections(draw, page_keys):
    cache, table = filled_cache([64 * PAGES])
    cache, (q_fp8, weights) = cache[table[0]], queries(ROWS, 4)
    if page_keys != 64:
        cache, q_fp8 = randn(PAGES, page_keys, 128, dtype=torch.bfloat16), q_fp8.bfloat16()
    inputs = (q_fp8, weights, cache, draw(PAGES, 3, PAGES), draw(PAGES * page_keys, ROWS))
    owners = draw.random.choice([{"requests": draw(3, ROWS)}, {"rows_per_request": 2}])
    expected = score_reference.score_paged(*inputs, **owners)
    torch.testing.assert_close(score_paged(*inputs, **owners), expected, atol=5e-3, rtol=5e-3)

    # Every good key now scores zero, so rounding cannot decide a selection.
    weights[:] = 0
    mapping = {"slot_table": draw(2**25, 3, PAGES)} if page_keys == 64 else {"offsets": draw(1000, ROWS)}
    positions = select_reference.topk_paged(*inputs, K, **owners)
    expected = select_reference.topk_paged(*inputs, K, **owners, **mapping)
    assert torch.equal(topk_paged(*inputs, K, **owners), positions)
    with counting() as counted:
        assert torch.equal(topk_paged(*inputs, K, **owners, **mapping), expected)
    assert counted.bad_slots == (positions >= 0).sum() - (expected >= 0).sum()


def test_rows_of_a_matrix(draw):
    scores, lengths, starts = randn(ROWS, 200), draw(200, ROWS), draw(200, ROWS)
    expected = select_reference.select_topk(scores, lengths, K, starts=starts)
    assert torch.equal(select_topk(scores, lengths, K, starts=starts), expected)


def test_slots(draw):
    positions, table, requests = draw(64 * PAGES, ROWS, K).int(), draw(2**25, 3, PAGES), draw(3, ROWS)
    with counting() as counted:
        to_slots(positions, table, requests, slots := torch.empty_like(positions), TARGET)
    assert torch.equal(slots, select_reference.to_slots(positions, table, requests))
    assert counted.bad_slots == (positions >= 0).sum() - (slots >= 0).sum()


@pytest.mark.parametrize("paged", [False, True])
def test_attention(draw, paged):
    q, keys = randn(3, 2, 576, dtype=torch.bfloat16), randn(PAGES, 16, 576, dtype=torch.bfloat16)
    inputs = (q[..., :512], q[..., 512:], keys, draw(16 * PAGES, 3, 12), 0.05)
    paging = {"block_table": draw(PAGES, 2, PAGES), "requests": draw(2, 3)} if paged else {}
    expected = attention_reference.sparse_attention(*inputs, **paging)
    torch.testing.assert_close(sparse_attention(*inputs, **paging).float(), expected, atol=0.05, rtol=0.02)


def test_a_table_without_rows_has_no_keys():
    cache, table = filled_cache([64])
    inputs, requests = (*queries(1, 4), cache, table[:0], ints([5])), ints([0])
    for function in (topk_paged, select_reference.topk_paged):
        assert function(*inputs, 2, requests=requests).tolist() == [[-1, -1]]
