"""Sparse attention on Hopper, in Gluon, for bf16 and scaled FP8 caches.

Two tiles of keys fill shared memory, which leaves Triton's own pipeline no room to copy one while it
multiplies the other. Here the copies are explicit, and run on across the ends of segments.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from indexfuse.kernels.attention.latents import ALIGNED, BLOCK, LATENT_DIM, ROPE_BYTE, ROPE_DIM, Paging, locate
from indexfuse.kernels.attention.segments import (
    SEGMENT,
    WINDOW,
    merge,
    program_share,
    raise_highest,
    store_output,
    store_partial,
)
from indexfuse.kernels.common.counters import ATTENTION_LAUNCHES, BAD_SLOTS, count, count_launch
from indexfuse.kernels.common.gluon_names import reinterpret, start_copy
from indexfuse.kernels.common.launch import kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel

# Every token starts at a multiple of this many elements. Starts are kept in this unit, to say so.
UNIT = tl.constexpr(16)
_OPERAND = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
# Half a warp reads 64 bytes from each of two rows.
_CODES = tl.constexpr(gl.SwizzledSharedLayout(64, 1, 2, [1, 0]))
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Buffers(NamedTuple):
    """Shared memory. A bf16 cache is copied into two stages of `blocks`, an FP8 one into `codes`."""

    starts: Any
    blocks: Any
    codes: Any
    rope: Any
    queries: Any
    q_rope: Any
    weights: Any


@gluon.constexpr_function
def _rows(warps, width=8):
    return gl.BlockedLayout([1, width], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _product(warps_down, warps_across, columns):
    return gl.NVMMADistributedLayout([3, 0], [warps_down, warps_across], [16, columns // warps_across, 16])


@gluon.jit
def _columns(WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    return gl.arange(0, WIDTH, layout=gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _token_starts(buffers, keys, tile, wanted, LAYOUT: tl.constexpr):
    starts = buffers.starts.index(tile).load(gl.SliceLayout(1, LAYOUT))[:, None]
    return keys + starts * UNIT, (starts >= 0) & wanted


@gluon.jit
def _copy_tile(buffers, keys, tile, end, SCALED: tl.constexpr):
    """Start copying a tile, and return its scales. A token that is not present gives zeros."""
    ROWS: tl.constexpr = _rows(gl.num_warps())
    listed, stage = gl.minimum(tile, buffers.starts.shape[0] - 1), tile % 2
    starts, present = _token_starts(buffers, keys, listed, tile < end, ROWS)
    if SCALED:
        BYTES: tl.constexpr = _rows(gl.num_warps(), 16)
        first, is_read = _token_starts(buffers, keys, listed, tile < end, BYTES)
        for index in gl.static_range(4):
            start_copy(buffers.codes[index], first + _columns(BLOCK, BYTES) + index * BLOCK, is_read)
        rope = (starts + ROPE_BYTE).to(gl.pointer_type(gl.bfloat16))
        first_scale = (starts + LATENT_DIM).to(gl.pointer_type(gl.float32))
        scales = [gl.load(first_scale + index, present, 0.0) for index in (0, 1, 2, 3)]
    else:
        for index in gl.static_range(4):
            block = starts + _columns(BLOCK, ROWS) + index * BLOCK
            start_copy(buffers.blocks[index].index(stage), block, present)
        rope, scales = starts + LATENT_DIM, []
    start_copy(buffers.rope.index(stage), rope + _columns(ROPE_DIM, ROWS), present)
    async_copy.commit_group()
    return scales


@gluon.jit
def _await_tile(buffers, tile, scales, SCALED: tl.constexpr):
    """The tile's four blocks, as bf16 in shared memory."""
    async_copy.wait_group(0)
    blocks = [block.index(0 if SCALED else tile % 2) for block in buffers.blocks]
    if SCALED:
        for index in gl.static_range(4):
            codes = buffers.codes[index].load(_rows(gl.num_warps())).to(gl.float8e4nv, bitcast=True)
            blocks[index].store((codes.to(gl.float32) * scales[index]).to(gl.bfloat16))
    # Copies and stores both write through the generic proxy, and the MMA reads through the asynchronous one.
    hopper.fence_async_shared()
    return blocks


@gluon.jit
def _load_queries(first, head_stride, first_head, heads, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr):
    ROWS: tl.constexpr = _rows(gl.num_warps())
    # Padding repeats the last head.
    head = gl.minimum(first_head + gl.arange(0, HEAD_TILE, layout=gl.SliceLayout(1, ROWS)), heads - 1)
    return gl.load(first + head.to(gl.int64)[:, None] * head_stride + _columns(WIDTH, ROWS))


@gluon.jit
def _in_shared(values):
    return gl.allocate_shared_memory(gl.bfloat16, values.shape, _OPERAND, values)


@gluon.jit
def _nothing(HEAD_TILE: tl.constexpr, SUMS: tl.constexpr):
    sums = [gl.full((BLOCK, HEAD_TILE), 0.0, gl.float32, SUMS) for _ in (0, 1, 2, 3)]
    zeros = gl.full((HEAD_TILE,), 0.0, gl.float32, gl.SliceLayout(0, SUMS))
    return sums, zeros + float("-inf"), zeros


@gluon.jit
def _attend_segment(buffers, keys, first, end, scales, scale, SCALED: tl.constexpr, SUMS: tl.constexpr):
    """Tile `first` is being copied, with these `scales`. So is the next segment's first, on return."""
    HEAD_TILE: tl.constexpr = buffers.weights.shape[0]
    KEY_TILE: tl.constexpr = buffers.weights.shape[1]
    SCORES: tl.constexpr = _product(4, gl.num_warps() // 4, HEAD_TILE)
    sums = _nothing(HEAD_TILE, SUMS)[0]
    highest = gl.full((HEAD_TILE,), float("-inf"), gl.float32, gl.SliceLayout(0, SCORES))
    zeros = gl.full((KEY_TILE, HEAD_TILE), 0.0, gl.float32, SCORES)
    weight_sums = zeros
    for tile in range(first, gl.minimum(first + SEGMENT // KEY_TILE, end)):
        blocks = _await_tile(buffers, tile, scales, SCALED)
        rope = buffers.rope.index(tile % 2)
        pending = hopper.warpgroup_mma(rope, buffers.q_rope.permute((1, 0)), zeros, is_async=True)
        for index in gl.static_range(4):
            queries = buffers.queries[index].permute((1, 0))
            pending = hopper.warpgroup_mma(blocks[index], queries, pending, is_async=True)
        scales = _copy_tile(buffers, keys, tile + 1, end, SCALED)
        present = _token_starts(buffers, keys, tile, True, SCORES)[1]
        scores = gl.where(present, hopper.warpgroup_mma_wait(0, deps=(pending,)) * scale, float("-inf"))

        highest, origin, old = raise_highest(highest, gl.max(scores, axis=0))
        weights = gl.exp2(scores - origin[None, :])
        weight_sums = tl.fma(weight_sums, old[None, :], weights)
        buffers.weights.store(gl.permute(weights.to(gl.bfloat16), (1, 0)))
        hopper.fence_async_shared()
        factor = gl.convert_layout(old, gl.SliceLayout(0, SUMS))[None, :]
        rescaled, rounded = [block * factor for block in sums], buffers.weights.permute((1, 0))
        products = [
            hopper.warpgroup_mma(blocks[index].permute((1, 0)), rounded, rescaled[index], is_async=True)
            for index in (0, 1, 2, 3)
        ]
        sums = [block for block in hopper.warpgroup_mma_wait(0, deps=products)]  # noqa: C416
    per_head = [gl.convert_layout(x, gl.SliceLayout(0, SUMS)) for x in (highest, gl.sum(weight_sums, axis=0))]
    return (sums, per_head[0], per_head[1]), scales


@gluon.jit
def _load_tokens(listed, places, k, part, parts):
    return gl.load(listed + places, (places < k) & ((parts == 1) | (places // SEGMENT == part)), -1)


@gluon.jit
def _find_tokens(
    paging,
    row,
    token,
    page_stride,
    slot_stride,
    PAGE_SIZE: tl.constexpr,
    OFFSET: tl.constexpr,
    ARCH: tl.constexpr,
):
    """Where each token starts, or -1, and whether it is in the pool."""
    page, in_page, present = locate(paging, row, token, PAGE_SIZE, ARCH)
    starts = (page.to(OFFSET) * page_stride + in_page.to(OFFSET) * slot_stride) // UNIT
    return gl.where(present, starts, -1), present


@kernel(aligned=ALIGNED, jit=gluon.jit)
def _hopper_attention_kernel(
    q_latent, q_row_stride, q_head_stride, q_rope, rope_row_stride, rope_head_stride, heads,
    keys, key_page_stride, key_slot_stride, pool_pages,
    indices, indices_stride, k, block_table, table_stride, table_rows, table_width, requests,
    scale, value_scale, out, partials, parts, counters,
    PAGE_SIZE: tl.constexpr, SCALED: tl.constexpr, KEY_TILE: tl.constexpr, HEAD_TILE: tl.constexpr,
    WINDOWS: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    SUMS: tl.constexpr = _product(gl.num_warps(), 1, HEAD_TILE)
    LISTED: tl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    TILES: tl.constexpr = WINDOW // KEY_TILE
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row, part, first_head = program_share(heads, parts, HEAD_TILE)
    # Shared memory has room for one window's starts. A part stays in the window of its segment.
    window_start = 0 if WINDOWS == 1 else part * SEGMENT // WINDOW * WINDOW
    places, row_indices = gl.arange(0, WINDOW, layout=LISTED), indices + row * indices_stride
    token = _load_tokens(row_indices, window_start + places, k, part, parts)
    first = q_latent + row * q_row_stride
    queries = [
        _load_queries(first + index * BLOCK, q_head_stride, first_head, heads, BLOCK, HEAD_TILE)
        for index in (0, 1, 2, 3)
    ]
    rope = _load_queries(
        q_rope + row * rope_row_stride, rope_head_stride, first_head, heads, ROPE_DIM, HEAD_TILE
    )
    paging = Paging(block_table, table_stride, table_rows, table_width, requests, pool_pages)
    starts, present = _find_tokens(
        paging, row, token, key_page_stride, key_slot_stride, PAGE_SIZE, OFFSET, ARCH
    )
    listed = gl.allocate_shared_memory(OFFSET, (WINDOW,), _PLAIN, starts)
    buffers = Buffers(
        reinterpret(listed, OFFSET, (TILES, KEY_TILE), _PLAIN),
        [
            gl.allocate_shared_memory(gl.bfloat16, (1 if SCALED else 2, KEY_TILE, BLOCK), _OPERAND)
            for _ in (0, 1, 2, 3)
        ],
        [gl.allocate_shared_memory(gl.uint8, (KEY_TILE, BLOCK), _CODES) for _ in (0, 1, 2, 3)]
        if SCALED
        else (),
        gl.allocate_shared_memory(gl.bfloat16, (2, KEY_TILE, ROPE_DIM), _OPERAND),
        [_in_shared(block) for block in queries],
        _in_shared(rope),
        gl.allocate_shared_memory(gl.bfloat16, (HEAD_TILE, KEY_TILE), _OPERAND),
    )
    hopper.fence_async_shared()
    first_tile = part * (SEGMENT // KEY_TILE) - window_start // KEY_TILE

    total, missing = _nothing(HEAD_TILE, SUMS), 0
    for window in range(1 if WINDOWS == 1 else gl.where(parts == 1, WINDOWS, 1)):
        if WINDOWS > 1:  # noqa: SIM102
            if window > 0:
                token = _load_tokens(row_indices, window * WINDOW + places, k, part, parts)
                starts, present = _find_tokens(
                    paging, row, token, key_page_stride, key_slot_stride, PAGE_SIZE, OFFSET, ARCH
                )
                listed.store(starts)
        scales = _copy_tile(buffers, keys, first_tile, TILES, SCALED)
        end = gl.max(gl.where(present, places // KEY_TILE + 1, 0), axis=0)
        missing += gl.sum(((token >= 0) & ~present).to(gl.int32), axis=0)
        for tile in range(first_tile, end, SEGMENT // KEY_TILE):
            segment, scales = _attend_segment(buffers, keys, tile, end, scales, scale, SCALED, SUMS)
            total = merge(total, segment)
        async_copy.wait_group(0)

    dims = gl.arange(0, BLOCK, layout=gl.SliceLayout(1, SUMS))
    head = first_head + gl.arange(0, HEAD_TILE, layout=gl.SliceLayout(0, SUMS))
    if parts == 1:
        store_output(total, dims, row, head, heads, value_scale, out)
    else:
        store_partial(total, dims, row, part, parts, head, heads, partials)
    count(counters, BAD_SLOTS, gl.where(first_head == 0, missing, 0))
    count_launch(counters, ATTENTION_LAUNCHES)
