"""Exact top-k in ascending position, by radix selection. One program handles one row.

Scores become unsigned ranks. Up to three histograms, of 11, 11 and 10 bits, find the k-th rank.
A prefix sum then gives every winner its slot, which also sends ties to the lower positions.
Atomics only count, so thread timing cannot reach the result.
"""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.checks import (
    FLOATS,
    INTEGERS,
    check_input,
    check_keys,
    indices_output,
    kernel_device,
)
from indexfuse.kernels.counters import NAN_ROWS, SELECT_LAUNCHES, count, count_launch, counter_storage
from indexfuse.kernels.launch import kernel, launch
from indexfuse.kernels.primitives import await_inputs, device_range
from indexfuse.kernels.workspace import (
    CELLS,
    allocate_workspaces,
    increment_cells,
    open_workspace,
    read_cells,
    write_cells,
)

TILE = 4096
WARPS = 16
# Bounds the portable twin's workspaces.
MAX_ROWS_PER_LAUNCH = 4096


@triton.jit
def _load_tile(scores, start, length, TILE: tl.constexpr, PADDING: tl.constexpr):
    """Rows are readable up to a multiple of PADDING, which lets loads be vectors."""
    positions = start + tl.arange(0, TILE)
    return tl.load(scores + positions, mask=positions < tl.cdiv(length, PADDING) * PADDING, other=0.0)


@triton.jit
def _ranks(values):
    """Unsigned integers that sort like the scores, with -0.0 equal to 0.0 and NaN lowest."""
    values = values.to(tl.float32)
    bits = tl.where(values == 0.0, 0, values.to(tl.int32, bitcast=True))
    ranks = bits ^ ((bits >> 31) | -0x80000000)
    return tl.where(values != values, 0, ranks).to(tl.uint32, bitcast=True)


@triton.jit
def _find_threshold(
    scores, length, k, workspace, counters, TILE: tl.constexpr, PADDING: tl.constexpr, ARCH: tl.constexpr
):
    """The winners are all ranks above `lowest + width`, and the first `needed` from `lowest` on."""
    cells = tl.arange(0, CELLS)
    lowest = tl.zeros((), tl.uint32)
    width = tl.full((), 0xFFFFFFFF, tl.uint32)
    shift = tl.full((), 21, tl.uint32)
    needed = k
    candidates = length
    while (candidates > needed) & (width > 0):
        upcoming = _load_tile(scores, 0, length, TILE, PADDING)
        write_cells(workspace, cells, tl.zeros_like(cells), cells >= 0, ARCH)
        tl.debug_barrier()
        for start in device_range(0, length, TILE):
            above_lowest = _ranks(upcoming) - lowest
            upcoming = _load_tile(scores, start + TILE, length, TILE, PADDING)
            counted = (above_lowest <= width) & (start + tl.arange(0, TILE) < length)
            increment_cells(workspace, (above_lowest >> shift).to(tl.int32), counted, ARCH)
        tl.debug_barrier()

        sizes = read_cells(workspace, cells, ARCH)
        if shift == 21:
            # Even -inf ranks above the first cell, so only NaN lands there.
            count(counters, NAN_ROWS, read_cells(workspace, tl.zeros((), tl.int32), ARCH) > 0)
        above = candidates - tl.cumsum(sizes, axis=0)
        # Exactly one cell holds the k-th rank. Packing gets its three facts in one reduction.
        facts = (sizes.to(tl.int64) << 32) | (above << 16).to(tl.int64) | cells
        found = tl.sum(tl.where((above < needed) & (above + sizes >= needed), facts, 0))
        candidates = (found >> 32).to(tl.int32)
        needed -= ((found >> 16) & 0xFFFF).to(tl.int32)
        lowest += (found & 0xFFFF).to(tl.uint32) << shift
        width = (tl.full((), 1, tl.uint32) << shift) - 1
        shift = tl.where(shift == 21, 10, 0).to(tl.uint32)
        tl.debug_barrier()
    return lowest, width, needed


@triton.jit
def select_row(
    scores, length, k, workspace, counters, TILE: tl.constexpr, PADDING: tl.constexpr, ARCH: tl.constexpr
):
    """The row's selection as 2048 values: ascending positions, then -1."""
    cells = tl.arange(0, CELLS)
    selection = cells
    if length > k:
        lowest, width, needed = _find_threshold(scores, length, k, workspace, counters, TILE, PADDING, ARCH)
        upcoming = _load_tile(scores, 0, length, TILE, PADDING)
        sure_before = 0
        tied_before = 0
        for start in device_range(0, length, TILE):
            ranks = _ranks(upcoming)
            upcoming = _load_tile(scores, start + TILE, length, TILE, PADDING)
            positions = start + tl.arange(0, TILE)
            sure = (ranks > lowest + width) & (positions < length)
            tied = (ranks - lowest <= width) & (positions < length)
            both = sure.to(tl.int32) + (tied.to(tl.int32) << 16)
            earlier = tl.cumsum(both, axis=0) - both
            earlier_tied = tied_before + (earlier >> 16)
            slots = sure_before + (earlier & 0xFFFF) + tl.minimum(earlier_tied, needed)
            write_cells(workspace, slots, positions, sure | (tied & (earlier_tied < needed)), ARCH)
            totals = tl.sum(both)
            sure_before += totals & 0xFFFF
            tied_before += totals >> 16
        tl.debug_barrier()
        selection = read_cells(workspace, cells, ARCH)
    return tl.where(cells < tl.minimum(length, k), selection, -1)


@kernel()
def _select_kernel(
    scores, scores_stride, columns, lengths, starts, k, out, out_stride, workspaces, counters,
    TILE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row).to(tl.int64)
    start = tl.zeros((), tl.int64) if starts is None else tl.load(starts + row).to(tl.int64)
    length = tl.where(start < 0, 0, tl.maximum(tl.minimum(length, columns - start), 0)).to(tl.int32)
    workspace = open_workspace(workspaces, ARCH)
    row_scores = scores + row * scores_stride + start
    selection = select_row(row_scores, length, k, workspace, counters, TILE, 1, ARCH)
    cells = tl.arange(0, CELLS)
    tl.store(out + row * out_stride + cells, selection, mask=cells < k)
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
    scores = check_input("scores", scores, ("rows", "columns"), FLOATS, device)
    rows, columns = scores.shape
    check_keys("scores", columns)
    lengths = check_input("lengths", lengths, (rows,), INTEGERS, device)
    if starts is not None:
        starts = check_input("starts", starts, (rows,), INTEGERS, device)
    out = indices_output(out, rows, k, device)
    for first in range(0, rows, MAX_ROWS_PER_LAUNCH):
        programs = min(rows - first, MAX_ROWS_PER_LAUNCH)
        launch(
            _select_kernel,
            programs,
            device,
            scores=scores[first:],
            scores_stride=scores.stride(0),
            columns=columns,
            lengths=lengths[first:],
            starts=None if starts is None else starts[first:],
            k=k,
            out=out[first:],
            out_stride=out.stride(0),
            workspaces=allocate_workspaces(programs, device),
            counters=counter_storage(device),
            TILE=TILE,
            num_warps=WARPS,
        )
    return out
