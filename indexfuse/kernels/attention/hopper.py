"""Sparse attention on Hopper, in Gluon, for bf16 and scaled FP8 caches.

An MMA has 64 rows. Those are the keys or dims for a few heads, and the heads where there are many. Either
way a head gets the same bytes, because nothing but the MMAs adds floats across keys.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from indexfuse.kernels.attention.hopper_tiles import (
    HALF,
    OPERAND,
    UNIT,
    allocate_tiles,
    await_tile,
    block_of,
    columns,
    copy_block,
    copy_codes,
    copy_rope,
    copy_tile,
    rows_layout,
)
from indexfuse.kernels.attention.latents import ALIGNED, LATENT_DIM, ROPE_DIM, Paging, locate
from indexfuse.kernels.attention.segments import (
    SEGMENT,
    WINDOW,
    blend,
    partial_starts,
    program_share,
    raise_highest,
    store_weights,
    weigh,
)
from indexfuse.kernels.common.counters import ATTENTION_LAUNCHES, BAD_SLOTS, count, count_launch
from indexfuse.kernels.common.gluon_names import reinterpret, start_copy
from indexfuse.kernels.common.launch import kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel

MMA_ROWS = tl.constexpr(64)
# Weights are at most 1, so that a segment's add up to at most 2^30 of these.
WEIGHT_UNIT = tl.constexpr(SEGMENT.value / 2**30)
# What 64 heads' queries and two tiles leave of shared memory.
LISTED_BITS = tl.constexpr(8 << 13)
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Queries(NamedTuple):
    """In shared memory, each [heads, dims]."""

    halves: Any
    rope: Any


@gluon.constexpr_function
def _shape(heads, others):
    return (heads, others) if heads == MMA_ROWS.value else (others, heads)


@gluon.constexpr_function
def _product(heads, others, warps):
    rows, width = _shape(heads, others)
    down = min(rows // 16, warps)
    return gl.NVMMADistributedLayout([3, 0], [down, warps // down], [16, width * down // warps, 16])


@gluon.jit
def _zeros(HEADS: tl.constexpr, OTHERS: tl.constexpr, TYPE: tl.constexpr):
    """[heads, others] or its transpose, as the MMAs give it."""
    return gl.full(_shape(HEADS, OTHERS), 0, TYPE, _product(HEADS, OTHERS, gl.num_warps()))


@gluon.jit
def _spread(of_heads, like, AXIS: tl.constexpr):
    return gl.expand_dims(gl.convert_layout(of_heads, gl.SliceLayout(AXIS, like.type.layout)), AXIS)


@gluon.jit
def _score(queries, keys, scores, AXIS: tl.constexpr):
    if AXIS == 1:
        scores = hopper.warpgroup_mma(queries, keys.permute((1, 0)), scores, is_async=True)
    else:
        scores = hopper.warpgroup_mma(keys, queries.permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _add_weighted(weights, latents, sums, AXIS: tl.constexpr):
    if AXIS == 1:
        sums = hopper.warpgroup_mma(weights, latents, sums, is_async=True)
    else:
        sums = hopper.warpgroup_mma(latents.permute((1, 0)), weights.permute((1, 0)), sums, is_async=True)
    return sums


@gluon.jit
def _store_by_head(destination, values, AXIS: tl.constexpr):
    values = values.to(gl.bfloat16)
    destination.store(values if AXIS == 1 else gl.permute(values, (1, 0)))


@gluon.jit
def _score_and_copy(
    tiles, queries, halves, rope, zeros, keys, following, end, SCALED: tl.constexpr, AXIS: tl.constexpr
):
    """Start scoring one tile, and copying the `following` one, whose scales it also returns."""
    if SCALED:
        pending = _score(queries.rope, rope, zeros, AXIS)
        for index in gl.static_range(2):
            pending = _score(queries.halves[index], halves[index], pending, AXIS)
        scales = copy_codes(tiles, keys, following, end)
    else:
        # Copies between the MMAs gain 5 to 11% on an H200. With an FP8 cache they lose 3 to 8%.
        source, scales = copy_rope(tiles, keys, following, end), []
        pending = _score(queries.rope, rope, zeros, AXIS)
        for index in gl.static_range(4):
            pending = _score(block_of(queries.halves, index), block_of(halves, index), pending, AXIS)
            copy_block(tiles, source, following, index)
    return pending, scales


@gluon.jit
def _attend_segment(tiles, queries, keys, first, end, scales, scale, SCALED: tl.constexpr, AXIS: tl.constexpr):
    """Tile `first` is being copied, with these `scales`. So is the next segment's first, on return."""
    HEAD_TILE: tl.constexpr = queries.rope.shape[0]
    KEY_TILE: tl.constexpr = tiles.starts.shape[1]
    sums = [_zeros(HEAD_TILE, HALF, gl.float32) for _ in (0, 1)]
    zeros = _zeros(HEAD_TILE, KEY_TILE, gl.float32)
    SCORES: tl.constexpr = zeros.type.layout
    highest = gl.full((HEAD_TILE,), float("-inf"), gl.float32, gl.SliceLayout(AXIS, SCORES))
    weight_sums = zeros
    for tile in range(first, gl.minimum(first + SEGMENT // KEY_TILE, end)):
        halves, rope = await_tile(tiles, tile, scales, SCALED), tiles.rope.index(tile % 2)
        pending, scales = _score_and_copy(
            tiles, queries, halves, rope, zeros, keys, tile + 1, end, SCALED, AXIS
        )
        present = gl.expand_dims(tiles.starts.index(tile).load(gl.SliceLayout(1 - AXIS, SCORES)) >= 0, 1 - AXIS)
        scores = gl.where(present, hopper.warpgroup_mma_wait(0, deps=(pending,)) * scale, float("-inf"))

        highest, origin, old = raise_highest(highest, gl.max(scores, axis=AXIS))
        weights = gl.exp2(scores - gl.expand_dims(origin, AXIS))
        weight_sums = tl.fma(weight_sums, gl.expand_dims(old, AXIS), weights)
        # The RoPE part has been used, and there is no other room.
        rounded = reinterpret(rope, gl.bfloat16, (HEAD_TILE, KEY_TILE), OPERAND)
        _store_by_head(rounded, weights, AXIS)
        hopper.fence_async_shared()
        factor = _spread(old, sums[0], AXIS)
        rescaled = [half * factor for half in sums]
        products = [_add_weighted(rounded, halves[index], rescaled[index], AXIS) for index in (0, 1)]
        sums = [half for half in hopper.warpgroup_mma_wait(0, deps=products)]  # noqa: C416
    # As integers, they add up alike in any layout.
    weight = gl.sum((weight_sums * (1 / WEIGHT_UNIT)).to(gl.int32), axis=AXIS).to(gl.float32) * WEIGHT_UNIT
    return (sums, highest, weight), scales


@gluon.jit
def _unpack(pairs):
    return [each.to(gl.float32, bitcast=True) for each in (pairs << 16, pairs & -0x10000)]


@gluon.jit
def _merge(total, segment, AXIS: tl.constexpr):
    """The total has both halves' means in one word, as bf16: registers have no room for more."""
    highest, weight, kept, added = weigh(total[1], total[2], segment[1], segment[2])
    means, kept, added = _unpack(total[0]), _spread(kept, total[0], AXIS), _spread(added, total[0], AXIS)
    halves = [blend(means[index], kept, segment[0][index], added) for index in (1, 0)]
    pairs = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f", halves, gl.int32, True, 1)
    return pairs, highest, weight


@gluon.jit
def _head_starts(first, head_stride, first_head, heads, HEAD_TILE: tl.constexpr, WIDTH: tl.constexpr):
    """Padding repeats the last head."""
    ROWS: tl.constexpr = rows_layout(gl.num_warps())
    head = gl.minimum(first_head + gl.arange(0, HEAD_TILE, layout=gl.SliceLayout(1, ROWS)), heads - 1)
    return first + head.to(gl.int64)[:, None] * head_stride + columns(WIDTH, ROWS)


@gluon.jit
def _copy_queries(addresses):
    queries = gl.allocate_shared_memory(gl.bfloat16, addresses.shape, OPERAND)
    start_copy(queries, addresses)
    return queries


@gluon.jit
def _store_output(means, value_scale, spare, first, first_head, heads, AXIS: tl.constexpr):
    """Through `spare` shared memory, so that the stores are vectors."""
    HEAD_TILE: tl.constexpr = spare[0].shape[0]
    ROWS: tl.constexpr = rows_layout(gl.num_warps())
    for index in gl.static_range(2):
        _store_by_head(spare[index], means[index] * value_scale, AXIS)
    head = first_head + gl.arange(0, HEAD_TILE, layout=gl.SliceLayout(1, ROWS))[:, None]
    starts = first + head * LATENT_DIM + columns(HALF, ROWS)
    for index in gl.static_range(2):
        gl.store(starts + index * HALF, spare[index].load(ROWS), head < heads)


@gluon.jit
def _store_partial(segment, partials, place, first_head, heads, AXIS: tl.constexpr):
    sums, highest, weight = segment
    SUMS: tl.constexpr = sums[0].type.layout
    head = first_head + gl.arange(0, highest.shape[0], layout=highest.type.layout)
    store_weights(partial_starts(partials, place, head, heads), highest, weight, head < heads)
    head = gl.expand_dims(first_head + gl.arange(0, highest.shape[0], layout=gl.SliceLayout(AXIS, SUMS)), AXIS)
    dims = gl.expand_dims(gl.arange(0, HALF, layout=gl.SliceLayout(1 - AXIS, SUMS)), 1 - AXIS)
    for index in gl.static_range(2):
        gl.store(partial_starts(partials, place, head, heads) + dims + index * HALF, sums[index], head < heads)


@gluon.jit
def _load_tokens(listed, places, k, first, span):
    return gl.load(listed + places, (places >= first) & (places < gl.minimum(first + span, k)), -1)


@gluon.jit
def _find_tokens(
    paging, row, token, page_stride, slot_stride, PAGE_SIZE: tl.constexpr, OFFSET: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    """Where each token starts, or -1, and whether it is in the pool."""
    page, in_page, present = locate(paging, row, token, PAGE_SIZE, ARCH)
    starts = (page.to(OFFSET) * page_stride + in_page.to(OFFSET) * slot_stride) // UNIT
    return gl.where(present, starts, -1), present


@kernel(aligned=ALIGNED, jit=gluon.jit)
def _hopper_attention_kernel(
    q_latent, q_row_stride, q_head_stride, q_rope, rope_row_stride, rope_head_stride, heads,
    keys, key_page_stride, key_slot_stride, pool_pages,
    indices, indices_stride, k, block_table, table_stride, table_rows, table_width, requests,
    scale, value_scale, out, partials, segments, parts, span, counters,
    PAGE_SIZE: tl.constexpr, SCALED: tl.constexpr, KEY_TILE: tl.constexpr, HEAD_TILE: tl.constexpr,
    WINDOWS: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    # Which side of an MMA's result the keys or dims lie along.
    AXIS: tl.constexpr = 1 if HEAD_TILE == MMA_ROWS else 0
    # Shared memory has room for the starts of one list. One of several parts stays within a list.
    LISTED: tl.constexpr = LISTED_BITS // OFFSET.primitive_bitwidth if AXIS == 1 else WINDOW
    LISTS: tl.constexpr = WINDOWS * WINDOW // LISTED
    TILES: tl.constexpr = LISTED // KEY_TILE
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row, part, first_head = program_share(heads, parts, HEAD_TILE)
    list_start = 0 if LISTS == 1 else part * span // LISTED * LISTED
    places = gl.arange(0, LISTED, layout=gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    row_indices = indices + row * indices_stride
    token = _load_tokens(row_indices, list_start + places, k, part * span, span)
    latent = _head_starts(q_latent + row * q_row_stride, q_head_stride, first_head, heads, HEAD_TILE, HALF)
    rope = _head_starts(
        q_rope + row * rope_row_stride, rope_head_stride, first_head, heads, HEAD_TILE, ROPE_DIM
    )
    # The first tile's wait covers these too.
    queries = Queries([_copy_queries(latent + index * HALF) for index in (0, 1)], _copy_queries(rope))
    paging = Paging(block_table, table_stride, table_rows, table_width, requests, pool_pages)
    starts, present = _find_tokens(
        paging, row, token, key_page_stride, key_slot_stride, PAGE_SIZE, OFFSET, ARCH
    )
    listed = gl.allocate_shared_memory(OFFSET, (LISTED,), _PLAIN, starts)
    tiles = allocate_tiles(reinterpret(listed, OFFSET, (TILES, KEY_TILE), _PLAIN), SCALED)
    first_tile = (part * span - list_start) // KEY_TILE

    PER_HEAD: tl.constexpr = gl.SliceLayout(AXIS, _product(HEAD_TILE, KEY_TILE, gl.num_warps()))
    weight = gl.full((HEAD_TILE,), 0.0, gl.float32, PER_HEAD)
    total, missing = (_zeros(HEAD_TILE, HALF, gl.int32), weight + float("-inf"), weight), 0
    for number in range(1 if LISTS == 1 else gl.where(parts == 1, LISTS, 1)):
        if LISTS > 1:  # noqa: SIM102
            if number > 0:
                token = _load_tokens(row_indices, number * LISTED + places, k, part * span, span)
                starts, present = _find_tokens(
                    paging, row, token, key_page_stride, key_slot_stride, PAGE_SIZE, OFFSET, ARCH
                )
                listed.store(starts)
        scales = copy_tile(tiles, keys, first_tile, TILES, SCALED)
        end = gl.max(gl.where(present, places // KEY_TILE + 1, 0), axis=0)
        missing += gl.sum(((token >= 0) & ~present).to(gl.int32), axis=0)
        # A part stores its empty segments too.
        stop = gl.where(parts == 1, end, gl.cdiv(gl.minimum((part + 1) * span, k) - list_start, KEY_TILE))
        for tile in range(first_tile, stop, SEGMENT // KEY_TILE):
            segment, scales = _attend_segment(tiles, queries, keys, tile, end, scales, scale, SCALED, AXIS)
            if parts == 1:
                total = _merge(total, segment, AXIS)
            else:
                place = row * segments + (list_start + tile * KEY_TILE) // SEGMENT
                _store_partial(segment, partials, place, first_head, heads, AXIS)
        async_copy.wait_group(0)

    if parts == 1:
        first = out + row * heads * LATENT_DIM
        _store_output(_unpack(total[0]), value_scale, queries.halves, first, first_head, heads, AXIS)
    count(counters, BAD_SLOTS, gl.where(first_head == 0, missing, 0))
    count_launch(counters, ATTENTION_LAUNCHES)
