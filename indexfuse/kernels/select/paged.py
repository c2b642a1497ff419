"""Scoring and selection as one operation, within a fixed amount of scratch memory.

Scores are packed into the scratch by live length. Prefill rows are cut into chunks that fit.
A decode step's lengths are known only on the device, so there a third kernel takes whichever
rows found no room, and scores and selects them one at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.indexer.checks import INTEGERS, check_flags, check_input, check_integer, indices_output
from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import (
    NAN_ROWS,
    OVERFLOW_ROWS,
    SELECT_LAUNCHES,
    count,
    count_launch,
    counter_storage,
)
from indexfuse.kernels.common.launch import kernel, launch
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import ALIGNED, PagedRows, ScoringInputs, request_of, visible_keys
from indexfuse.kernels.score import paged as score
from indexfuse.kernels.score.paged import group_rows_of, launch_scoring, rows_per_launch, score_pages
from indexfuse.kernels.score.schedule import NO_ROOM, PAGE_SIZE
from indexfuse.kernels.select.long_rows import select_long_row
from indexfuse.kernels.select.mapping import store_selection
from indexfuse.kernels.select.matrix import row_and_part, select_row, selection_launch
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
            store_selection(selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride)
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
        store_selection(selection, row, request, k, slot_table, slot_table_stride, offsets, out, out_stride)
        count(counters, OVERFLOW_ROWS, length > k)
        tl.debug_barrier()
        row -= tl.num_programs(0)


@dataclass(frozen=True)
class Selection:
    """How many positions each row selects, in which form, and where they go."""

    k: int
    out: torch.Tensor
    slot_table: torch.Tensor | None
    offsets: torch.Tensor | None

    @classmethod
    def checked(
        cls,
        rows: PagedRows,
        k: int,
        out: torch.Tensor | None,
        slot_table: torch.Tensor | None,
        offsets: torch.Tensor | None,
    ) -> "Selection":
        device = rows.device
        out = indices_output(out, len(rows), k, device)
        if slot_table is not None and offsets is not None:
            raise ValueError("Pass slot_table or offsets, not both.")
        if slot_table is not None and layout.keys_per_page(rows.cache.shape) != layout.PAGE_SIZE:
            raise ValueError(f"slot_table needs pages of {layout.PAGE_SIZE} keys, not {rows.cache.shape[1]}.")
        if slot_table is not None:
            slot_table = check_input("slot_table", slot_table, tuple(rows.block_table.shape), INTEGERS, device)
        if offsets is not None:
            offsets = check_input("offsets", offsets, (len(rows),), INTEGERS, device)
        return cls(k, out, slot_table, offsets)

    def arguments(self, chunk: PagedRows, scores: torch.Tensor, row_starts: torch.Tensor) -> dict[str, Any]:
        """What both selecting kernels take."""
        return {
            **chunk.row_arguments(),
            "scores": scores,
            "row_starts": row_starts,
            "row_count": len(chunk),
            "k": self.k,
            "slot_table": self.slot_table,
            "slot_table_stride": 0 if self.slot_table is None else self.slot_table.stride(0),
            "offsets": None if self.offsets is None else self.offsets[chunk.first_row :],
            "out": self.out[chunk.first_row :],
            "out_stride": self.out.stride(0),
            "counters": counter_storage(chunk.device),
        }

    def from_packed(self, chunk: PagedRows, scores: torch.Tensor, row_starts: torch.Tensor) -> None:
        """Select from scratch that `launch_scoring` has filled."""
        arguments, is_prefill = self.arguments(chunk, scores, row_starts), chunk.requests is not None
        small_k = self.k < SHORT_ROW.value
        if small_k and is_prefill and chunk.capacity <= SHORT_ROW.value:
            launch(_select_short_kernel, len(chunk), chunk.device, **arguments, num_warps=1)
        else:
            grid = selection_launch(len(chunk), chunk.capacity, chunk.device, many_rows=is_prefill)
            launch(_select_packed_kernel, **grid, **arguments, SMALL_K=small_k)

    def from_matrix(self, chunk: PagedRows, scores: torch.Tensor) -> None:
        """Select from fp32 scores [rows, capacity]."""
        if scores.stride(0) % layout.PAGE_SIZE:
            scores = scores.contiguous()
        pages = scores.stride(0) // layout.PAGE_SIZE
        row_starts = torch.zeros(2 * len(chunk), dtype=torch.int32, device=chunk.device)
        torch.arange(0, len(chunk) * pages, pages, out=row_starts[: len(chunk)])
        self.from_packed(chunk, scores, row_starts)


def topk_paged(
    q_fp8: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    requests: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    rows_per_request: int = 1,
    slot_table: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    after_prepare: bool = False,
) -> torch.Tensor:
    """`select_topk` of `score_paged`, with at most `scratch_bytes` of scores alive at a time.

    With `slot_table`, shaped like `block_table` and usually that same tensor, position p is
    returned as the physical slot `slot_table[request, p // 64] * 64 + p % 64`. With `offsets`,
    it is returned as `p + offsets[row]`. Either way the order stays that of the positions.

    `after_prepare` promises that `lengths`, `requests` and `block_table` were written before the
    last `prepare` on this stream. The scorer then plans its work while that kernel still runs.
    """
    rows = PagedRows.checked(q_fp8, weights, cache, block_table, lengths, requests, rows_per_request)
    selection = Selection.checked(rows, k, out, slot_table, offsets)
    check_flags(after_prepare=after_prepare)
    # A strided argument has just been copied.
    after_prepare &= rows.lengths is lengths and rows.requests is requests and rows.block_table is block_table
    row_bytes = max(layout.pages_for(rows.capacity), 1) * SCRATCH_PAGE_BYTES
    check_integer("scratch_bytes", scratch_bytes, row_bytes, MAX_SCRATCH_BYTES)

    group_rows = group_rows_of(rows)
    group_bytes = group_rows * row_bytes
    all_groups = max(triton.cdiv(len(rows), group_rows), 1)
    groups = min(all_groups, rows_per_launch(rows) // group_rows)
    if groups * group_bytes <= SMALL_SCRATCH_BYTES:
        scratch_bytes = min(scratch_bytes, SMALL_SCRATCH_BYTES)
    groups_that_fit = scratch_bytes // group_bytes
    if rows.requests is not None:
        groups = max(min(groups, groups_that_fit), 1)
    step = triton.cdiv(all_groups, triton.cdiv(all_groups, groups)) * group_rows
    scores = torch.empty(scratch_bytes // 4, dtype=torch.float32, device=rows.device)
    row_starts = torch.empty(2 * step, dtype=torch.int32, device=rows.device)

    for start in range(0, len(rows), step):
        chunk = rows.chunk(slice(start, start + step))
        launch_scoring(chunk, scores, row_starts=row_starts, skip_up_to=selection.k, settled=after_prepare)
        selection.from_packed(chunk, scores, row_starts)
        if len(chunk) > groups_that_fit * group_rows:
            _launch_overflow(chunk, scratch_bytes // row_bytes, selection.arguments(chunk, scores, row_starts))
    return selection.out


def _launch_overflow(rows: PagedRows, rows_that_fit: int, selection_arguments: dict[str, Any]) -> None:
    programs = min(len(rows), rows_that_fit, MAX_OVERFLOW_PROGRAMS)
    launch(
        _overflow_kernel,
        programs,
        rows.device,
        **rows.scoring_arguments(group_rows=1),
        **selection_arguments,
        # Triton does not know of our shared memory, and would not ask for room beside its pipeline's.
        workspaces=global_workspaces(programs, rows.device),
        STAGES=(score.PLAIN_KEYS if rows.is_plain else score.FEW_ROWS).stages,
        num_warps=score.WARPS,
    )
