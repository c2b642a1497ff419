"""Which pages each scoring program takes. The Triton kernel and Hopper's share this.

Consecutive rows form a bundle, which shares one read of each page. The grid is fixed. Every
program sums the live lengths and takes an equal share of the (bundle, page) pairs, so a captured
graph does no work for capacity that is unused, and one long row spreads over the whole GPU.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import SCORE_LAUNCHES, count_launch
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import request_of, visible_keys

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
NO_ROOM = tl.constexpr(-1)


@triton.jit
def _scored_keys(lengths, rows, row_count, capacity, skip_up_to):
    visible = visible_keys(lengths, rows, rows < row_count, capacity)
    return tl.where(visible > skip_up_to, visible, 0)


@triton.jit
def score_share(
    bundles, members, inputs, lengths, capacity, requests, first_row, rows_per_request, table_rows,
    row_count, skip_up_to, settled, scores, scores_stride, scratch_pages, row_starts, counters,
    SCORE_PAGES: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """`bundles` and `members` count a launch's bundles and a bundle's rows, in the caller's layouts."""
    BUNDLE_ROWS: tl.constexpr = members.shape[0]
    if settled == 0:
        await_inputs(ARCH)
    longest = bundles * 0
    for member in tl.static_range(BUNDLE_ROWS):
        longest = tl.maximum(
            longest, _scored_keys(lengths, bundles * BUNDLE_ROWS + member, row_count, capacity, skip_up_to)
        )
    bundle_pages = tl.cdiv(longest, PAGE_SIZE)
    bundle_ends = tl.cumsum(bundle_pages, axis=0)
    # Rows are packed into the scratch in order, so those that find no room are the last ones.
    fits = bundle_ends <= (2**31 - 1 if row_starts is None else scratch_pages // BUNDLE_ROWS)
    total = tl.sum(tl.where(fits, bundle_pages, 0), axis=0)

    share = tl.cdiv(total, tl.num_programs(0))
    cursor = tl.program_id(0) * share
    stop = tl.minimum(cursor + share, total)
    if row_starts is not None:  # noqa: SIM102
        # The last program has the least to score.
        if tl.program_id(0) == tl.num_programs(0) - 1:
            await_inputs(ARCH)
            for member in tl.static_range(BUNDLE_ROWS):
                start = tl.where(
                    fits, (bundle_ends - bundle_pages) * BUNDLE_ROWS + member * bundle_pages, NO_ROOM
                )
                row = bundles * BUNDLE_ROWS + member
                tl.store(row_starts + row, start, mask=row < row_count)
                tl.store(row_starts + row_count + row, 0, mask=row < row_count)

    while cursor < stop:
        # Both the bundle's number and its start are maxima over the finished bundles: one reduction.
        finished = tl.where(bundle_ends <= cursor, bundle_ends, -1).to(tl.int64)
        latest = tl.max((finished << 32) + bundles + 1, axis=0)
        bundle = tl.where(latest < 0, 0, latest & 0xFFFF).to(tl.int32)
        bundle_start = tl.maximum(latest >> 32, 0).to(tl.int32)

        rows = bundle * BUNDLE_ROWS + members
        limits = _scored_keys(lengths, rows, row_count, capacity, skip_up_to)
        owners = request_of(rows, rows < row_count, requests, first_row, rows_per_request, table_rows)
        pages = tl.cdiv(tl.max(limits, axis=0), PAGE_SIZE)
        end_page = tl.minimum(pages, stop - bundle_start)
        if row_starts is None:
            row_stride = scores_stride.to(tl.int64)
            destination = scores + bundle * BUNDLE_ROWS * row_stride
        else:
            row_stride = pages * PAGE_SIZE
            destination = scores + bundle_start * BUNDLE_ROWS * PAGE_SIZE

        # A bundle that straddles requests takes one turn for each of them.
        while tl.max(limits, axis=0) > 0:
            request = tl.max(tl.where(limits > 0, owners, -1), axis=0)
            turn = tl.where(owners == request, limits, 0)
            SCORE_PAGES(
                inputs, bundle * BUNDLE_ROWS, row_count - 1, request, cursor - bundle_start,
                tl.minimum(end_page, tl.cdiv(tl.max(turn, axis=0), PAGE_SIZE)), destination, row_stride,
                members, turn, counters, HEADS, PADDED_HEADS, STAGES, row_starts is not None, OFFSET, ARCH,
            )  # fmt: skip
            limits -= turn
        cursor = bundle_start + end_page
    # A program with no pages must wait too, or our end would not imply the previous kernel's.
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    count_launch(counters, SCORE_LAUNCHES)
