"""What `topk_paged` promises for any batch, table and memory layout."""

import ctypes
import mmap

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from indexfuse import score_paged, topk_paged
from indexfuse.kernels.common.layout import PAGE_BYTES, pages_for
from indexfuse.kernels.front import reference
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.select import reference as select_reference
from indexfuse.kernels.select.paged import SCRATCH_PAGE_BYTES
from tests.support import DEVICE, POISON, counting, filled_cache, ints, queries, same_bytes, slots_of


def with_gaps(tensor, gap, filler):
    """The same values, in rows that lie `gap` elements apart."""
    wide = tensor.new_full((len(tensor), tensor.shape[1] + gap), filler)
    return wide[:, : tensor.shape[1]].copy_(tensor)


@settings(max_examples=12, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    request_lengths=st.lists(st.integers(0, 400), min_size=1, max_size=3),
    rows_per_request=st.sampled_from([None, 1, 3]),
    heads=st.sampled_from([3, 32, 64]),
    k=st.sampled_from([1, 63, 64, 200]),
    gap=st.sampled_from([0, 1, 5]),
    integers=st.sampled_from([torch.int32, torch.int64]),
    rows_that_fit=st.sampled_from([1, 2, 64]),
    seed=st.integers(0, 2**16),
)
def test_any_batch_selects_the_best_of_the_references_scores(
    request_lengths, rows_per_request, heads, k, gap, integers, rows_that_fit, seed
):
    torch.manual_seed(seed)
    cache, table = filled_cache(request_lengths)
    if rows_per_request:
        owners = ints(range(len(table))).repeat_interleave(rows_per_request)
        options = {"rows_per_request": rows_per_request}
    else:
        owners = ints(torch.randint(len(table), (7,)))
        options = {"requests": owners.to(integers)}
    lengths = ints(request_lengths)[owners] - ints(torch.randint(70, (len(owners),)))
    q_fp8, weights = queries(len(owners), heads)
    pool = with_gaps(cache, 16 * gap, POISON), with_gaps(table.to(integers), gap, 2**30)
    inputs = (q_fp8, with_gaps(weights, gap, torch.nan), *pool, lengths.to(integers))
    scratch_bytes = rows_that_fit * table.shape[1] * SCRATCH_PAGE_BYTES

    with counting() as counted:
        picked = topk_paged(*inputs, k, scratch_bytes=scratch_bytes, **options)
    scores = score_paged(*inputs, **options)
    expected = score_reference.score_paged(q_fp8, weights, cache, table, lengths, requests=owners)
    torch.testing.assert_close(scores, expected, atol=5e-3, rtol=5e-3)
    assert torch.equal(picked, select_reference.select_topk(scores, lengths, k))
    assert (counted.select_launches > 0, counted.bad_pages, counted.nan_rows) == (True, 0, 0)


@pytest.mark.parametrize("rows", [8, 32, 33, 64, 256])
def test_a_batch_without_keys_selects_nothing_and_reads_no_page(rows):
    cache, table = filled_cache([0] * rows)
    with counting() as counted:
        picked = topk_paged(*queries(rows, 64), cache, table, ints([0] * rows), 512)
    assert (picked == -1).all()
    assert (counted.select_launches, counted.bad_pages) == (1, 0)


@pytest.mark.parametrize(
    "neighbours", [[5] * 63, [5] * 64, pytest.param([1 << 18], marks=pytest.mark.gpu)], ids=sum
)
def test_a_row_of_tied_scores_does_not_depend_on_its_neighbours(neighbours):
    length, k = 3000, 2048
    cache, table = filled_cache([length, *neighbours])
    slots = slots_of(table[0], ints(range(length)))
    three_keys = torch.randn(3, 128).to(DEVICE)[torch.randint(3, (length,))]
    reference.write_cache(cache, slots, *reference.quantize(three_keys, pow2_scales=False))
    q_fp8, weights = queries(len(table), 32)
    lengths = ints([length, *neighbours])
    alone = (q_fp8[:1], weights[:1], cache, table[:1], lengths[:1])
    scores = score_paged(*alone)
    assert len(scores[0, :length].unique()) <= 3
    for options in ({}, {"requests": ints(range(len(table)))}):
        picked = topk_paged(q_fp8, weights, cache, table, lengths, k, **options)
        assert torch.equal(picked[:1], select_reference.select_topk(scores, lengths[:1], k))


@pytest.mark.parametrize("capacity", [779424, 779425, 1 << 20])
def test_a_wide_table_changes_no_index(capacity):
    cache, table = filled_cache([300], table_width=pages_for(capacity))
    q_fp8, weights = queries(1, 64)
    picks = [topk_paged(q_fp8, weights, cache, each, ints([300]), 100) for each in (table, table[:, :5])]
    assert torch.equal(*picks)


def before_unreadable_memory(tensor):
    """A copy that ends where its mapping does, so that a read past it ends the process."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=torch.uint8, count=tensor.nbytes, offset=size - tensor.nbytes)
    guard = ctypes.c_void_p(copy.data_ptr() + tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="compute-sanitizer does this on a GPU")
@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("prefill", [False, True])
def test_nothing_is_read_past_the_end_of_an_argument(rows, prefill):
    cache, table = filled_cache([64])
    cache, table = cache[table[0]], torch.zeros_like(table)
    inputs = (*queries(rows, 5), cache, table, ints(range(65 - rows, 65)))
    options = (
        {"requests": before_unreadable_memory(ints([0] * rows))} if prefill else {"rows_per_request": rows}
    )
    guarded = [before_unreadable_memory(tensor) for tensor in inputs]
    assert same_bytes(score_paged(*guarded, **options), score_paged(*inputs, **options))
    assert torch.equal(topk_paged(*guarded, 9, **options), topk_paged(*inputs, 9, **options))


class ScratchSizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.new_empty.default and result.dtype == torch.float32:
            self.seen.add(result.nbytes)
        return result


def test_scratch_does_not_creep_up_with_the_context():
    cache = torch.zeros(1, PAGE_BYTES, dtype=torch.uint8, device=DEVICE)
    inputs, requests = queries(24, 64), ints([0] * 24)
    with ScratchSizes() as sizes:
        for context in range(4608, 1 << 18, 9 * 4608):
            table = ints([[0] * pages_for(context)])
            topk_paged(*inputs, cache, table, ints([1] * 24), 8, requests=requests, scratch_bytes=20 << 20)
    assert sizes.seen - {0} == {16 << 20, 20 << 20}
