"""Rows that found no room in the scratch, or whose gate failed: scored and selected a tile at a time.

Programs take equal shares of those rows' tiles. Each scores a tile into memory of its own and
lists what may win, so no program waits for another, however small the scratch is.
"""

from typing import Any

import triton
import triton.language as tl

from indexfuse.kernels.common.counters import NAN_ROWS, OVERFLOW_ROWS, REDONE_ROWS, count
from indexfuse.kernels.common.launch import INTERPRETED, Launch, Target, Temporary, kernel
from indexfuse.kernels.common.primitives import await_inputs, load_in_place, loop_condition, release_next_kernel
from indexfuse.kernels.common.rows import request_of, visible_keys
from indexfuse.kernels.score.operands import ALIGNED, Operands, ScoringInputs
from indexfuse.kernels.score.paged import score_pages
from indexfuse.kernels.score.schedule import NO_ROOM, PAGE_SIZE, WHOLE_PAGES
from indexfuse.kernels.select.lists import (
    HANDOVER_CELLS,
    MAX_PARTS,
    NO_TIE_END,
    TILE,
    best_listed,
    filter_lists,
    hand_over,
    list_range,
    load_tile,
)
from indexfuse.kernels.select.mapping import store_selection
from indexfuse.kernels.select.radix import WARPS
from indexfuse.kernels.select.workspace import BINS, CELLS, open_workspace

# A program's share of the scratch. It can end one row and begin another, each with a list and a report.
PROGRAM_CELLS = TILE.value + 2 * (HANDOVER_CELLS.value + 1)


@triton.jit
def _score_and_list(
    inputs, row, request, start, end, length, k, tile_scores, workspace, counters,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    one_row = tl.arange(0, 1)
    filled = start * 0
    has_nan = start < 0
    cut_off = tl.full((), float("-inf"), tl.float32)
    while loop_condition(start < end, disable_licm=True):
        stop = tl.minimum(start + TILE, end)
        scores = tile_scores - start // TILE * TILE
        score_pages(
            inputs, row, row, request, False, start // KEYS, tl.cdiv(stop, KEYS), scores, 0, one_row,
            length + one_row, counters, HEADS, PADDED_HEADS, STAGES, WHOLE_PAGES, OFFSET, ARCH, KEYS,
        )  # fmt: skip
        tl.debug_barrier()
        filled, cut_off, saw_nan = list_range(
            scores, load_tile(scores, start, stop, PAGE_SIZE, ARCH), start, stop, cut_off, NO_TIE_END, filled,
            k, workspace, PAGE_SIZE, ARCH,
        )  # fmt: skip
        has_nan |= saw_nan
        start = stop
    return filled, has_nan


@kernel(aligned=ALIGNED)
def _overflow_kernel(
    q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
    cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS: tl.constexpr,
    scores, row_starts, row_count, lengths, capacity, requests, first_row, rows_per_request, table_rows,
    k, slot_table, slot_table_stride, offsets, out, out_stride, workspaces, counters, MAX_ROWS: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    rows = tl.arange(0, MAX_ROWS)
    starts = tl.load(row_starts + rows, mask=rows < row_count, other=0)
    if tl.min(starts) != NO_ROOM:
        return
    workspace = open_workspace(workspaces)
    inputs = ScoringInputs(
        q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
        cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS,
    )  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    handovers = (scores + programs * TILE).to(tl.pointer_type(tl.int32))
    reports = handovers + 2 * programs * HANDOVER_CELLS

    keys = visible_keys(lengths, rows, starts == NO_ROOM, capacity)
    tiles = tl.where(keys > k, tl.cdiv(keys, TILE), 0)
    tile_ends, total = tl.cumsum(tiles, axis=0), tl.sum(tiles)
    share = tl.maximum(tl.cdiv(total, programs), tl.cdiv(tl.max(tiles), MAX_PARTS - 1))
    cursor = program * share
    stop = tl.minimum(cursor + share, total)
    while loop_condition(cursor < stop, disable_licm=True):
        row = tl.sum((tile_ends <= cursor).to(tl.int32))
        first_tile = tl.max(tl.where(tile_ends <= cursor, tile_ends, 0))
        length = visible_keys(lengths, row, True, capacity)
        request = request_of(row, True, requests, first_row, rows_per_request, table_rows)
        end_tile = first_tile + tl.cdiv(length, TILE)
        filled, has_nan = _score_and_list(
            inputs, row, request, (cursor - first_tile) * TILE,
            tl.minimum((tl.minimum(stop, end_tile) - first_tile) * TILE, length), length, k,
            scores + program * TILE, workspace, counters, HEADS, PADDED_HEADS, KEYS, STAGES, OFFSET, ARCH,
        )  # fmt: skip
        first = first_tile // share
        parts = (end_tile - 1) // share - first + 1
        # The next shared row begins where this one ends or later, so their cells never meet.
        lists, sizes = handovers + 2 * first * HANDOVER_CELLS, reports + 2 * first
        finishes = parts == 1
        if parts > 1:
            ticket = row_starts + row_count + row
            finishes = hand_over(filled, has_nan, lists, sizes, ticket, program - first, parts, workspace)
            if finishes:
                filled, has_nan = filter_lists(lists, sizes, parts, k, workspace, ARCH)
        if finishes:
            selection, saw_nan, _ = best_listed(filled, k, workspace)
            selection = tl.where(tl.arange(0, BINS) < k, selection, -1)
            if parts > 1:
                selection = load_in_place(lists + selection, selection >= 0, -1, ARCH)
            store_selection(
                selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride, counters
            )
            count(counters, NAN_ROWS, has_nan | saw_nan)
            count(counters, OVERFLOW_ROWS if requests is None else REDONE_ROWS, finishes)
        tl.debug_barrier()
        cursor = end_tile


def plan_overflow(operands: Operands, target: Target, scratch_cells: int, arguments: dict[str, Any]) -> Launch:
    """It follows the selector, and takes over its `scores`, of which it needs at least PROGRAM_CELLS."""
    programs = min(target.multiprocessors, scratch_cells // PROGRAM_CELLS)
    is_hopper = target.arch == 90
    return Launch(
        _overflow_kernel, target, programs, operands.cache.device, **arguments,
        # Triton asks for room beside our shared memory only if its own pipeline is as large as Hopper's.
        workspaces=None if is_hopper else Temporary(programs * CELLS.value),
        KEYS=1024 if INTERPRETED else 256 if is_hopper else 128,
        STAGES=4 // operands.cache.itemsize if is_hopper else 2, num_warps=WARPS.value,
    )  # fmt: skip
