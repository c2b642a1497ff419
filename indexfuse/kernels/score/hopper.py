"""The scorer for bundles of rows on Hopper, in Gluon. It gives the Triton kernel's bytes.

With several rows to a page, adding up the heads costs about as much as the MMA. So a bundle is cut
in two, and one half is added up while the tensor cores work on the other, which Triton cannot say.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import BAD_PAGES, count
from indexfuse.kernels.common.gluon_names import start_copy
from indexfuse.kernels.common.launch import kernel
from indexfuse.kernels.common.primitives import await_inputs, keep_order, release_next_kernel
from indexfuse.kernels.score.heads import add_shares, lane_shares
from indexfuse.kernels.score.operands import ALIGNED, ScoringInputs
from indexfuse.kernels.score.schedule import score_share

HEAD_DIM = tl.constexpr(layout.HEAD_DIM)
PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)

_COPY = tl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_COPY_SCALES = tl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_OPERAND = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))


@gluon.jit
def _columns(
    first_row, last_row, WIDTH: tl.constexpr, LAYOUT: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    columns = gl.arange(0, WIDTH, layout=LAYOUT)
    row = gl.minimum(first_row + columns // PADDED_HEADS, last_row).to(OFFSET)
    return row, gl.minimum(columns % PADDED_HEADS, HEADS - 1).to(OFFSET), columns % PADDED_HEADS < HEADS


@gluon.jit
def _load_half(
    inputs, queries, first_row, last_row, MMA: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Start copying half a bundle's queries, and return half of each head's weight."""
    WIDTH: tl.constexpr = queries.shape[0]
    row, head, _ = _columns(first_row, last_row, WIDTH, gl.SliceLayout(1, _COPY), HEADS, PADDED_HEADS, OFFSET)
    dims = gl.arange(0, HEAD_DIM, layout=gl.SliceLayout(0, _COPY))
    offsets = (row * inputs.q_row_stride + head * inputs.q_head_stride)[:, None] + dims[None, :]
    start_copy(queries, inputs.q_fp8.to(gl.pointer_type(gl.float8e4nv)) + offsets)
    row, head, real = _columns(first_row, last_row, WIDTH, gl.SliceLayout(0, MMA), HEADS, PADDED_HEADS, OFFSET)
    return gl.where(real, 0.5 * gl.load(inputs.weights + row * inputs.weights_stride + head), 0.0)


@gluon.jit
def _copy_page(inputs, page, pool_pages, keys, scales, stage, OFFSET: tl.constexpr):
    """Start copying a page. Returns 1 if it is outside the pool, and page 0 stands in for it."""
    in_pool = (page >= 0) & (page < pool_pages)
    base = inputs.cache + gl.where(in_pool, page, 0).to(OFFSET) * inputs.page_stride
    rows = gl.arange(0, PAGE_SIZE, layout=gl.SliceLayout(1, _COPY))[:, None]
    dims = gl.arange(0, HEAD_DIM, layout=gl.SliceLayout(0, _COPY))[None, :]
    # In two steps, a thread's four copies share one address.
    first = base.to(gl.pointer_type(gl.float8e4nv)) + (rows % 16 * HEAD_DIM + dims)
    start_copy(keys.index(stage), first + (rows - rows % 16) * HEAD_DIM)
    page_scales = (base + PAGE_KEY_BYTES).to(gl.pointer_type(gl.float32))
    start_copy(scales.index(stage), page_scales + gl.arange(0, PAGE_SIZE, layout=_COPY_SCALES))
    async_copy.commit_group()
    return 1 - in_pool.to(gl.int32)


@gluon.jit
def _multiply(keys, queries, MMA: tl.constexpr):
    unused = gl.full((PAGE_SIZE, queries.shape[0]), 0.0, gl.float32, MMA)
    pending = hopper.warpgroup_mma(keys, queries.permute((1, 0)), unused, use_acc=False, is_async=True)
    # Left free, ptxas undoes the overlap to save registers.
    keep_order(90)
    return pending


@gluon.jit
def _finish(pending):
    keep_order(90)
    return hopper.warpgroup_mma_wait(0, deps=(pending,))


@gluon.constexpr_function
def _one_sum_a_lane(rows):
    """For [key, row, lane's share]. The four lanes that shared each sum now have different sums."""
    row_bits = [[0, 1 << bit, 0] for bit in range(rows.bit_length() - 1)] or [[0, 0, 0]]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 0, 2], *row_bits[1:]],
        lane_bases=[[8, 0, 0], row_bits[0], [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        warp_bases=[[16, 0, 0], [32, 0, 0]],
        block_bases=[],
        shape=[layout.PAGE_SIZE, rows, 4],
    )


@gluon.jit
def _add_heads(dots, half_weights, PADDED_HEADS: tl.constexpr, SUMS: tl.constexpr):
    shares = lane_shares(dots, half_weights, PADDED_HEADS)
    sums = add_shares(gl.convert_layout(shares, _one_sum_a_lane(shares.shape[1])))
    return gl.convert_layout(sums, SUMS, assert_trivial=True)


@gluon.jit
def _score_pages(
    inputs, first_row, last_row, request, first_page, end_page, destination, row_stride, members, limits,
    counters, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr, WHOLE_PAGES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    gl.static_assert(WHOLE_PAGES)
    # The stage that was read last stays untouched, so slower warps can finish with it.
    AHEAD: tl.constexpr = STAGES - 2
    HALF: tl.constexpr = members.shape[0] // 2
    WIDTH: tl.constexpr = HALF * PADDED_HEADS
    MMA: tl.constexpr = gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, WIDTH, 32]
    )
    table_row = inputs.block_table + gl.maximum(request, 0).to(OFFSET) * inputs.table_stride
    pool_pages = gl.where(request >= 0, inputs.pool_pages, 0)
    wanted_rows = gl.sum((limits > 0).to(gl.int32) << members, axis=0)
    SUMS: tl.constexpr = gl.SliceLayout(2, _one_sum_a_lane(HALF))
    in_page = gl.arange(0, PAGE_SIZE, layout=gl.SliceLayout(1, SUMS))[:, None]
    rows = gl.arange(0, HALF, layout=gl.SliceLayout(0, SUMS))[None, :]
    front_scores = destination + (rows * row_stride + in_page)
    back_scores = front_scores + HALF * row_stride
    front_wanted, back_wanted = (wanted_rows >> rows) & 1 == 1, (wanted_rows >> (rows + HALF)) & 1 == 1

    if first_page < end_page:
        # Past the end, the last page is copied and multiplied again. That costs less than branches.
        last_page = end_page - 1
        page = gl.load(table_row + first_page)
        await_inputs(ARCH)
        release_next_kernel(ARCH)
        queries = gl.allocate_shared_memory(gl.float8e4nv, (2, WIDTH, HEAD_DIM), _OPERAND)
        keys = gl.allocate_shared_memory(gl.float8e4nv, (STAGES, PAGE_SIZE, HEAD_DIM), _OPERAND)
        scales = gl.allocate_shared_memory(gl.float32, (STAGES, PAGE_SIZE), _PLAIN)
        front_weights = _load_half(
            inputs, queries.index(0), first_row, last_row, MMA, HEADS, PADDED_HEADS, OFFSET
        )
        back_weights = _load_half(
            inputs, queries.index(1), first_row + HALF, last_row, MMA, HEADS, PADDED_HEADS, OFFSET
        )
        # Bit i says that the page i places ahead is outside the pool.
        outside = 0
        for ahead in gl.static_range(AHEAD):
            outside |= _copy_page(inputs, page, pool_pages, keys, scales, ahead, OFFSET) << ahead
            page = gl.load(table_row + gl.minimum(first_page + ahead + 1, last_page))
        async_copy.wait_group(AHEAD - 1)
        # The copies write through the generic proxy, and the MMA reads through the asynchronous one.
        hopper.fence_async_shared()
        front = _finish(_multiply(keys.index(0), queries.index(0), MMA))

        # No MMA stays in flight across iterations: ptxas would then serialise them all.
        bad_pages = 0
        stage = 0
        free_stage = AHEAD + stage
        for index in range(first_page, end_page):
            pending = _multiply(keys.index(stage), queries.index(1), MMA)
            key_scales = scales.index(stage).load(gl.SliceLayout(1, SUMS))[:, None]
            outside |= _copy_page(inputs, page, pool_pages, keys, scales, free_stage, OFFSET) << AHEAD
            page = gl.load(table_row + gl.minimum(index + AHEAD + 1, last_page))
            sums = _add_heads(front, front_weights, PADDED_HEADS, SUMS)
            gl.store(
                front_scores + index * PAGE_SIZE,
                gl.where(outside & 1 == 0, sums * key_scales, float("-inf")),
                front_wanted,
            )
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
            free_stage = gl.where(free_stage == STAGES - 1, 0, free_stage + 1)
            async_copy.wait_group(AHEAD - 1)
            back = _finish(pending)

            hopper.fence_async_shared()
            pending = _multiply(keys.index(stage), queries.index(0), MMA)
            sums = _add_heads(back, back_weights, PADDED_HEADS, SUMS)
            gl.store(
                back_scores + index * PAGE_SIZE,
                gl.where(outside & 1 == 0, sums * key_scales, float("-inf")),
                back_wanted,
            )
            bad_pages += outside & 1
            outside >>= 1
            front = _finish(pending)
        async_copy.wait_group(0)
        queries._keep_alive()
        keys._keep_alive()
        scales._keep_alive()
        count(counters, BAD_PAGES, bad_pages)


@kernel(aligned=ALIGNED, jit=gluon.jit)
def _score_bundles_kernel(
    q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
    cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS: tl.constexpr,
    lengths, capacity, requests, first_row, rows_per_request, table_rows, row_count, skip_up_to, settled,
    scores, scores_stride, scratch_pages, row_starts, counters,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, BUNDLE_ROWS: tl.constexpr,
    MAX_BUNDLES: tl.constexpr, STAGES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    bundles = gl.arange(0, MAX_BUNDLES, layout=gl.BlockedLayout([1], [32], [4], [0]))
    members = gl.arange(0, BUNDLE_ROWS, layout=gl.BlockedLayout([1], [32], [4], [0]))
    inputs = ScoringInputs(
        q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
        cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS,
    )  # fmt: skip
    score_share(
        bundles, members, inputs, lengths, capacity, requests, first_row, rows_per_request, table_rows,
        row_count, skip_up_to, settled, scores, scores_stride, scratch_pages, row_starts, counters,
        _score_pages, HEADS, PADDED_HEADS, STAGES, OFFSET, ARCH,
    )  # fmt: skip
