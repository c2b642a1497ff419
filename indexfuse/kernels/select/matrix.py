"""Exact top-k of each row, in ascending position."""

from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.counters import NAN_ROWS, SELECT_LAUNCHES, count, count_launch
from indexfuse.kernels.common.launch import BoundKernel, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, load_in_place, release_next_kernel
from indexfuse.kernels.select.long_rows import (
    HANDOVER_CELLS,
    MAX_PARTS,
    TILE,
    UNSHARED_TILES,
    load_tile,
    select_long_row,
)
from indexfuse.kernels.select.radix import WARPS, best_of_tile, tile_indices, tile_mask
from indexfuse.kernels.select.workspace import BINS, global_workspaces, open_workspace

# Bounds the generic twin's workspaces.
MAX_ROWS_PER_LAUNCH = 2048
# At 64, two programs share a multiprocessor and fill each other's waits. A decode step has few
# rows, which are up to twice as fast apart; 72 still leaves room to start beside the scorer.
SHARING_REGISTERS = 64
SOLE_REGISTERS = 72


class SelectingKernel:
    """A kernel built on `select_row`, with its grid and memory. Few rows are shared, or the GPU would idle."""

    def __init__(self, function: Any, target: Target, capacity: int, many_rows: bool, /, **fixed: Any) -> None:
        parts = 1
        if capacity > UNSHARED_TILES.value * TILE.value:
            parts = max(1, min(MAX_PARTS.value, target.multiprocessors // fixed["row_count"]))
        self._programs, self._has_shared_memory = fixed["row_count"] * parts, target.arch != 0
        self._cells = self._programs * (HANDOVER_CELLS.value + 1) if parts > 1 else 1
        registers = SHARING_REGISTERS if many_rows else SOLE_REGISTERS
        self._kernel = BoundKernel(function, target, **fixed, num_warps=WARPS.value, maxnreg=registers)

    def __call__(self, *, out: torch.Tensor, **changing: Any) -> None:
        workspaces = None if self._has_shared_memory else global_workspaces(self._programs, out.device)
        memory = {"handovers": out.new_empty(self._cells), "workspaces": workspaces}
        self._kernel(self._programs, out.device, **changing, **memory, out=out)


@triton.jit
def row_and_part(row_count):
    parts = tl.num_programs(0) // row_count
    return tl.program_id(0) // parts, tl.program_id(0) % parts, parts


@triton.jit
def select_row(
    scores, length, k, row, part, parts, handovers, tickets, workspaces, counters,
    SMALL_K: tl.constexpr, PADDING: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Whether this program has the row's selection, and its 2048 values: ascending positions, then -1.

    With SMALL_K, rows of up to 2048 scores have something to select, and get a tile of that size.
    The scores must then be fp32.
    """
    workspace = open_workspace(workspaces)
    places = tl.arange(0, BINS)
    selection = places
    finishes = part == 0
    has_nan = part < 0
    if length > TILE:
        reports = handovers + tl.num_programs(0) * HANDOVER_CELLS + row * parts
        finishes, selection, has_nan = select_long_row(
            scores, length, k, handovers + row * parts * HANDOVER_CELLS, reports, tickets + row, part, parts,
            workspace, PADDING, ARCH,
        )  # fmt: skip
    elif finishes & (length > k):
        if SMALL_K and length <= BINS:
            bits = load_in_place(scores + tile_indices(0, 1), tile_mask(length, 1), 0, ARCH)
            selection, _, has_nan, _ = best_of_tile(bits.to(tl.float32, bitcast=True), length, k, workspace)
        else:
            selection, _, has_nan, _ = best_of_tile(load_tile(scores, 0, length, PADDING), length, k, workspace)
    count(counters, NAN_ROWS, finishes & has_nan)
    return finishes, tl.where(places < tl.minimum(length, k), selection, -1)


@kernel()
def _select_kernel(
    scores, scores_stride, columns, lengths, starts, row_count, k, out, out_stride,
    handovers, tickets, workspaces, counters, ARCH: tl.constexpr,
):  # fmt: skip
    row, part, parts = row_and_part(row_count)
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    length = tl.load(lengths + row).to(tl.int64)
    start = tl.zeros((), tl.int64) if starts is None else tl.load(starts + row).to(tl.int64)
    length = tl.where(start < 0, 0, tl.maximum(tl.minimum(length, columns - start), 0)).to(tl.int32)
    row_scores = scores + row.to(tl.int64) * scores_stride + start
    finishes, selection = select_row(
        row_scores, length, k, row, part, parts, handovers, tickets, workspaces, counters, False, 1, ARCH
    )
    if finishes:
        places = tl.arange(0, BINS)
        tl.store(out + row.to(tl.int64) * out_stride + places, selection, mask=places < k)
    count_launch(counters, SELECT_LAUNCHES)


def select_rows(
    scores: torch.Tensor, lengths: torch.Tensor, starts: torch.Tensor | None, out: torch.Tensor, target: Target
) -> None:
    """Write each row's best positions to int32 `out` [rows, k], for k up to 2048.

    `scores` is [rows, columns] in fp32, bf16 or fp16, each with a kernel of its own. Row r has
    `lengths[r]` of them from column `starts[r]` on, or from 0. Both are int32 or int64 [rows].
    """
    scores, lengths, starts = dense(scores), dense(lengths), None if starts is None else dense(starts)
    rows, columns = scores.shape
    sizes = {
        "scores_stride": scores.stride(0),
        "columns": columns,
        "k": out.shape[1],
        "out_stride": out.stride(0),
    }
    for first in range(0, rows, MAX_ROWS_PER_LAUNCH):
        row_count = min(rows - first, MAX_ROWS_PER_LAUNCH)
        SelectingKernel(_select_kernel, target, columns, True, row_count=row_count, **sizes)(
            scores=scores[first:],
            lengths=lengths[first:],
            starts=None if starts is None else starts[first:],
            out=out[first:],
            tickets=out.new_zeros(row_count),
        )
