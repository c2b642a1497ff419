"""Chooses a scoring kernel and its tiles, and plans its launches."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.launch import KNOWN_TRITON, Launch, Place, Target
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.common.scratch import MAX_SCORED_ROWS
from indexfuse.kernels.score.operands import FEW_HEADS, WARPGROUP_COLUMNS, Operands
from indexfuse.kernels.score.paged import _score_kernel
from indexfuse.kernels.score.schedule import SCORES, SURVIVORS, WHOLE_PAGES

WARPS = 4


@dataclass(frozen=True)
class Tiling:
    stages: int
    programs_per_multiprocessor: int
    # What lets those programs fit on Hopper. Left free, Triton 3.8 and 3.9 take more.
    registers: int | None


# Two programs leave room for the selection to start beside them: 3 µs at 1 x 128K on an H100.
FEW_ROWS = Tiling(stages=4, programs_per_multiprocessor=2, registers=112)
# Five fill a multiprocessor, so none gets more than its share: 4% at 64 x 128K, 14% on an H200.
MANY_ROWS = Tiling(stages=3, programs_per_multiprocessor=5, registers=96)
MANY_NARROW_ROWS = Tiling(stages=3, programs_per_multiprocessor=7, registers=72)
# Wide bundles need over 200 registers a thread.
WIDE_BUNDLES = Tiling(stages=6, programs_per_multiprocessor=2, registers=None)
# Hopper's kernel. Its copying warps hand most of these registers to the others.
ONE_WARPGROUP = Tiling(stages=8, programs_per_multiprocessor=2, registers=128)
TWO_WARPGROUPS = Tiling(stages=8, programs_per_multiprocessor=1, registers=168)

# Four programs are 7% faster than three at 16 x 8K on an H200, and as fast on long rows.
PLAIN_KEYS = Tiling(stages=3, programs_per_multiprocessor=4, registers=128)
# With registers for three programs, these take 40% longer.
WIDE_PLAIN_BUNDLES = Tiling(stages=3, programs_per_multiprocessor=2, registers=None)

MAX_FEW_ROWS = 2
MAX_BUNDLE_ROWS = 8
MAX_DECODE_ROWS = 256
# In MMA columns: a bundle's rows times their padded heads.
MIN_WIDE_COLUMNS = 128


def _suits_hopper(operands: Operands, target: Target) -> bool:
    """Its asynchronous copies need 16-byte alignment, and its language changes between releases."""
    queries, _, cache = operands
    addresses = (queries.data_ptr(), *queries.stride()[:2], cache.data_ptr(), cache.stride(0))
    is_aligned = not any(address % 16 for address in addresses)
    return target.arch == 90 and KNOWN_TRITON and not operands.is_plain and is_aligned


def _bundle_and_group(rows: Rows, operands: Operands, target: Target) -> tuple[int, int]:
    """Decode bundles never straddle requests: a few drafts are padded instead. In prefill, few do."""
    columns = WARPGROUP_COLUMNS.value if target.arch in (0, 90) else MIN_WIDE_COLUMNS
    most = min(MAX_BUNDLE_ROWS, columns // operands.padded_heads(1))
    if operands.has_few_heads:
        most = MIN_WIDE_COLUMNS // FEW_HEADS
    if rows.requests is None and rows.rows_per_request < MAX_BUNDLE_ROWS:
        return min(most, triton.next_power_of_2(rows.rows_per_request)), rows.rows_per_request
    bundle_rows = math.gcd(most, rows.rows_per_request) if rows.requests is None else most
    return bundle_rows, bundle_rows


class Scorer:
    """Its launches take `operands.tensors` and fp32 `scores`, for a chunk of at most `chunk_rows()` rows.

    With `exact`, no score past a row's end is written, which Hopper's kernel does not offer.
    """

    def __init__(self, rows: Rows, operands: Operands, target: Target, *, exact: bool = False) -> None:
        self._rows, self._operands, self._target = rows, operands, target
        self.capacity = rows.capacity(operands.cache)
        self._bundle_rows, self._group_rows = _bundle_and_group(rows, operands, target)
        is_wide = self._bundle_rows > 1 and self._columns() >= MIN_WIDE_COLUMNS
        self._on_hopper = is_wide and not exact and _suits_hopper(operands, target)
        # Two warpgroups halve a prefill's reads of the keys.
        if self._on_hopper and rows.requests is not None and self._columns() == WARPGROUP_COLUMNS.value:
            self._bundle_rows = self._group_rows = 2 * self._bundle_rows
        # Every program reads all of a launch's lengths, and each launch costs about 10 µs of ramp.
        self.launch_rows = (
            MAX_DECODE_ROWS if rows.requests is None else min(1024 * self._bundle_rows, MAX_SCORED_ROWS)
        )

    def padded(self, row_count: int) -> int:
        """With the rows that fill up their bundles."""
        bundles = triton.cdiv(row_count, self._group_rows) * triton.cdiv(self._group_rows, self._bundle_rows)
        return int(bundles * self._bundle_rows)

    def chunk_rows(self, at_most: int = MAX_SCORED_ROWS) -> int:
        """Chunks are about equal, and whole groups if `at_most` allows."""
        if at_most < self._group_rows:
            return at_most
        groups = max(triton.cdiv(len(self._rows), self._group_rows), 1)
        chunks = triton.cdiv(groups, min(at_most, self.launch_rows) // self.padded(1))
        return int(triton.cdiv(groups, chunks) * self._group_rows)

    def into_matrix(self, chunk: slice, out: torch.Tensor) -> Launch:
        """`scores` is laid out as `out` [rows, columns] is."""
        return self._launch(
            chunk, SCORES, capacity=min(self.capacity, out.shape[1]), scores_stride=out.stride(0),
            scores=Place("scores", chunk.start * out.stride(0)),
        )  # fmt: skip

    def packed(self, chunk: slice, scratch_pages: int, k: int) -> Launch:
        """Rows of more than k keys follow each other in `scores`, which has 64 to a page.

        int32 `row_starts` [2 * rows] receives each row's first page, or NO_ROOM, and after those
        a zero for each row: the selection's tickets.
        """
        return self._launch(chunk, WHOLE_PAGES, scratch_pages=scratch_pages, skip_up_to=k)

    def into_rows(self, chunk: slice, stride: int, k: int, sample_above: int) -> Launch:
        """Like `packed`, but each row has `stride` scores of room, and long ones get only a sample."""
        return self._launch(chunk, WHOLE_PAGES, scores_stride=stride, skip_up_to=k, sample_above=sample_above)

    def through_gates(self, chunk: slice, stride: int, sample_above: int) -> Launch:
        """Lists the survivors of the rows that `into_rows` sampled, once they have their gates."""
        return self._launch(chunk, SURVIVORS, scores_stride=stride, skip_up_to=sample_above)

    def _columns(self) -> int:
        return self._bundle_rows * self._operands.padded_heads(self._bundle_rows)

    def _tiling(self, row_count: int) -> Tiling:
        columns = self._columns()
        if self._on_hopper:
            return TWO_WARPGROUPS if columns > WARPGROUP_COLUMNS.value else ONE_WARPGROUP
        if self._operands.is_plain:
            return WIDE_PLAIN_BUNDLES if columns >= MIN_WIDE_COLUMNS else PLAIN_KEYS
        if columns >= MIN_WIDE_COLUMNS:
            return WIDE_BUNDLES
        if row_count <= MAX_FEW_ROWS:
            return FEW_ROWS
        return MANY_ROWS if columns > 32 else MANY_NARROW_ROWS

    def _launch(self, chunk: slice, writes: Any, **output: Any) -> Launch:
        rows, target, row_count = self._rows, self._target, chunk.stop - chunk.start
        function, tiling = _score_kernel, self._tiling(row_count)
        if self._on_hopper:
            from indexfuse.kernels.score.hopper import _score_bundles_kernel as function
        most_work = self.padded(row_count) // self._bundle_rows * layout.pages_for(self.capacity)
        arguments = dict(
            **self._operands.arguments(rows, chunk, self._bundle_rows), **rows.arguments(chunk, self.capacity),
            row_starts=Place("row_starts") if writes is WHOLE_PAGES else None, settled=int(rows.settled),
            scores_stride=None, scratch_pages=0, skip_up_to=0, sample_above=None, WRITES=writes.value,
            group_rows=self._group_rows if rows.requests is None and self._bundle_rows > 1 else None,
            BUNDLE_ROWS=self._bundle_rows,
            MAX_BUNDLES=self.launch_rows // self._bundle_rows, STAGES=tiling.stages, num_warps=WARPS,
            maxnreg=tiling.registers if target.arch == 90 else None,
        )  # fmt: skip
        programs = max(1, min(most_work, target.multiprocessors * tiling.programs_per_multiprocessor))
        return Launch(function, target, programs, self._operands.cache.device, **arguments | output)


def score_rows(rows: Rows, operands: Operands, out: torch.Tensor, target: Target) -> None:
    """Write each row's scores to fp32 `out` [rows, columns], and leave the columns past its length alone."""
    scorer = Scorer(rows, operands, target, exact=True)
    for chunk in rows.chunks(scorer.chunk_rows()):
        scorer.into_matrix(chunk, out)(operands.tensors(rows, scores=out))
