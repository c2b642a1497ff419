"""Exact top-k of many short rows, one warp to a row, by bisecting the k-th rank.

A prefill of V4 or QSA has thousands of rows with few keys. Histograms would cost more than their scores.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common.counters import NAN_ROWS, SELECT_LAUNCHES, count, count_launch
from indexfuse.kernels.common.launch import kernel
from indexfuse.kernels.common.primitives import await_inputs, device_range, release_next_kernel, store_in_place
from indexfuse.kernels.common.rows import request_of, visible_keys
from indexfuse.kernels.score.schedule import PAGE_SIZE
from indexfuse.kernels.select.mapping import mapped
from indexfuse.kernels.select.radix import NAN_RANK, ranks_of

SHORT_ROW = tl.constexpr(2048)
PACKED = tl.constexpr(512)


@triton.jit
def _winners(ranks, k):
    """The k lowest ranks. Among equal ones, the first."""
    threshold = tl.zeros((), tl.uint32)
    bit = tl.full((), 1 << 31, tl.uint32)
    below = 0
    while (bit > 0) & (below < k):
        passing = tl.sum((ranks < (threshold | bit)).to(tl.int32))
        if passing <= k:
            threshold |= bit
            below = passing
        bit >>= 1
    if below < k:
        tied = ranks == threshold
        ranks -= (tied & (tl.cumsum(tied.to(tl.int32)) <= k - below)).to(tl.uint32)
    return ranks < threshold


@kernel(aligned=("scores",))
def _select_short_kernel(
    scores, row_starts, row_count, lengths, capacity, requests, first_row, rows_per_request, table_rows,
    k, slot_table, slot_table_stride, offsets, out, out_stride, counters, ARCH: tl.constexpr,
):  # fmt: skip
    row, positions = tl.program_id(0), tl.arange(0, SHORT_ROW)
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    length = visible_keys(lengths, row, True, capacity)
    request = request_of(row, True, requests, first_row, rows_per_request, table_rows)
    start = tl.load(row_starts + row)
    destination = out + row.to(tl.int64) * out_stride
    if length > k:
        readable = positions < tl.cdiv(length, PAGE_SIZE) * PAGE_SIZE
        ranks = ranks_of(tl.load(scores + start * PAGE_SIZE + positions, readable), positions < length)
        count(counters, NAN_ROWS, tl.sum((ranks != NAN_RANK).to(tl.int32)) < length)
        wins = _winners(ranks, k)
        store_in_place(destination + tl.cumsum(wins.to(tl.int32)) - 1, positions, wins, ARCH)
        tl.debug_barrier()
    # Winners are mapped once they are packed, when there are fewer to look up.
    if (length <= k) | (slot_table is not None or offsets is not None):
        for first in device_range(0, k, PACKED):
            places = first + tl.arange(0, PACKED)
            # Triton 3.9's interpreter spreads the scalar as an integer, which it then refuses as a mask.
            stored = ((places < k) & (length > k)) != 0
            selection = tl.load(destination + places, stored, volatile=True)
            selection = tl.where(places < tl.minimum(length, k), tl.where(length > k, selection, places), -1)
            selection = mapped(selection, row, request, slot_table, slot_table_stride, offsets, counters)
            tl.store(destination + places, selection, places < k)
    count_launch(counters, SELECT_LAUNCHES)
