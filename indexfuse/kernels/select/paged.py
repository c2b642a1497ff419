"""Scoring and selection as one operation, within a fixed amount of scratch memory.

A decode step's lengths are known only on the device. Its scores are packed into the scratch by live
length, and a third kernel takes whichever rows found no room. A prefill's rows have equal room, in
chunks that fit. Long ones keep only the scores that pass a gate, so that room need not grow with them.
"""

from typing import Any

import torch
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import NAN_ROWS, SELECT_LAUNCHES, count, count_launch
from indexfuse.kernels.common.launch import Launch, Place, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import Rows, request_of, visible_keys
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.score.schedule import NO_ROOM, PAGE_SIZE
from indexfuse.kernels.score.scorer import Scorer
from indexfuse.kernels.score.survivors import KEYS_PER_SAMPLE, ROW_CELLS
from indexfuse.kernels.select.gate import plan_gates
from indexfuse.kernels.select.mapping import prefetch_pages, store_selection
from indexfuse.kernels.select.matrix import row_and_part, select_row, selecting_launch
from indexfuse.kernels.select.overflow import PROGRAM_CELLS, plan_overflow
from indexfuse.kernels.select.short_rows import SHORT_ROW, _select_short_kernel
from indexfuse.kernels.select.unordered import select_survivors
from indexfuse.kernels.select.workspace import open_workspace

DEFAULT_SCRATCH_BYTES = 256 << 20
# Scratch comes in two sizes. Sizes that crept up with the context would each stay in torch's cache.
SMALL_SCRATCH_BYTES = 16 << 20
MAX_SCRATCH_BYTES = 4 << 30
SCRATCH_PAGE_BYTES = layout.PAGE_SIZE * 4
# Fewer scores than these are written and read sooner than a gate's three launches run.
MAX_UNGATED_BYTES = 128 << 20
# The scores of so many keys fill the room of a gated row. On QSA's, a gate pays only from 64K.
MAX_UNGATED_KEYS, MIN_GATED_FEW_HEADS = 16 << 10, 64 << 10


@kernel(aligned=("scores",))
def _select_packed_kernel(
    scores, row_starts, row_count, lengths, capacity, requests, first_row, rows_per_request, table_rows,
    gated_above, k, slot_table, slot_table_stride, offsets, out, out_stride, handovers, workspaces, counters,
    SMALL_K: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    row, part, parts = row_and_part(row_count)
    # The scorer starts us only once all before it has ended, so only its own results need waiting for.
    length = visible_keys(lengths, row, True, capacity)
    request = request_of(row, True, requests, first_row, rows_per_request, table_rows)
    if length > k:
        await_inputs(ARCH)
        release_next_kernel(ARCH)
    start = tl.load(row_starts + row, mask=length > k, other=0)
    workspace = open_workspace(workspaces)
    prefetch_pages(slot_table, slot_table_stride, request, length, ARCH)
    if requests is not None and length > gated_above:
        if part == 0:
            is_whole, best, has_nan = select_survivors(scores + start * PAGE_SIZE, length, k, workspace, ARCH)
            if is_whole:
                store_selection(
                    best, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride, counters
                )
                count(counters, NAN_ROWS, has_nan)
            else:
                # Every warp must have read the start.
                tl.debug_barrier()
                tl.store(row_starts + row, NO_ROOM)
    elif start != NO_ROOM:
        finishes, selection = select_row(
            scores + start * PAGE_SIZE, length, k, row, part, parts, handovers, row_starts + row_count,
            workspace, counters, SMALL_K, requests is None, PAGE_SIZE, ARCH,
        )  # fmt: skip
        if finishes:
            store_selection(
                selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride, counters
            )
    # Our end must imply the scorer's.
    await_inputs(ARCH)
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


def plan_selector(
    rows: Rows, chunk: slice, capacity: int, stored_keys: int, out: torch.Tensor, target: Target
) -> Launch:
    """The launch that takes `vars(rows)`, `out`, and `scores` and `row_starts` as the scorer fills them."""
    arguments, is_prefill = _selection_arguments(rows, chunk, capacity, out), rows.requests is not None
    small_k = out.shape[1] < SHORT_ROW.value
    if small_k and is_prefill and stored_keys == capacity <= SHORT_ROW.value:
        return Launch(
            _select_short_kernel, target, arguments["row_count"], out.device, **arguments, num_warps=1
        )
    return selecting_launch(
        _select_packed_kernel, target, out.device, stored_keys, is_prefill, **arguments,
        gated_above=stored_keys, SMALL_K=small_k,
    )  # fmt: skip


def _stored_keys(row_count: int, capacity: int, operands: Operands, scratch_bytes: int) -> int:
    """The longest row of a prefill that keeps all its scores."""
    is_small = row_count * row_bytes_of(capacity) <= min(scratch_bytes, MAX_UNGATED_BYTES)
    if is_small or (operands.has_few_heads and capacity < MIN_GATED_FEW_HEADS):
        return capacity
    return min(capacity, MAX_UNGATED_KEYS)


class PagedTopK:
    """The launches that score `rows` and fill int32 `out` [the step's rows, k], for any inputs laid out alike.

    It holds no memory. Scratch that the caller does not bring lives only during the call.
    """

    def __init__(
        self, rows: Rows, operands: Operands, out: torch.Tensor, target: Target, scratch_bytes: int
    ) -> None:
        scorer, k = Scorer(rows, operands, target), out.shape[1]
        capacity, is_prefill = scorer.capacity, rows.requests is not None
        stored_keys = _stored_keys(len(rows), capacity, operands, scratch_bytes) if is_prefill else capacity
        is_gated, row_bytes = stored_keys < capacity, row_bytes_of(stored_keys)
        if is_gated:
            row_bytes = max(row_bytes, 4 * ROW_CELLS.value, row_bytes_of(capacity // KEYS_PER_SAMPLE.value))
        if scorer.padded(scorer.chunk_rows()) * row_bytes <= SMALL_SCRATCH_BYTES:
            scratch_bytes = min(scratch_bytes, SMALL_SCRATCH_BYTES)
        pages = max(scratch_bytes, row_bytes) // SCRATCH_PAGE_BYTES
        self._cells = max(pages * layout.PAGE_SIZE, PROGRAM_CELLS)
        rows_that_fit, stride = max(scratch_bytes // row_bytes, 1), row_bytes // 4
        self._chunk_rows = scorer.chunk_rows(rows_that_fit) if is_prefill else scorer.chunk_rows()

        self._launches: list[Launch] = []
        for chunk in rows.chunks(self._chunk_rows):
            if is_prefill:
                self._launches.append(scorer.into_rows(chunk, stride, k, stored_keys))
            else:
                self._launches.append(scorer.packed(chunk, pages, k))
            if is_gated:
                self._launches += [
                    plan_gates(chunk, capacity, stride, stored_keys, k, target, out.device),
                    scorer.through_gates(chunk, stride, stored_keys),
                ]
            self._launches.append(plan_selector(rows, chunk, capacity, stored_keys, out, target))
            if is_gated if is_prefill else scorer.padded(chunk.stop - chunk.start) > rows_that_fit:
                arguments = operands.arguments(rows, chunk, 1) | {"MAX_ROWS": scorer.launch_rows}
                arguments |= _selection_arguments(rows, chunk, capacity, out)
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
