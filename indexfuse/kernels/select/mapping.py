"""From selected positions to the forms that an engine's attention takes: physical slots, or offset."""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.launch import BoundKernel, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import request_of
from indexfuse.kernels.score.schedule import PAGE_SIZE
from indexfuse.kernels.select.workspace import BINS


@triton.jit
def mapped(selection, row, request, slot_table, slot_table_stride, offsets):
    if slot_table is not None:
        selection = tl.where(request >= 0, selection, -1)
        table_row = slot_table + request.to(tl.int64) * slot_table_stride
        pages = tl.load(table_row + selection // PAGE_SIZE, mask=selection >= 0, other=-1)
        selection = tl.where(pages >= 0, pages * PAGE_SIZE + selection % PAGE_SIZE, -1).to(tl.int32)
    if offsets is not None:
        selection = tl.where(selection >= 0, selection + tl.load(offsets + row).to(tl.int32), -1)
    return selection


@triton.jit
def store_selection(selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride):
    selection = mapped(selection, row, request, slot_table, slot_table_stride, offsets)
    places = tl.arange(0, BINS)
    tl.store(out + row.to(tl.int64) * out_stride + places, selection, mask=places < k)


@kernel()
def _slots_kernel(
    positions, positions_stride, requests, k, slot_table, slot_table_stride, table_rows, table_width,
    out, out_stride, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row, places = tl.program_id(0), tl.arange(0, BINS)
    selection = tl.load(positions + row.to(tl.int64) * positions_stride + places, mask=places < k, other=-1)
    selection = tl.where(selection // PAGE_SIZE < table_width, selection, -1)
    request = request_of(row, True, requests, 0, 1, table_rows)
    store_selection(selection, row, request, k, slot_table, slot_table_stride, None, out, out_stride)


def to_slots(
    positions: torch.Tensor,
    slot_table: torch.Tensor,
    requests: torch.Tensor | None,
    out: torch.Tensor,
    target: Target,
) -> None:
    """Write the slots of int32 `positions` [rows, k] to `out`, which is alike and may be the same tensor.

    Row r's pages are row `requests[r]`, or r, of `slot_table` [requests, pages]. Both are int32 or int64.
    """
    positions, slot_table = dense(positions), dense(slot_table)
    if len(positions):
        BoundKernel(_slots_kernel, target, k=out.shape[1], out=out, out_stride=out.stride(0))(
            len(positions),
            out.device,
            positions=positions,
            positions_stride=positions.stride(0),
            requests=None if requests is None else dense(requests),
            slot_table=slot_table,
            slot_table_stride=slot_table.stride(0),
            table_rows=len(slot_table),
            table_width=slot_table.shape[1],
        )
