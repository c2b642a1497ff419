"""The scorer for groups of rows on Hopper, in Gluon. It gives the portable kernel's bytes.

With several rows to a page, adding up the heads costs about as much as the MMA. So a group is cut
in two, and one half is added up while the tensor cores work on the other, which Triton cannot say.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from indexfuse.kernels import layout
from indexfuse.kernels.counters import BAD_PAGES, count
from indexfuse.kernels.launch import kernel
from indexfuse.kernels.paged import ScoringInputs, ALIGNED
from indexfuse.kernels.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.schedule import score_share

HEAD_DIM = tl.constexpr(layout.HEAD_DIM)
PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)

_COPY = tl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_OPERAND = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))
# Later releases renamed it.
_start_copy: Any = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _columns(first_row, last_row, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, OFFSET: tl.constexpr):  # fmt: skip
    columns = gl.arange(0, WIDTH, layout=LAYOUT)
    row = gl.minimum(first_row + columns // PADDED_HEADS, last_row).to(OFFSET)
    return row, gl.minimum(columns % PADDED_HEADS, HEADS - 1).to(OFFSET), columns % PADDED_HEADS < HEADS


@gluon.jit
def _load_half(
    inputs, queries, first_row, last_row, MMA: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Start copying half a group's queries, and return half of each head's weight."""
    WIDTH: tl.constexpr = queries.shape[0]
    row, head, _ = _columns(first_row, last_row, WIDTH, gl.SliceLayout(1, _COPY), HEADS, PADDED_HEADS, OFFSET)
    dims = gl.arange(0, HEAD_DIM, layout=gl.SliceLayout(0, _COPY))
    offsets = (row * inputs.q_row_stride + head * inputs.q_head_stride)[:, None] + dims[None, :]
    _start_copy(queries, inputs.q_fp8.to(gl.pointer_type(gl.float8e4nv)) + offsets)
    row, head, real = _columns(first_row, last_row, WIDTH, gl.SliceLayout(0, MMA), HEADS, PADDED_HEADS, OFFSET)
    return gl.where(real, 0.5 * gl.load(inputs.weights + row * inputs.weights_stride + head), 0.0)


@gluon.jit
def _find_page(inputs, table_row, index, end_page, pool_pages, OFFSET: tl.constexpr):
    page = gl.load(table_row + gl.minimum(index, end_page - 1))
    in_pool = (page >= 0) & (page < pool_pages)
    return inputs.cache + gl.where(in_pool, page, 0).to(OFFSET) * inputs.page_stride, in_pool


@gluon.jit
def _copy_keys(keys, base, wanted):
    rows = gl.arange(0, PAGE_SIZE, layout=gl.SliceLayout(1, _COPY))
    offsets = rows[:, None] * HEAD_DIM + gl.arange(0, HEAD_DIM, layout=gl.SliceLayout(0, _COPY))[None, :]
    _start_copy(keys, base.to(gl.pointer_type(gl.float8e4nv)) + offsets, mask=wanted)
    async_copy.commit_group()


@gluon.jit
def _keep_order():
    """ptxas moves no arithmetic across a profiler event. Left free, it undoes the overlap to save registers."""
    gl.inline_asm_elementwise("pmevent 0;", "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def _multiply(keys, queries, MMA: tl.constexpr):
    unused = gl.full((PAGE_SIZE, queries.shape[0]), 0.0, gl.float32, MMA)
    pending = hopper.warpgroup_mma(keys, queries.permute((1, 0)), unused, use_acc=False, is_async=True)
    _keep_order()
    return pending


@gluon.jit
def _finish(pending):
    _keep_order()
    return hopper.warpgroup_mma_wait(0, deps=(pending,))


@gluon.jit
def _add_heads(dots, half_weights, PADDED_HEADS: tl.constexpr):
    terms = (dots + gl.abs(dots)) * half_weights[None, :]
    return gl.sum(gl.reshape(terms, (PAGE_SIZE, dots.shape[1] // PADDED_HEADS, PADDED_HEADS)), axis=2)


@gluon.jit
def _store_half(sums, scales, in_pool, destination, row_stride, wanted_rows):
    LAYOUT: tl.constexpr = sums.type.layout
    rows = gl.arange(0, sums.shape[1], layout=gl.SliceLayout(0, LAYOUT))[None, :]
    in_page = gl.arange(0, PAGE_SIZE, layout=gl.SliceLayout(1, LAYOUT))[:, None]
    scales = gl.convert_layout(scales, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    page_scores = gl.where(in_pool, sums * scales[:, None], float("-inf"))
    gl.store(destination + rows * row_stride + in_page, page_scores, mask=(wanted_rows >> rows) & 1 == 1)


@gluon.jit
def _score_pages(
    inputs, first_row, last_row, request, first_page, end_page, destination, row_stride, members, limits, counters,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr, WHOLE_PAGES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    gl.static_assert(WHOLE_PAGES)
    HALF: tl.constexpr = members.shape[0] // 2
    WIDTH: tl.constexpr = HALF * PADDED_HEADS
    MMA: tl.constexpr = gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, WIDTH, 32]
    )
    table_row = inputs.block_table + gl.maximum(request, 0).to(OFFSET) * inputs.table_stride
    pool_pages = gl.where(request >= 0, inputs.pool_pages, 0)
    wanted_rows = gl.sum((limits > 0).to(gl.int32) << members, axis=0)
    scale_offsets = PAGE_KEY_BYTES // 4 + gl.arange(0, PAGE_SIZE, layout=gl.SliceLayout(1, MMA))

    if first_page < end_page:
        base, in_pool = _find_page(inputs, table_row, first_page, end_page, pool_pages, OFFSET)
        await_inputs(ARCH)
        release_next_kernel(ARCH)
        queries = gl.allocate_shared_memory(gl.float8e4nv, (2, WIDTH, HEAD_DIM), _OPERAND)
        keys = gl.allocate_shared_memory(gl.float8e4nv, (STAGES, PAGE_SIZE, HEAD_DIM), _OPERAND)
        front_weights = _load_half(
            inputs, queries.index(0), first_row, last_row, MMA, HEADS, PADDED_HEADS, OFFSET
        )
        back_weights = _load_half(
            inputs, queries.index(1), first_row + HALF, last_row, MMA, HEADS, PADDED_HEADS, OFFSET
        )
        for ahead in gl.static_range(STAGES - 1):
            source, _ = _find_page(inputs, table_row, first_page + ahead, end_page, pool_pages, OFFSET)
            _copy_keys(keys.index(ahead), source, first_page + ahead < end_page)
        scales = gl.load(base.to(gl.pointer_type(gl.float32)) + scale_offsets)
        async_copy.wait_group(STAGES - 2)
        front = _finish(_multiply(keys.index(0), queries.index(0), MMA))

        # No MMA stays in flight across iterations: ptxas would then serialise them all.
        bad_pages = 0
        stage = 0
        for index in range(first_page, end_page):
            page_scores = destination + index * PAGE_SIZE
            pending = _multiply(keys.index(stage), queries.index(1), MMA)
            source, _ = _find_page(inputs, table_row, index + STAGES - 1, end_page, pool_pages, OFFSET)
            base, next_in_pool = _find_page(inputs, table_row, index + 1, end_page, pool_pages, OFFSET)
            front_sums = _add_heads(front, front_weights, PADDED_HEADS)
            _store_half(front_sums, scales, in_pool, page_scores, row_stride, wanted_rows)
            free_stage = gl.where(stage == 0, STAGES - 1, stage - 1)
            _copy_keys(keys.index(free_stage), source, index + STAGES - 1 < end_page)
            next_scales = gl.load(base.to(gl.pointer_type(gl.float32)) + scale_offsets)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
            async_copy.wait_group(STAGES - 2)
            back = _finish(pending)

            # After the last page this multiplies an empty stage, which costs less than a branch.
            pending = _multiply(keys.index(stage), queries.index(0), MMA)
            back_sums = _add_heads(back, back_weights, PADDED_HEADS)
            _store_half(
                back_sums, scales, in_pool, page_scores + HALF * row_stride, row_stride, wanted_rows >> HALF
            )
            bad_pages += 1 - in_pool.to(gl.int32)
            front = _finish(pending)
            scales, in_pool = next_scales, next_in_pool
        async_copy.wait_group(0)
        queries._keep_alive()
        keys._keep_alive()
        count(counters, BAD_PAGES, bad_pages)


@kernel(aligned=ALIGNED, jit=gluon.jit)
def _score_groups_kernel(
    q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
    cache, page_stride, pool_pages, block_table, table_stride,
    lengths, capacity, requests, first_row, rows_per_request, table_rows, row_count, skip_up_to, settled,
    scores, scores_stride, scratch_pages, row_starts, counters,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, GROUP_ROWS: tl.constexpr,
    MAX_GROUPS: tl.constexpr, STAGES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    groups = gl.arange(0, MAX_GROUPS, layout=gl.BlockedLayout([1], [32], [4], [0]))
    members = gl.arange(0, GROUP_ROWS, layout=gl.BlockedLayout([1], [32], [4], [0]))
    inputs = ScoringInputs(
        q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
        cache, page_stride, pool_pages, block_table, table_stride,
    )  # fmt: skip
    score_share(
        groups, members, inputs, lengths, capacity, requests, first_row, rows_per_request, table_rows,
        row_count, skip_up_to, settled, scores, scores_stride, scratch_pages, row_starts, counters,
        _score_pages, HEADS, PADDED_HEADS, STAGES, OFFSET, ARCH,
    )  # fmt: skip
