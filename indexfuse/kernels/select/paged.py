"""Scoring and selection as one operation, within a fixed amount of scratch memory.

Scores are packed into the scratch by live length. Prefill rows are cut into chunks that fit.
A decode step's lengths are known only on the device, so there a third kernel takes whichever
rows found no room, and scores and selects them one at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import NAN_ROWS, OVERFLOW_ROWS, SELECT_LAUNCHES, count, count_launch
from indexfuse.kernels.common.launch import BoundKernel, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import Rows, request_of, visible_keys
from indexfuse.kernels.score import paged as scoring
from indexfuse.kernels.score.operands import ALIGNED, Operands, ScoringInputs
from indexfuse.kernels.score.paged import score_pages
from indexfuse.kernels.score.schedule import NO_ROOM, PAGE_SIZE
from indexfuse.kernels.select.long_rows import select_long_row
from indexfuse.kernels.select.mapping import store_selection
from indexfuse.kernels.select.matrix import SelectingKernel, row_and_part, select_row
from indexfuse.kernels.select.short_rows import SHORT_ROW, _select_short_kernel
from indexfuse.kernels.select.workspace import BINS, global_workspaces, open_workspace

DEFAULT_SCRATCH_BYTES = 256 << 20
# Scratch comes in two sizes. Sizes that crept up with the context would each stay in torch's cache.
SMALL_SCRATCH_BYTES = 16 << 20
MAX_SCRATCH_BYTES = 4 << 30
SCRATCH_PAGE_BYTES = layout.PAGE_SIZE * 4
MAX_OVERFLOW_PROGRAMS = 32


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
    if start != NO_ROOM:
        finishes, selection = select_row(
            scores + start * PAGE_SIZE, length, k, row, part, parts, handovers, row_starts + row_count,
            workspaces, counters, SMALL_K, PAGE_SIZE, ARCH,
        )  # fmt: skip
        if finishes:
            store_selection(
                selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride, counters
            )
    count_launch(counters, SELECT_LAUNCHES)


@kernel(aligned=ALIGNED)
def _overflow_kernel(
    q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
    cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS: tl.constexpr,
    scores, row_starts, row_count, lengths, capacity, requests, first_row, rows_per_request, table_rows,
    k, slot_table, slot_table_stride, offsets, out, out_stride, workspaces, counters,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr, OFFSET: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    workspace = open_workspace(workspaces)
    row_scores = scores + tl.program_id(0) * tl.cdiv(capacity, PAGE_SIZE) * PAGE_SIZE
    places = tl.arange(0, BINS)
    one_row = tl.arange(0, 1)
    inputs = ScoringInputs(
        q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
        cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS,
    )  # fmt: skip
    row = row_count - 1 - tl.program_id(0)
    while tl.load(row_starts + row, mask=row >= 0, other=0) == NO_ROOM:
        length = visible_keys(lengths, row, True, capacity)
        request = request_of(row, True, requests, first_row, rows_per_request, table_rows)
        selection = places
        if length > k:
            score_pages(
                inputs, row, row, request, 0, tl.cdiv(length, PAGE_SIZE), row_scores, 0, one_row,
                length + one_row, counters, HEADS, PADDED_HEADS, STAGES, True, OFFSET, ARCH,
            )  # fmt: skip
            tl.debug_barrier()
            _, selection, has_nan = select_long_row(
                row_scores, length, k, None, None, None, length * 0, 1, workspace, PAGE_SIZE, ARCH
            )
            count(counters, NAN_ROWS, has_nan)
        selection = tl.where(places < tl.minimum(length, k), selection, -1)
        store_selection(
            selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride, counters
        )
        count(counters, OVERFLOW_ROWS, length > k)
        tl.debug_barrier()
        row -= tl.num_programs(0)


def row_bytes_of(capacity: int) -> int:
    """The scratch that one row can need."""
    return max(layout.pages_for(capacity), 1) * SCRATCH_PAGE_BYTES


def _selection_arguments(rows: Rows, chunk: slice, capacity: int, k: int) -> dict[str, Any]:
    return {
        **rows.arguments(chunk, capacity),
        "k": k,
        "slot_table": rows.slot_table,
        "slot_table_stride": 0 if rows.slot_table is None else rows.slot_table.stride(0),
        "offsets": None if rows.offsets is None else rows.offsets[chunk],
    }


def bind_selector(rows: Rows, chunk: slice, capacity: int, k: int, target: Target) -> Callable[..., None]:
    """The launch that takes `scores` and `row_starts` as `bind_scorer` fills them, `out` and `out_stride`."""
    arguments, is_prefill = _selection_arguments(rows, chunk, capacity, k), rows.requests is not None
    small_k = k < SHORT_ROW.value
    if small_k and is_prefill and capacity <= SHORT_ROW.value:
        bound = BoundKernel(_select_short_kernel, target, **arguments, num_warps=1)
        return functools.partial(bound, arguments["row_count"], rows.lengths.device)
    return SelectingKernel(_select_packed_kernel, target, capacity, is_prefill, **arguments, SMALL_K=small_k)


def _bind_overflow(
    rows: Rows, chunk: slice, operands: Operands, k: int, target: Target, rows_that_fit: int
) -> Callable[..., None]:
    programs, device = (
        min(chunk.stop - chunk.start, rows_that_fit, MAX_OVERFLOW_PROGRAMS),
        operands.cache.device,
    )
    bound = BoundKernel(
        _overflow_kernel,
        target,
        **operands.layout_arguments(rows, bundle_rows=1),
        **_selection_arguments(rows, chunk, rows.capacity(operands.cache), k),
        STAGES=(scoring.PLAIN_KEYS if operands.is_plain else scoring.FEW_ROWS).stages,
        num_warps=scoring.WARPS,
    )
    # Triton does not know of our shared memory, and would not ask for room beside its pipeline's.
    return lambda **changing: bound(
        programs, device, **changing, workspaces=global_workspaces(programs, device)
    )


class PagedTopK:
    """The launches that score `rows` and select k keys for each, for any operands with this layout.

    It holds no memory: scratch lives only during a call, so that the layer's other work can reuse it.
    """

    def __init__(self, rows: Rows, operands: Operands, k: int, target: Target, scratch_bytes: int) -> None:
        capacity, bundle_rows = rows.capacity(operands.cache), scoring.bundle_rows_of(rows, operands, target)
        row_bytes = row_bytes_of(capacity)
        all_bundles = max(triton.cdiv(len(rows), bundle_rows), 1)
        bundles = min(all_bundles, scoring.rows_per_launch(rows, bundle_rows) // bundle_rows)
        if bundles * bundle_rows * row_bytes <= SMALL_SCRATCH_BYTES:
            scratch_bytes = min(scratch_bytes, SMALL_SCRATCH_BYTES)
        self._scratch_pages = max(scratch_bytes, row_bytes) // SCRATCH_PAGE_BYTES
        rows_that_fit = max(scratch_bytes // row_bytes, 1)
        if rows.requests is not None:
            bundles = max(min(bundles, rows_that_fit // bundle_rows), 1)
        self._chunk_rows = triton.cdiv(all_bundles, triton.cdiv(all_bundles, bundles)) * bundle_rows
        self._launches = []
        for chunk in rows.chunks(self._chunk_rows):
            score = scoring.bind_scorer(
                rows, chunk, operands, target, scratch_pages=self._scratch_pages, skip_up_to=k
            )
            fits = chunk.stop - chunk.start <= rows_that_fit // bundle_rows * bundle_rows
            overflow = None if fits else _bind_overflow(rows, chunk, operands, k, target, rows_that_fit)
            select = bind_selector(rows, chunk, capacity, k, target)
            self._launches.append((rows.start + chunk.start, score, select, overflow))

    def __call__(self, operands: Operands, out: torch.Tensor) -> None:
        """Write the selections to int32 `out` [the step's rows, k], from row `rows.start` on."""
        scores = out.new_empty(self._scratch_pages * layout.PAGE_SIZE, dtype=torch.float32)
        scratch = {"scores": scores, "row_starts": out.new_empty(2 * self._chunk_rows)}
        for first, score, select, overflow in self._launches:
            pointers = operands.pointers(first)
            destination = {"out": out[first:] if first else out, "out_stride": out.stride(0)}
            score(**pointers, **scratch, scores_stride=1)
            select(**scratch, **destination)
            if overflow is not None:
                overflow(**pointers, **scratch, **destination)
