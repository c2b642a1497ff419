"""Exact top-k of each row, in ascending position."""

from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.indexer.checks import FLOATS, INTEGERS, check_input, check_keys, indices_output, kernel_device
from indexfuse.kernels.common.counters import NAN_ROWS, SELECT_LAUNCHES, count, count_launch, counter_storage
from indexfuse.kernels.common.launch import kernel, launch, target_of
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
from indexfuse.kernels.select.workspace import BINS, allocate_workspaces, open_workspace

# Bounds the portable twin's workspaces.
MAX_ROWS_PER_LAUNCH = 2048
# At 64, two programs share a multiprocessor and fill each other's waits. A decode step has few
# rows, which are up to twice as fast apart; 72 still leaves room to start beside the scorer.
SHARING_REGISTERS = 64
SOLE_REGISTERS = 72


def selection_launch(rows: int, capacity: int, device: torch.device, *, many_rows: bool) -> dict[str, Any]:
    """The grid and memory of a selecting kernel. Few rows are shared, or most of the GPU would idle."""
    parts = 1
    if capacity > UNSHARED_TILES.value * TILE.value:
        parts = max(1, min(MAX_PARTS.value, target_of(device).multiprocessors // rows))
    programs = rows * parts
    cells = programs * (HANDOVER_CELLS.value + 1) if parts > 1 else 1
    return {
        "programs": programs,
        "device": device,
        "handovers": torch.empty(cells, dtype=torch.int32, device=device),
        "workspaces": allocate_workspaces(programs, device),
        "num_warps": WARPS.value,
        "maxnreg": SHARING_REGISTERS if many_rows else SOLE_REGISTERS,
    }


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


def select_topk(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """int32 [rows, k]: the positions of each row's k highest scores, ascending, then -1.

    Row r is `scores[r, starts[r] : starts[r] + lengths[r]]`, and positions count from its start.
    Equal scores go to the lower position, -0.0 equals 0.0, and NaN ranks below -inf.
    """
    device = kernel_device("scores", scores)
    scores = check_input("scores", scores, ("rows", "columns"), FLOATS, device).float()
    rows, columns = scores.shape
    check_keys("scores", columns)
    lengths = check_input("lengths", lengths, (rows,), INTEGERS, device)
    if starts is not None:
        starts = check_input("starts", starts, (rows,), INTEGERS, device)
    out = indices_output(out, rows, k, device)
    for first in range(0, rows, MAX_ROWS_PER_LAUNCH):
        row_count = min(rows - first, MAX_ROWS_PER_LAUNCH)
        launch(
            _select_kernel,
            **selection_launch(row_count, columns, device, many_rows=True),
            scores=scores[first:],
            scores_stride=scores.stride(0),
            columns=columns,
            lengths=lengths[first:],
            starts=None if starts is None else starts[first:],
            row_count=row_count,
            k=k,
            out=out[first:],
            out_stride=out.stride(0),
            tickets=out.new_zeros(row_count),
            counters=counter_storage(device),
        )
    return out
