"""Which pages each scoring program takes. The Triton kernel and Hopper's share this.

Consecutive rows form a bundle, which shares one read of each page. It takes one turn for each of its
requests, and another for those of its rows that are sampled. The grid is fixed. Every program sums the
live lengths and takes an equal share of all turns' pages, so a captured graph does no work for capacity
that is unused, and one long row spreads over the whole GPU.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import SCORE_LAUNCHES, count_launch
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import request_of, visible_keys
from indexfuse.kernels.score.survivors import KEYS_PER_SAMPLE

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
NO_ROOM = tl.constexpr(-1)
# What a launch writes: each row's scores, those and the rest of its last page, or those that pass its gate.
SCORES, WHOLE_PAGES, SURVIVORS = (tl.constexpr(each) for each in range(3))


class _RowSource(NamedTuple):
    lengths: Any
    capacity: Any
    skip_up_to: Any
    sample_above: Any
    requests: Any
    first_row: Any
    rows_per_request: Any
    table_rows: Any


@triton.jit
def _rows_of(bundle, member, row_count, group_rows, BUNDLE_ROWS: tl.constexpr):
    """A member's row, and whether there is one. With `group_rows`, each group is padded to whole bundles."""
    row, end = bundle * BUNDLE_ROWS + member, row_count
    if group_rows is not None:
        group_bundles = tl.cdiv(group_rows, BUNDLE_ROWS)
        group = bundle // group_bundles
        row -= group * (group_bundles * BUNDLE_ROWS - group_rows)
        end = tl.minimum((group + 1) * group_rows, row_count)
    return row, row < end


@triton.jit
def _keys_and_turns(source, rows, exist):
    """How many scores each row gets, and its turn: twice its request, plus one if they are a sample."""
    visible = visible_keys(source.lengths, rows, exist, source.capacity)
    keys = tl.where(visible > source.skip_up_to, visible, 0)
    turns = 2 * request_of(
        rows, exist, source.requests, source.first_row, source.rows_per_request, source.table_rows
    )
    if source.sample_above is not None:
        sampled = visible > source.sample_above
        keys, turns = tl.where(sampled, keys // KEYS_PER_SAMPLE, keys), turns + sampled.to(tl.int32)
    return keys, turns


@triton.jit
def _pages_of(source, bundles, row_count, group_rows, BUNDLE_ROWS: tl.constexpr):
    """Of all of each bundle's turns. One whose rows are not neighbours counts more than once."""
    earlier_pages, longest, last_turn = bundles * 0, bundles * 0, bundles * 0
    for member in tl.static_range(BUNDLE_ROWS):
        row, exists = _rows_of(bundles, member, row_count, group_rows, BUNDLE_ROWS)
        keys, turn = _keys_and_turns(source, row, exists)
        if source.requests is not None:
            earlier_pages += tl.where(turn == last_turn, 0, tl.cdiv(longest, PAGE_SIZE))
            longest, last_turn = tl.where(turn == last_turn, longest, 0), turn
        longest = tl.maximum(longest, keys)
    return earlier_pages + tl.cdiv(longest, PAGE_SIZE)


@triton.jit
def score_share(
    bundles, members, inputs, lengths, capacity, requests, first_row, rows_per_request, table_rows,
    row_count, group_rows, skip_up_to, sample_above, settled, scores, scores_stride, scratch_pages, row_starts,
    counters, SCORE_PAGES: tl.constexpr, WRITES: tl.constexpr, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """`bundles` and `members` count a launch's bundles and a bundle's rows, in the caller's layouts."""
    BUNDLE_ROWS: tl.constexpr = members.shape[0]
    if settled == 0:
        await_inputs(ARCH)
    source = _RowSource(
        lengths, capacity, skip_up_to, sample_above, requests, first_row, rows_per_request, table_rows
    )
    bundle_pages = _pages_of(source, bundles, row_count, group_rows, BUNDLE_ROWS)
    bundle_ends = tl.cumsum(bundle_pages, axis=0)
    # Rows are packed into the scratch in order, so those that find no room are the last ones.
    fits = bundle_ends <= (scratch_pages // BUNDLE_ROWS if scores_stride is None else 2**31 - 1)
    total = tl.sum(tl.where(fits, bundle_pages, 0), axis=0)

    share = tl.cdiv(total, tl.num_programs(0))
    cursor = tl.program_id(0) * share
    stop = tl.minimum(cursor + share, total)
    if WRITES == WHOLE_PAGES:  # noqa: SIM102
        # The last program has the least to score.
        if tl.program_id(0) == tl.num_programs(0) - 1:
            await_inputs(ARCH)
            for member in tl.static_range(BUNDLE_ROWS):
                row, exists = _rows_of(bundles, member, row_count, group_rows, BUNDLE_ROWS)
                if scores_stride is None:
                    start = (bundle_ends - bundle_pages) * BUNDLE_ROWS + member * bundle_pages
                else:
                    start = row * (scores_stride // PAGE_SIZE)
                tl.store(row_starts + row, tl.where(fits, start, NO_ROOM), mask=exists)
                tl.store(row_starts + row_count + row, 0, mask=exists)

    while cursor < stop:
        # Both the bundle's number and its start are maxima over the finished bundles: one reduction.
        finished = tl.where(bundle_ends <= cursor, bundle_ends, -1).to(tl.int64)
        latest = tl.max((finished << 32) + bundles + 1, axis=0)
        bundle = tl.where(latest < 0, 0, latest & 0xFFFF).to(tl.int32)
        bundle_start = tl.maximum(latest >> 32, 0).to(tl.int32)

        top_row = _rows_of(bundle, 0, row_count, group_rows, BUNDLE_ROWS)[0]
        rows, exist = _rows_of(bundle, members, row_count, group_rows, BUNDLE_ROWS)
        limits, turns = _keys_and_turns(source, rows, exist)
        if scores_stride is None:
            row_stride = tl.cdiv(tl.max(limits, axis=0), PAGE_SIZE) * PAGE_SIZE
            destination = scores + bundle_start * BUNDLE_ROWS * PAGE_SIZE
        else:
            row_stride = scores_stride.to(tl.int64)
            destination = scores + top_row * row_stride

        turn_start = bundle_start
        while tl.max(limits, axis=0) > 0:
            turn = tl.max(tl.where(limits > 0, turns, -2), axis=0)
            taken = tl.where(turns == turn, limits, 0)
            pages = tl.cdiv(tl.max(taken, axis=0), PAGE_SIZE)
            first_page, end_page = tl.maximum(cursor - turn_start, 0), tl.minimum(stop - turn_start, pages)
            if requests is None or first_page < end_page:
                SCORE_PAGES(
                    inputs, top_row, row_count - 1, turn >> 1, False if sample_above is None else turn & 1 == 1,
                    first_page, end_page, destination, row_stride, members, taken, counters, HEADS,
                    PADDED_HEADS, STAGES, WRITES, OFFSET, ARCH,
                )  # fmt: skip
            limits -= taken
            turn_start += pages
        # A decode bundle has one turn, which saves it this reduction.
        cursor = turn_start if requests is None else tl.min(tl.where(bundle_ends > cursor, bundle_ends, stop))
    # A program with no pages must wait too, or our end would not imply the previous kernel's.
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    count_launch(counters, SCORE_LAUNCHES)
