from dataclasses import replace

import pytest
import torch

from indexfuse import score_paged, topk_paged
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front import reference
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.select import paged as topk
from indexfuse.kernels.select import reference as select_reference
from indexfuse.kernels.select.overflow import PROGRAM_CELLS
from indexfuse.kernels.select.paged import SCRATCH_PAGE_BYTES, plan_selector
from tests.kernels.select.test_matrix import PATTERNS
from tests.support import DEVICE, TARGET, captured, counting, filled_cache, ints, queries, randn


def composed(q_fp8, weights, cache, table, lengths, k, **options):
    return select_reference.select_topk(
        score_paged(q_fp8, weights, cache, table, lengths, **options), lengths, k
    )


def test_equals_scoring_and_then_selecting():
    lengths = [2500, 2048, 0, 2049, 17]
    inputs = (*queries(5, 64), *filled_cache(lengths), ints(lengths), 2048)
    with counting() as counted:
        picked = topk_paged(*inputs)
    assert torch.equal(picked, composed(*inputs))
    assert (counted.score_launches, counted.select_launches) == (1, 1)


def test_rows_of_at_most_k_keys_read_no_page():
    cache, table = filled_cache([0, 0], table_width=2)
    with counting() as counted:
        picked = topk_paged(*queries(2, 64), cache, table, ints([100, 2]), 100)
    assert picked.tolist() == [list(range(100)), [0, 1, *[-1] * 98]]
    assert counted.bad_pages == 0


@pytest.mark.parametrize("drafts", [1, 3, 4])
def test_decode_rows_that_overflow_the_scratch_give_the_same_indices(drafts):
    request_lengths = [100, 320, 20, 300, 257]
    lengths = ints([length - draft for length in request_lengths for draft in range(drafts)])
    inputs = (*queries(len(lengths), 64), *filled_cache(request_lengths), lengths, 32)
    with counting() as counted:
        picked = topk_paged(*inputs, rows_per_request=drafts, scratch_bytes=10 * SCRATCH_PAGE_BYTES)
    assert torch.equal(picked, composed(*inputs, rows_per_request=drafts))
    assert 0 < counted.overflow_rows < len(lengths)


@pytest.mark.parametrize(("programs", "k"), [(2, 2048), (5, 100)])
@pytest.mark.slow
def test_programs_share_the_rows_that_overflow(monkeypatch, programs, k):
    target = replace(TARGET, multiprocessors=programs)
    monkeypatch.setattr("indexfuse.indexer.functional.target_of", lambda device: target)
    # The first rows fill the scratch. With five programs, one of them ends a shared row and begins another.
    fillers = [-(-PROGRAM_CELLS * programs // 3)] * 3
    lengths = [*fillers, 20000, 5, 17000, 3000]
    cache, table = filled_cache(lengths)
    q_fp8, weights = queries(len(lengths), 4)
    # Most of this row's scores are zero.
    weights[5, 1:] = 0
    weights[5, 0] = -1
    table[3, 200] = -1
    inputs = (q_fp8, weights, cache, table, ints(lengths), k)
    with counting() as counted:
        picked = topk_paged(*inputs, scratch_bytes=4 * sum(fillers) + 3 * SCRATCH_PAGE_BYTES)
    assert torch.equal(picked, composed(*inputs))
    assert (counted.overflow_rows, counted.bad_pages) == (3, 1)


def test_scores_go_to_the_scratch_that_the_caller_brings():
    inputs, scratch = (*queries(2, 4), *filled_cache([90, 70]), ints([90, 70]), 8), randn(PROGRAM_CELLS)
    assert torch.equal(topk_paged(*inputs, scratch=scratch), composed(*inputs))
    assert torch.equal(scratch[:90], score_paged(*inputs[:-1])[0, :90])
    for bad in (scratch[:64], scratch[1:]):
        with pytest.raises(ValueError, match="scratch must"):
            topk_paged(*inputs, scratch=bad)


def test_a_call_that_passed_does_not_excuse_a_bad_one_like_it():
    inputs = (*queries(1, 4), *filled_cache([9]), ints([9]))
    topk_paged(*inputs, 1)
    for k in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="k must be an int"):
            topk_paged(*inputs, k)


def test_scratch_follows_live_lengths_not_capacity():
    inputs = (*queries(8, 64), *filled_cache([100] * 8, table_width=16), ints([100] * 8), 32)
    with counting() as counted:
        picked = topk_paged(*inputs, scratch_bytes=16 * SCRATCH_PAGE_BYTES)
    assert torch.equal(picked, composed(*inputs))
    assert counted.overflow_rows == 0


@pytest.mark.parametrize("rows_that_fit", [1, 4])
def test_prefill_in_chunks_gives_the_same_indices(rows_that_fit):
    requests, lengths = ints([1] * 6 + [0] * 5), ints([*range(251, 257), *range(30, 35)])
    inputs = (*queries(11, 64), *filled_cache([34, 256]), lengths, 32)
    picked = topk_paged(*inputs, requests=requests, scratch_bytes=rows_that_fit * 4 * SCRATCH_PAGE_BYTES)
    assert torch.equal(picked, composed(*inputs, requests=requests))


@pytest.mark.parametrize(
    ("pattern", "k"), [*((pattern, 600) for pattern in PATTERNS), ("specials", 1), ("normal", 1024)]
)
@pytest.mark.parametrize("is_prefill", [False, True])
def test_short_rows_match_a_stable_sort(monkeypatch, pattern, k, is_prefill):
    monkeypatch.setattr(topk, "_select_packed_kernel" if is_prefill else "_select_short_kernel", None)
    lengths = ints([2048, 1001, k + 1, k, 0])
    scores = torch.stack([PATTERNS[pattern](2048) for _ in lengths]).to(DEVICE)
    rows = Rows(ints([[0] * 32]), lengths, lengths * 0 if is_prefill else None, 5)
    out, row_starts = ints([[-5] * k] * 5), ints([*range(0, 160, 32), *[0] * 5])
    with counting() as counted:
        select = plan_selector(rows, slice(0, 5), 2048, 2048, out, TARGET)
        select(dict(vars(rows), scores=scores, row_starts=row_starts, out=out))
    assert torch.equal(out, select_reference.select_topk(scores, lengths, k))
    assert counted.nan_rows == sum(bool(scores[row, : lengths[row]].isnan().any()) for row in range(3))


@pytest.mark.parametrize(("pattern", "k"), [*((pattern, 2048) for pattern in PATTERNS), ("specials", 512)])
def test_decode_rows_of_two_tiles_match_a_stable_sort(pattern, k):
    keys, lengths, out = 16384, ints([16384, 8193]), ints([[-5] * k] * 2)
    scores, rows = PATTERNS[pattern](2 * keys).view(2, -1).to(DEVICE), Rows(ints([[0] * 256] * 2), lengths)
    select = plan_selector(rows, slice(0, 2), keys, keys, out, TARGET)
    select(dict(vars(rows), scores=scores, row_starts=ints([0, 256, 0, 0]), out=out))
    assert torch.equal(out, select_reference.select_topk(scores, lengths, k))


@pytest.mark.parametrize(
    ("pattern", "k"), [("normal", 512), ("normal", 1024), ("rising", 2000), ("specials", 512)]
)
def test_parts_join_lists_of_any_length_with_a_small_k(pattern, k):
    """Their lists fill one step of the join, two, more than the small tile, and more than the whole list."""
    keys, target = 5 * 8192, replace(TARGET, multiprocessors=5)
    scores, lengths, out = PATTERNS[pattern](keys).to(DEVICE), ints([keys - 5]), ints([[-5] * k])
    rows = Rows(ints([[0] * (keys // 64)]), lengths)
    select = plan_selector(rows, slice(0, 1), keys, keys, out, target)
    select(dict(vars(rows), scores=scores, row_starts=ints([0, 0]), out=out))
    assert torch.equal(out, select_reference.select_topk(scores[None], lengths, k))


def test_a_small_cap_adds_no_launch_to_few_rows_on_a_long_context():
    zeros, table = ints([0] * 64), ints([[0] * (576 * 1024 // 64)])
    inputs = (
        Rows(table, zeros, zeros),
        Operands(*queries(64, 64), filled_cache([1])[0]),
        ints([[0] * 2048] * 64),
    )
    assert [len(topk.PagedTopK(*inputs, TARGET, mib << 20)._launches) for mib in (16, 256)] == [5, 5]


@pytest.mark.parametrize("table_width", [7, 33], ids=["short rows", "long rows"])
def test_slots_and_offsets_keep_position_order(table_width):
    requests, offsets = ints([1, 0, 1]), ints([1000, 0, 77])
    cache, table = filled_cache([20, 400], table_width)
    inputs = (*queries(3, 64), cache, table, ints([399, 20, 400]), 48)
    positions = topk_paged(*inputs, requests=requests)
    slots = table[requests].gather(1, positions.clamp(min=0).long() // 64) * 64 + positions % 64
    assert torch.equal(
        topk_paged(*inputs, requests=requests, slot_table=table), slots.where(positions >= 0, -1)
    )
    shifted = (positions + offsets[:, None]).where(positions >= 0, -1)
    assert torch.equal(topk_paged(*inputs, requests=requests, offsets=offsets), shifted)


def test_gates_keep_the_precision_that_bf16_would_lose():
    cache, table = filled_cache([2])
    one_hot = torch.eye(2, 128, device=DEVICE).to(torch.float8_e4m3fn)
    reference.write_cache(cache, table[0, 0].long() * 64 + ints([0, 1]), one_hot, torch.ones(2, device=DEVICE))
    weights = torch.tensor([[1, 1 + 2**-9]], device=DEVICE)
    assert topk_paged(one_hot[None], weights, cache, table, ints([2]), 1).tolist() == [[1]]


def test_no_rows_and_no_pages():
    cache, table = filled_cache([5])
    assert topk_paged(*queries(0, 64), cache, table, ints([]), 4).shape == (0, 4)
    assert topk_paged(*queries(1, 64), cache, table[:, :0], ints([5]), 2).tolist() == [[-1, -1]]


@pytest.mark.gpu
@pytest.mark.parametrize("scratch_bytes", [256 << 20, 16384 * SCRATCH_PAGE_BYTES])
def test_a_graph_captured_on_a_dummy_batch_replays_any_lengths(scratch_bytes):
    live = [40000] * 30 + [3, 2049]
    lengths = ints([2] * 32)
    inputs = (*queries(32, 64), *filled_cache(live, table_width=16384), lengths, 2048)
    graph, picked = captured(lambda: topk_paged(*inputs, scratch_bytes=scratch_bytes))
    lengths.copy_(ints(live))
    with counting() as counted:
        graph.replay()
    assert (counted.select_launches, counted.overflow_rows > 0) == (1, scratch_bytes < 256 << 20)
    assert torch.equal(picked, composed(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 64])
def test_millions_of_overflowing_scores_round_as_the_others_do(heads):
    cache, table = filled_cache([1 << 18])
    inputs = (*queries(64, heads), cache, table.expand(64, -1), ints([1 << 18] * 64), 2048)
    assert torch.equal(topk_paged(*inputs, scratch_bytes=16 << 20), topk_paged(*inputs))


@pytest.mark.gpu
def test_a_long_prefill_stays_under_its_scratch_cap():
    rows, keys, cap = 600, 93000, 64 << 20
    inputs = (*queries(rows, 64), *filled_cache([keys]), ints(range(keys - rows + 1, keys + 1)), 2048)
    requests, out = ints([0] * rows), torch.empty(rows, 2048, dtype=torch.int32, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    topk_paged(*inputs, requests=requests, out=out, scratch_bytes=cap)
    assert torch.cuda.max_memory_allocated() - before < cap + (1 << 20)
    assert torch.equal(out, composed(*inputs, requests=requests))
