"""Exact top-k of each row, in ascending position."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.counters import NAN_ROWS, SELECT_LAUNCHES, count, count_launch
from indexfuse.kernels.common.launch import Launch, Place, Target, Temporary, kernel
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.primitives import await_inputs, load_in_place, release_next_kernel
from indexfuse.kernels.select.lists import HANDOVER_CELLS, MAX_PARTS, TILE, load_double_tile, load_tile
from indexfuse.kernels.select.long_rows import UNSHARED_TILES, select_long_row
from indexfuse.kernels.select.mapping import store_selection, within_table
from indexfuse.kernels.select.radix import WARPS, best_of_tile, tile_indices, tile_mask
from indexfuse.kernels.select.workspace import BINS, open_workspace, workspaces_for

# Bounds the generic twin's workspaces.
MAX_ROWS_PER_LAUNCH = 2048
# At 64, two programs share a multiprocessor and fill each other's waits. A decode step has few
# rows, which are up to twice as fast apart. With fewer than 96, a row of two tiles would spill.
SHARING_REGISTERS = 64
SOLE_REGISTERS = 96


def _parts_of(row_count: int, capacity: int, target: Target) -> int:
    """Few rows are shared, or the GPU would idle."""
    is_long = capacity > UNSHARED_TILES.value * TILE.value
    return max(1, min(MAX_PARTS.value, target.multiprocessors // row_count)) if is_long else 1


def selecting_launch(
    function: Any, target: Target, device: torch.device, capacity: int, many_rows: bool, /, **arguments: Any
) -> Launch:
    """For a kernel that is built on `select_row`, and writes to `out`."""
    parts = _parts_of(arguments["row_count"], capacity, target)
    programs = arguments["row_count"] * parts
    return Launch(
        function, target, programs, device, **arguments,
        # Any int32 pointer stands in for what no program touches.
        handovers=Temporary(programs * (HANDOVER_CELLS.value + 1)) if parts > 1 else Place("out"),
        workspaces=workspaces_for(programs, target),
        num_warps=WARPS.value, maxnreg=SHARING_REGISTERS if many_rows else SOLE_REGISTERS,
    )  # fmt: skip


@triton.jit
def row_and_part(row_count):
    parts = tl.num_programs(0) // row_count
    return tl.program_id(0) // parts, tl.program_id(0) % parts, parts


@triton.jit
def select_row(
    scores, length, k, row, part, parts, handovers, tickets, workspace, counters,
    SMALL_K: tl.constexpr, DOUBLE: tl.constexpr, PADDING: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Whether this program has the row's selection, and its 2048 values: ascending positions, then -1.

    With SMALL_K, rows of up to 2048 scores have something to select, and get a tile of that size.
    With DOUBLE, a row of two tiles stays in registers too. With either, the scores must be fp32.
    """
    places = tl.arange(0, BINS)
    selection = places
    finishes = part == 0
    has_nan = part < 0
    if length > (2 * TILE if DOUBLE else TILE):
        reports = handovers + tl.num_programs(0) * HANDOVER_CELLS + row * parts
        finishes, selection, has_nan = select_long_row(
            scores, length, k, handovers + row * parts * HANDOVER_CELLS, reports, tickets + row, part, parts,
            workspace, SMALL_K, PADDING, ARCH,
        )  # fmt: skip
    elif finishes & (length > k):
        if SMALL_K and length <= BINS:
            bits = load_in_place(scores + tile_indices(0, 1), tile_mask(length, 1), 0, ARCH)
            selection, _, has_nan, _ = best_of_tile(bits.to(tl.float32, bitcast=True), length, k, workspace)
        elif DOUBLE and length > TILE:
            selection, _, has_nan, _ = best_of_tile(
                load_double_tile(scores, length, ARCH), length, k, workspace
            )
        else:
            selection, _, has_nan, _ = best_of_tile(
                load_tile(scores, 0, length, PADDING, ARCH), length, k, workspace
            )
    count(counters, NAN_ROWS, finishes & has_nan)
    return finishes, tl.where(places < tl.minimum(length, k), selection, -1)


@kernel()
def _select_kernel(
    scores, scores_stride, columns, lengths, starts, has_starts, lengths_are_ends, first_row, row_count,
    requests, has_requests, slot_table, slot_table_stride, table_rows, table_width, offsets,
    k, out, out_stride, handovers, tickets, workspaces, counters, ARCH: tl.constexpr,
):  # fmt: skip
    in_launch, part, parts = row_and_part(row_count)
    row = first_row + in_launch
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    start = tl.load(starts + row, mask=has_starts != 0, other=0).to(tl.int64)
    length = tl.load(lengths + row).to(tl.int64) - start * lengths_are_ends
    length = tl.where(start < 0, 0, tl.maximum(tl.minimum(length, columns - start), 0)).to(tl.int32)
    row_scores = scores + row.to(tl.int64) * scores_stride + start
    finishes, selection = select_row(
        row_scores, length, k, in_launch, part, parts, handovers, tickets, open_workspace(workspaces), counters,
        False, False, 1, ARCH,
    )  # fmt: skip
    if finishes:
        request = tl.where(has_requests != 0, tl.load(requests + row, mask=has_requests != 0, other=0), row)
        request = tl.where((request >= 0) & (request < table_rows), request, -1).to(tl.int32)
        store_selection(
            selection, row, within_table(selection, request, table_width), k, slot_table, slot_table_stride,
            offsets, out, out_stride, counters,
        )  # fmt: skip
    count_launch(counters, SELECT_LAUNCHES)


class ScoreRows(NamedTuple):
    """Row r has `lengths[r]` of `scores` [rows, columns], from column `starts[r]` on, or from 0.

    Scores are fp32, bf16 or fp16, each with a kernel of its own. The other tensors are int32 or
    int64, and may have further rows. The last three map positions, as those of `Rows` do.
    """

    scores: torch.Tensor
    lengths: torch.Tensor
    starts: torch.Tensor | None = None
    # Whether `lengths` holds the column at which each row ends instead.
    lengths_are_ends: bool = False
    slot_table: torch.Tensor | None = None
    requests: torch.Tensor | None = None
    offsets: torch.Tensor | None = None


@by_layout
def _plan(rows: ScoreRows, out: torch.Tensor, target: Target) -> list[tuple[Launch, int]] | None:
    """Each launch, and the tickets that it needs. None if a tensor must be made dense first."""
    if any(isinstance(each, torch.Tensor) and dense(each) is not each for each in rows):
        return None
    (count, columns), table = rows.scores.shape, rows.slot_table
    table_rows, table_width = (0, 0) if table is None else table.shape
    # Flags instead of None, so that fewer variants compile.
    optional = {name: each is not None for name, each in (("starts", rows.starts), ("requests", rows.requests))}
    arguments = dict(
        **{name: Place(name if given else "lengths") for name, given in optional.items()},
        **{f"has_{name}": int(given) for name, given in optional.items()},
        scores_stride=rows.scores.stride(0), columns=columns, lengths_are_ends=int(rows.lengths_are_ends),
        slot_table_stride=0 if table is None else table.stride(0), table_rows=table_rows,
        table_width=table_width, k=out.shape[1], out_stride=out.stride(0),
    )  # fmt: skip
    sizes = {first: min(count - first, MAX_ROWS_PER_LAUNCH) for first in range(0, count, MAX_ROWS_PER_LAUNCH)}
    return [
        (
            selecting_launch(
                _select_kernel, target, out.device, columns, True, **arguments, first_row=first, row_count=size
            ),
            size if _parts_of(size, columns, target) > 1 else 0,
        )
        for first, size in sizes.items()
    ]


def select_rows(rows: ScoreRows, out: torch.Tensor, target: Target, zeros: torch.Tensor | None = None) -> None:
    """Write each row's best positions to int32 `out` [rows, k], for k up to 2048.

    `zeros` saves a launch. It has an int32 for each multiprocessor, and is all zeros again afterwards.
    """
    if (launches := _plan(rows, out, target)) is None:
        rows = ScoreRows._make([dense(each) if isinstance(each, torch.Tensor) else each for each in rows])
        select_rows(rows, out, target, zeros)
        return
    tensors = dict(zip(rows._fields, rows, strict=True), out=out, tickets=out if zeros is None else zeros)
    for launch, tickets in launches:
        if tickets and zeros is None:
            tensors["tickets"] = out.new_zeros(tickets)
        launch(tensors)
