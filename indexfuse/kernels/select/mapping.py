"""From selected positions to the forms that an engine's attention takes: physical slots, or offset."""

import torch
import triton
import triton.language as tl

from indexfuse.indexer.checks import INTEGERS, check_input, indices_output, kernel_device
from indexfuse.kernels.common.launch import kernel, launch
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
    *,
    requests: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """What `topk_paged` returns with `slot_table`, from what it returns without. `out` may be `positions`."""
    device = kernel_device("positions", positions)
    positions = check_input("positions", positions, ("rows", "k"), (torch.int32,), device)
    rows, k = positions.shape
    slot_table = check_input("slot_table", slot_table, ("requests", "pages"), INTEGERS, device)
    if requests is not None:
        requests = check_input("requests", requests, (rows,), INTEGERS, device)
    out = indices_output(out, rows, k, device)
    if rows:
        launch(
            _slots_kernel,
            rows,
            device,
            positions=positions,
            positions_stride=positions.stride(0),
            requests=requests,
            k=k,
            slot_table=slot_table,
            slot_table_stride=slot_table.stride(0),
            table_rows=len(slot_table),
            table_width=slot_table.shape[1],
            out=out,
            out_stride=out.stride(0),
        )
    return out
