"""Exact top-k of each row, in ascending position."""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.checks import FLOATS, INTEGERS, check_input, check_keys, indices_output, kernel_device
from indexfuse.kernels.counters import NAN_ROWS, SELECT_LAUNCHES, count, count_launch, counter_storage
from indexfuse.kernels.launch import kernel, launch, target_of
from indexfuse.kernels.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.radix import LANES, WARPS, best_of_tile
from indexfuse.kernels.sieve import RUN, TILE, UNSHARED_TILES, WORD_BITS, load_tile, mark_row, select_marked
from indexfuse.kernels.workspace import BINS, allocate_workspaces, open_workspace

MAX_PARTS = 16
# Bounds the portable twin's workspaces.
MAX_ROWS_PER_LAUNCH = 2048
# Two programs then share a multiprocessor, and one works while the other waits at a barrier.
REGISTERS = 64


def parts_per_row(rows: int, capacity: int, device: torch.device) -> int:
    """How many programs may mark one row. Few rows would leave most of the GPU idle."""
    if capacity <= UNSHARED_TILES.value * TILE.value:
        return 1
    return max(1, min(MAX_PARTS, target_of(device).multiprocessors // rows))


@triton.jit
def select_row(scores, length, k, marks, workspace, counters, PADDING: tl.constexpr, ARCH: tl.constexpr):
    """The row's selection as 2048 values: ascending positions, then -1. `mark_row` comes first."""
    places = tl.arange(0, BINS)
    selection = places
    if length > k:
        if length <= TILE:
            tile = tl.reshape(load_tile(scores, 0, length, PADDING), (4, WARPS, LANES, RUN))
            selection, has_nan, _ = best_of_tile(tl.permute(tile, (0, 3, 1, 2)), length, k, workspace)
        else:
            selection, has_nan = select_marked(scores, length, k, marks, length < 0, workspace, ARCH)
        count(counters, NAN_ROWS, has_nan)
    return tl.where(places < tl.minimum(length, k), selection, -1)


@kernel()
def _select_kernel(
    scores, scores_stride, columns, lengths, starts, row_count, k, out, out_stride,
    marks, tickets, workspaces, counters, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row = (tl.program_id(0) % row_count).to(tl.int64)
    part, parts = tl.program_id(0) // row_count, tl.num_programs(0) // row_count
    length = tl.load(lengths + row).to(tl.int64)
    start = tl.zeros((), tl.int64) if starts is None else tl.load(starts + row).to(tl.int64)
    length = tl.where(start < 0, 0, tl.maximum(tl.minimum(length, columns - start), 0)).to(tl.int32)
    workspace = open_workspace(workspaces)
    row_scores = scores + row * scores_stride + start
    row_marks = marks + row * tl.cdiv(columns, WORD_BITS)
    if mark_row(row_scores, length, k, row_marks, tickets + row, part, parts, workspace, 1):
        selection = select_row(row_scores, length, k, row_marks, workspace, counters, 1, ARCH)
        places = tl.arange(0, BINS)
        tl.store(out + row * out_stride + places, selection, mask=places < k)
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
        programs = row_count * parts_per_row(row_count, columns, device)
        launch(
            _select_kernel,
            programs,
            device,
            scores=scores[first:],
            scores_stride=scores.stride(0),
            columns=columns,
            lengths=lengths[first:],
            starts=None if starts is None else starts[first:],
            row_count=row_count,
            k=k,
            out=out[first:],
            out_stride=out.stride(0),
            marks=out.new_empty(row_count, triton.cdiv(columns, WORD_BITS.value)),
            tickets=out.new_zeros(row_count),
            workspaces=allocate_workspaces(programs, device),
            counters=counter_storage(device),
            num_warps=WARPS.value,
            maxnreg=REGISTERS,
        )
    return out
