"""Scoring and selection as one operation, within a fixed amount of scratch memory.

Scores are packed into the scratch by live length. Prefill rows are cut into chunks that fit.
A decode step's lengths are known only on the device, so there a third kernel takes whichever
rows found no room.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import SELECT_LAUNCHES, count_launch
from indexfuse.kernels.common.launch import Launch, Place, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import Rows, request_of, visible_keys
from indexfuse.kernels.score import paged as scoring
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.score.schedule import NO_ROOM, PAGE_SIZE
from indexfuse.kernels.select.mapping import store_selection
from indexfuse.kernels.select.matrix import row_and_part, select_row, selecting_launch
from indexfuse.kernels.select.overflow import PROGRAM_CELLS, plan_overflow
from indexfuse.kernels.select.short_rows import SHORT_ROW, _select_short_kernel

DEFAULT_SCRATCH_BYTES = 256 << 20
# Scratch comes in two sizes. Sizes that crept up with the context would each stay in torch's cache.
SMALL_SCRATCH_BYTES = 16 << 20
MAX_SCRATCH_BYTES = 4 << 30
SCRATCH_PAGE_BYTES = layout.PAGE_SIZE * 4


@kernel(aligned=("scores",))
def _select_packed_kernel(
    scores, row_starts, row_count, lengths, capacity, requests, first_row, rows_per_request, table_rows,
    k, slot_table, slot_table_stride, offsets, out, out_stride, handovers, workspaces, counters,
    SMALL_K: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    row, part, parts = row_and_part(row_count)
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    length = visible_keys(lengths, row, True, capacity)
    request = request_of(row, True, requests, first_row, rows_per_request, table_rows)
    start = tl.load(row_starts + row)
    if (start != NO_ROOM) | (length <= k):
        finishes, selection = select_row(
            scores + start * PAGE_SIZE, length, k, row, part, parts, handovers, row_starts + row_count,
            workspaces, counters, SMALL_K, PAGE_SIZE, ARCH,
        )  # fmt: skip
        if finishes:
            store_selection(
                selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride, counters
            )
    count_launch(counters, SELECT_LAUNCHES)


def row_bytes_of(capacity: int) -> int:
    """The scratch that one row can need."""
    return max(layout.pages_for(capacity), 1) * SCRATCH_PAGE_BYTES


def _selection_arguments(rows: Rows, chunk: slice, capacity: int, out: torch.Tensor) -> dict[str, Any]:
    return {
        **rows.arguments(chunk, capacity),
        "slot_table_stride": 0 if rows.slot_table is None else rows.slot_table.stride(0),
        "offsets": Place("offsets", chunk.start),
        "k": out.shape[1],
        "out": Place("out", (rows.start + chunk.start) * out.stride(0)),
        "out_stride": out.stride(0),
    }


def plan_selector(rows: Rows, chunk: slice, capacity: int, out: torch.Tensor, target: Target) -> Launch:
    """The launch that takes `vars(rows)`, `out`, and `scores` and `row_starts` as `plan_scorer` fills them."""
    arguments, is_prefill = _selection_arguments(rows, chunk, capacity, out), rows.requests is not None
    small_k = out.shape[1] < SHORT_ROW.value
    if small_k and is_prefill and capacity <= SHORT_ROW.value:
        return Launch(
            _select_short_kernel, target, arguments["row_count"], out.device, **arguments, num_warps=1
        )
    return selecting_launch(
        _select_packed_kernel, target, out.device, capacity, is_prefill, **arguments, SMALL_K=small_k
    )


class PagedTopK:
    """The launches that score `rows` and fill int32 `out` [the step's rows, k], for any inputs laid out alike.

    It holds no memory. Scratch that the caller does not bring lives only during the call.
    """

    def __init__(
        self, rows: Rows, operands: Operands, out: torch.Tensor, target: Target, scratch_bytes: int
    ) -> None:
        capacity, bundle_rows = rows.capacity(operands.cache), scoring.bundle_rows_of(rows, operands, target)
        row_bytes = row_bytes_of(capacity)
        all_bundles = max(triton.cdiv(len(rows), bundle_rows), 1)
        bundles = min(all_bundles, scoring.rows_per_launch(rows, bundle_rows) // bundle_rows)
        if bundles * bundle_rows * row_bytes <= SMALL_SCRATCH_BYTES:
            scratch_bytes = min(scratch_bytes, SMALL_SCRATCH_BYTES)
        pages = max(scratch_bytes, row_bytes) // SCRATCH_PAGE_BYTES
        self._cells = max(pages * layout.PAGE_SIZE, PROGRAM_CELLS)
        rows_that_fit = max(scratch_bytes // row_bytes, 1)
        if rows.requests is not None:
            bundles = max(min(bundles, rows_that_fit // bundle_rows), 1)
        self._chunk_rows = triton.cdiv(all_bundles, triton.cdiv(all_bundles, bundles)) * bundle_rows
        self._launches: list[Launch] = []
        for chunk in rows.chunks(self._chunk_rows):
            self._launches += [
                scoring.plan_scorer(
                    rows, chunk, operands, target, scratch_pages=pages, skip_up_to=out.shape[1]
                ),
                plan_selector(rows, chunk, capacity, out, target),
            ]
            if chunk.stop - chunk.start > rows_that_fit // bundle_rows * bundle_rows:
                arguments = operands.arguments(rows, chunk, 1) | _selection_arguments(
                    rows, chunk, capacity, out
                )
                self._launches.append(plan_overflow(operands, target, self._cells, arguments))

    def __call__(
        self, rows: Rows, operands: Operands, out: torch.Tensor,
        scores: torch.Tensor | None = None, row_starts: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        """The last two are as in `Scratch`. `scores` must be aligned, and serves if it is large enough."""
        if scores is None or scores.shape[0] < self._cells:
            scores = out.new_empty(self._cells, dtype=torch.float32)
        if row_starts is None:
            row_starts = out.new_empty(2 * self._chunk_rows)
        tensors = operands.tensors(rows, out=out, scores=scores, row_starts=row_starts)
        for launch in self._launches:
            launch(tensors)
