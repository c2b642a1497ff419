"""From selected positions to the forms that an engine's attention takes: physical slots, or offset."""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.counters import BAD_SLOTS, count
from indexfuse.kernels.common.launch import Launch, Target, kernel
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.primitives import await_inputs, ptx, release_next_kernel
from indexfuse.kernels.common.rows import request_of
from indexfuse.kernels.score.schedule import PAGE_SIZE
from indexfuse.kernels.select.workspace import BINS

LAST_INDEX = tl.constexpr(2**31 - 1)


@triton.jit
def prefetch_pages(slot_table, slot_table_stride, request, length, ARCH: tl.constexpr):
    """Bring a row's pages into the L1 cache while it selects. That saves `mapped` 0.2 µs on an H200."""
    if ARCH and slot_table is not None:  # noqa: SIM102
        if (request >= 0) & (length > 0):
            # One cache line for each thread.
            pages = tl.minimum(tl.arange(0, 512) * 32, (length - 1) // PAGE_SIZE)
            ptx(
                "prefetch.global.L1 [$1];",
                "=r,l",
                [slot_table + request.to(tl.int64) * slot_table_stride + pages],
            )


@triton.jit
def mapped(selection, row, request, slot_table, slot_table_stride, offsets, counters):
    """A position with no slot or sum from 0 to LAST_INDEX becomes -1, and is counted."""
    if slot_table is not None or offsets is not None:
        selected = selection >= 0
        if slot_table is not None:
            table_row = slot_table + request.to(tl.int64) * slot_table_stride
            listed = tl.where(request >= 0, selection, -1) >= 0
            pages = tl.load(table_row + selection // PAGE_SIZE, mask=listed, other=-1)
            fits = (pages >= 0) & (pages <= LAST_INDEX // PAGE_SIZE)
            indices = pages.to(tl.int32) * PAGE_SIZE + selection % PAGE_SIZE
        else:
            indices = selection + tl.load(offsets + row).to(tl.int64)
            fits = selected & (indices >= 0) & (indices <= LAST_INDEX)
        count(counters, BAD_SLOTS, tl.sum((selected & ~fits).to(tl.int32)))
        selection = tl.where(fits, indices.to(tl.int32), -1)
    return selection


@triton.jit
def store_selection(
    selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride, counters
):
    selection = mapped(selection, row, request, slot_table, slot_table_stride, offsets, counters)
    places = tl.arange(0, BINS)
    tl.store(out + row.to(tl.int64) * out_stride + places, selection, mask=places < k)


@triton.jit
def within_table(selection, request, table_width):
    """The request for each position. One past the table's end belongs to none."""
    return tl.where(selection // PAGE_SIZE < table_width, request, -1)


@kernel()
def _slots_kernel(
    positions, positions_stride, requests, k, slot_table, slot_table_stride, table_rows, table_width,
    out, out_stride, counters, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row, places = tl.program_id(0), tl.arange(0, BINS)
    selection = tl.load(positions + row.to(tl.int64) * positions_stride + places, mask=places < k, other=-1)
    request = within_table(selection, request_of(row, True, requests, 0, 1, table_rows), table_width)
    store_selection(selection, row, request, k, slot_table, slot_table_stride, None, out, out_stride, counters)


@by_layout
def _plan_slots(
    positions: torch.Tensor, slot_table: torch.Tensor, requests: torch.Tensor | None, out: torch.Tensor,
    target: Target,
) -> Launch:  # fmt: skip
    return Launch(
        _slots_kernel, target, len(positions), out.device, positions_stride=positions.stride(0),
        slot_table_stride=slot_table.stride(0), table_rows=len(slot_table), table_width=slot_table.shape[1],
        k=out.shape[1], out_stride=out.stride(0),
    )  # fmt: skip


def to_slots(
    positions: torch.Tensor,
    slot_table: torch.Tensor,
    requests: torch.Tensor | None,
    out: torch.Tensor,
    target: Target,
) -> None:
    """Write the slots of int32 `positions` [rows, k] to `out`, which is alike and may be the same tensor.

    Row r's pages are row `requests[r]`, or r, of `slot_table` [requests, pages]. Both are int32 or int64.
    A position that has no page, or whose slot is beyond int32, gives -1 and counts in `bad_slots`.
    """
    positions, slot_table, requests = (
        dense(positions),
        dense(slot_table),
        None if requests is None else dense(requests),
    )
    if positions.shape[0]:
        launch = _plan_slots(positions, slot_table, requests, out, target)
        launch({"positions": positions, "slot_table": slot_table, "requests": requests, "out": out})
