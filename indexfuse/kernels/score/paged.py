"""Scores straight from the paged cache: scale[j] * sum over heads of w[h] * relu(q[h] . key[j])."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import BAD_PAGES, count
from indexfuse.kernels.common.launch import KNOWN_TRITON, Launch, Place, Target, kernel
from indexfuse.kernels.common.primitives import (
    await_inputs,
    device_range,
    dot,
    load_fp8,
    load_operand,
    load_unstaged,
    release_next_kernel,
    store_in_place,
)
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.common.scratch import MAX_SCORED_ROWS
from indexfuse.kernels.score.heads import add_shares, lane_shares
from indexfuse.kernels.score.operands import ALIGNED, FEW_HEADS, Operands, ScoringInputs
from indexfuse.kernels.score.schedule import score_share

HEAD_DIM = tl.constexpr(layout.HEAD_DIM)
PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)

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

# Four programs are 7% faster than three at 16 x 8K on an H200, and as fast on long rows.
PLAIN_KEYS = Tiling(stages=3, programs_per_multiprocessor=4, registers=128)
# With registers for three programs, these take 40% longer.
WIDE_PLAIN_BUNDLES = Tiling(stages=3, programs_per_multiprocessor=2, registers=None)

MAX_FEW_ROWS = 2
MAX_BUNDLE_ROWS = 8
# In MMA columns: a bundle's rows times their padded heads.
MIN_WIDE_COLUMNS = 128
MAX_HOPPER_COLUMNS = 256


def bundle_rows_of(rows: Rows, operands: Operands, target: Target) -> int:
    """Decode bundles never straddle requests. In prefill, few do."""
    columns = MAX_HOPPER_COLUMNS if target.arch in (0, 90) else MIN_WIDE_COLUMNS
    most = min(MAX_BUNDLE_ROWS, columns // operands.padded_heads(1))
    if operands.has_few_heads:
        most = MIN_WIDE_COLUMNS // FEW_HEADS
    return math.gcd(most, rows.rows_per_request) if rows.requests is None else most


def rows_per_launch(rows: Rows, bundle_rows: int) -> int:
    """Every program reads all of a launch's lengths, and each launch costs about 10 µs of ramp."""
    return 256 if rows.requests is None else min(1024 * bundle_rows, MAX_SCORED_ROWS)


def _tiling_for(row_count: int, operands: Operands, bundle_rows: int) -> Tiling:
    columns = bundle_rows * operands.padded_heads(bundle_rows)
    if operands.is_plain:
        return WIDE_PLAIN_BUNDLES if columns >= MIN_WIDE_COLUMNS else PLAIN_KEYS
    if columns >= MIN_WIDE_COLUMNS:
        return WIDE_BUNDLES
    if row_count <= MAX_FEW_ROWS:
        return FEW_ROWS
    return MANY_ROWS if columns > 32 else MANY_NARROW_ROWS


@triton.jit
def _load_page(inputs, table_row, pool_pages, index, last_page, OFFSET: tl.constexpr, ARCH: tl.constexpr):
    """64 keys, their scales, whether they are in the pool, and how many pages are not."""
    in_page, dims = tl.arange(0, PAGE_SIZE), tl.arange(0, HEAD_DIM)
    # The pipeline runs this line for iterations past the end too.
    page = load_unstaged(table_row + tl.maximum(tl.minimum(index, last_page), 0), ARCH)
    in_pool = (page >= 0) & (page < pool_pages)
    base = inputs.cache + tl.where(in_pool, page, 0).to(OFFSET) * inputs.page_stride
    keys = load_fp8(base, in_page[:, None] * HEAD_DIM + dims[None, :], ARCH)
    scales = tl.load((base + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32)) + in_page)
    return keys, scales[:, None], in_pool, 1 - in_pool.to(tl.int32)


@triton.jit
def _gather_keys(
    inputs, table_row, pool_pages, wanted, longest, OFFSET: tl.constexpr, ARCH: tl.constexpr
):  # fmt: skip
    """`_load_page` for keys that span pages: a plain cache's, or more than 64."""
    # Places past the end repeat the last key, so no load needs a mask. Unsigned division is cheaper.
    positions = tl.minimum(wanted, longest - 1).to(tl.uint32)
    page_keys = tl.cast(PAGE_SIZE if inputs.page_keys is None else inputs.page_keys, tl.uint32)
    in_page = (positions % page_keys).to(tl.int32)
    pages = load_unstaged(table_row + (positions // page_keys).to(tl.int32), ARCH)
    in_pool = (pages >= 0) & (pages < pool_pages)
    page_starts = tl.where(in_pool, pages, 0).to(OFFSET) * inputs.page_stride
    starts = page_starts + in_page * HEAD_DIM
    keys = load_operand(inputs.cache, starts[:, None] + tl.arange(0, HEAD_DIM)[None, :], ARCH)
    scales = 1.0
    if inputs.page_keys is None:
        all_scales = (inputs.cache + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32))
        scales = tl.load(all_scales + page_starts // 4 + in_page)[:, None]
    return keys, scales, in_pool[:, None], ((wanted < longest) & ~in_pool & (in_page == 0)).to(tl.int32)


@triton.jit
def score_pages(
    inputs, first_row, last_row, request, first_page, end_page, destination, row_stride, members, limits,
    counters, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr, WHOLE_PAGES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr, KEYS: tl.constexpr = PAGE_SIZE,
):  # fmt: skip
    """Score one request's pages, of KEYS keys each, for a bundle. Row i writes its first `limits[i]` scores.

    With WHOLE_PAGES, each row whose limit is not zero may write to the end of `end_page`.
    """
    ROWS: tl.constexpr = members.shape[0]
    GATHERS: tl.constexpr = inputs.page_keys is not None or KEYS != PAGE_SIZE
    table_row = inputs.block_table + tl.maximum(request, 0).to(OFFSET) * inputs.table_stride
    pool_pages = tl.where(request >= 0, inputs.pool_pages, 0)
    last_page = end_page - 1
    longest = tl.max(limits, axis=0)
    await_inputs(ARCH)
    release_next_kernel(ARCH)

    dims = tl.arange(0, HEAD_DIM)
    in_page = tl.arange(0, KEYS)
    columns = tl.arange(0, ROWS * PADDED_HEADS)
    # Padding repeats the last row or head, so it needs no mask; a padded head's weight is zero.
    row = tl.minimum(first_row + columns // PADDED_HEADS, last_row).to(OFFSET)
    head = tl.minimum(columns % PADDED_HEADS, HEADS - 1).to(OFFSET)
    q_offsets = (row * inputs.q_row_stride + head * inputs.q_head_stride)[None, :] + dims[:, None]
    queries = load_operand(inputs.q_fp8, q_offsets, ARCH)
    head_weights = tl.load(inputs.weights + row * inputs.weights_stride + head)
    half_weights = tl.where(columns % PADDED_HEADS < HEADS, 0.5 * head_weights, 0.0)

    bad_pages = tl.zeros_like(in_page) if GATHERS else 0
    for index in device_range(first_page, end_page, num_stages=STAGES):
        if not GATHERS:
            keys, scales, in_pool, missing = _load_page(
                inputs, table_row, pool_pages, index, last_page, OFFSET, ARCH
            )
        else:
            keys, scales, in_pool, missing = _gather_keys(
                inputs, table_row, pool_pages, index * KEYS + in_page, longest, OFFSET, ARCH
            )
        sums = add_shares(lane_shares(dot(keys, queries), half_weights, PADDED_HEADS))
        page_scores = tl.where(in_pool, sums * scales, float("-inf"))
        positions = (index * KEYS + in_page)[:, None]
        wanted = limits[None, :] > (0 if WHOLE_PAGES else positions)
        store_in_place(destination + members[None, :] * row_stride + positions, page_scores, wanted, ARCH)
        bad_pages += missing
    count(counters, BAD_PAGES, tl.sum(bad_pages) if GATHERS else bad_pages)


@kernel(aligned=ALIGNED)
def _score_kernel(
    q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
    cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS: tl.constexpr,
    lengths, capacity, requests, first_row, rows_per_request, table_rows, row_count, skip_up_to, settled,
    scores, scores_stride, scratch_pages, row_starts, counters,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, BUNDLE_ROWS: tl.constexpr,
    MAX_BUNDLES: tl.constexpr, STAGES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    inputs = ScoringInputs(
        q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
        cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS,
    )  # fmt: skip
    score_share(
        tl.arange(0, MAX_BUNDLES), tl.arange(0, BUNDLE_ROWS), inputs, lengths, capacity, requests, first_row,
        rows_per_request, table_rows, row_count, skip_up_to, settled, scores, scores_stride, scratch_pages,
        row_starts, counters, score_pages, HEADS, PADDED_HEADS, STAGES, OFFSET, ARCH,
    )  # fmt: skip


def _suits_hopper_scorer(operands: Operands, bundle_rows: int, target: Target) -> bool:
    """Its asynchronous copies need 16-byte alignment, and its language changes between releases."""
    queries, _, cache = operands
    addresses = (queries.data_ptr(), *queries.stride()[:2], cache.data_ptr(), cache.stride(0))
    return (
        target.arch == 90
        and KNOWN_TRITON
        and not operands.is_plain
        and bundle_rows > 1
        and bundle_rows * operands.padded_heads(bundle_rows) >= MIN_WIDE_COLUMNS
        and not any(address % 16 for address in addresses)
    )


def plan_scorer(
    rows: Rows, chunk: slice, operands: Operands, target: Target, *, out: torch.Tensor | None = None,
    scratch_pages: int = 0, skip_up_to: int = 0,
) -> Launch:  # fmt: skip
    """The launch that scores at most `rows_per_launch` rows, except those of at most `skip_up_to` keys.

    It takes `operands.tensors` and fp32 `scores`, which is laid out as `out` [rows, columns] is. With
    `scratch_pages` instead, `scores` is flat, with 64 to a page. int32 `row_starts` [2 * rows] then
    receives each row's first page, or NO_ROOM, and after those a zero for each row: the selection's tickets.
    """
    bundle_rows, row_count = bundle_rows_of(rows, operands, target), chunk.stop - chunk.start
    tiling, capacity = _tiling_for(row_count, operands, bundle_rows), rows.capacity(operands.cache)
    function = _score_kernel
    if scratch_pages and _suits_hopper_scorer(operands, bundle_rows, target):
        from indexfuse.kernels.score.hopper import _score_bundles_kernel as function
    most_work = triton.cdiv(row_count, bundle_rows) * layout.pages_for(capacity)
    stride = 1 if out is None else out.stride(0)
    return Launch(
        function,
        target,
        max(1, min(most_work, target.multiprocessors * tiling.programs_per_multiprocessor)),
        operands.cache.device,
        **operands.arguments(rows, chunk, bundle_rows),
        **rows.arguments(chunk, capacity if out is None else min(capacity, out.shape[1])),
        **({} if out is None else {"scores": Place("scores", chunk.start * stride), "row_starts": None}),
        scores_stride=stride,
        skip_up_to=skip_up_to,
        settled=int(rows.settled),
        scratch_pages=scratch_pages,
        BUNDLE_ROWS=bundle_rows,
        MAX_BUNDLES=rows_per_launch(rows, bundle_rows) // bundle_rows,
        STAGES=tiling.stages,
        num_warps=WARPS,
        maxnreg=tiling.registers if target.arch == 90 else None,
    )


def score_rows(rows: Rows, operands: Operands, out: torch.Tensor, target: Target) -> None:
    """Write each row's scores to fp32 `out` [rows, columns], and leave the columns past its length alone."""
    for chunk in rows.chunks(rows_per_launch(rows, bundle_rows_of(rows, operands, target))):
        plan_scorer(rows, chunk, operands, target, out=out)(operands.tensors(rows, scores=out))
