"""How Hopper's attention brings a tile of keys into shared memory: two halves of latents, and the RoPE part.

Two tiles fill shared memory, which leaves Triton's own pipeline no room to copy one while it
multiplies the other. Here the copies are explicit, and run on across the ends of segments.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from indexfuse.kernels.attention.latents import BLOCK, LATENT_DIM, ROPE_BYTE, ROPE_DIM
from indexfuse.kernels.common import layout
from indexfuse.kernels.common.gluon_names import start_copy

# Every token starts at a multiple of this many elements. Starts are kept in this unit, to say so.
UNIT = tl.constexpr(16)
HALF = tl.constexpr(layout.LATENT_DIM // 2)
OPERAND = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
# Half a warp reads 64 bytes from each of two rows.
_CODES = tl.constexpr(gl.SwizzledSharedLayout(64, 1, 2, [1, 0]))


class Tiles(NamedTuple):
    """Shared memory. A bf16 cache is copied into two stages of `halves`, an FP8 one into `codes`."""

    starts: Any
    halves: Any
    codes: Any
    rope: Any


@gluon.constexpr_function
def rows_layout(warps, width=8):
    return gl.BlockedLayout([1, width], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def columns(WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    return gl.arange(0, WIDTH, layout=gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def allocate_tiles(starts, SCALED: tl.constexpr):
    """`starts` [tiles, keys] is in shared memory, with -1 for a token that is not present."""
    KEYS: tl.constexpr = starts.shape[1]
    return Tiles(
        starts,
        [gl.allocate_shared_memory(gl.bfloat16, (1 if SCALED else 2, KEYS, HALF), OPERAND) for _ in (0, 1)],
        [gl.allocate_shared_memory(gl.uint8, (KEYS, HALF), _CODES) for _ in (0, 1)] if SCALED else (),
        gl.allocate_shared_memory(gl.bfloat16, (2, KEYS, ROPE_DIM), OPERAND),
    )


@gluon.jit
def block_of(halves, INDEX: tl.constexpr):
    return halves[INDEX // 2].slice(INDEX % 2 * BLOCK, BLOCK, 1)


@gluon.jit
def _token_starts(tiles, keys, tile, end, WIDTH: tl.constexpr):
    """For copies of WIDTH elements. A token that is not present, or a tile from `end` on, gives zeros."""
    listed = tiles.starts.index(gl.minimum(tile, tiles.starts.shape[0] - 1))
    starts = listed.load(gl.SliceLayout(1, rows_layout(gl.num_warps(), WIDTH)))[:, None]
    return keys + starts * UNIT, (starts >= 0) & (tile < end)


@gluon.jit
def copy_codes(tiles, keys, tile, end):
    """Start copying a tile of an FP8 cache, and return its scales."""
    starts, present = _token_starts(tiles, keys, tile, end, 8)
    first, is_read = _token_starts(tiles, keys, tile, end, 16)
    for index in gl.static_range(2):
        codes = first + columns(HALF, rows_layout(gl.num_warps(), 16)) + index * HALF
        start_copy(tiles.codes[index], codes, is_read)
    rope = (starts + ROPE_BYTE).to(gl.pointer_type(gl.bfloat16))
    first_scale = (starts + LATENT_DIM).to(gl.pointer_type(gl.float32))
    scales = [gl.load(first_scale + index, present, 0.0) for index in (0, 1, 2, 3)]
    start_copy(tiles.rope.index(tile % 2), rope + columns(ROPE_DIM, rows_layout(gl.num_warps())), present)
    async_copy.commit_group()
    return scales


@gluon.jit
def copy_rope(tiles, keys, tile, end):
    """The first of a bf16 tile's five copies. Returns the source of the others."""
    starts, present = _token_starts(tiles, keys, tile, end, 8)
    rope = starts + LATENT_DIM + columns(ROPE_DIM, rows_layout(gl.num_warps()))
    start_copy(tiles.rope.index(tile % 2), rope, present)
    return starts, present


@gluon.jit
def copy_block(tiles, source, tile, INDEX: tl.constexpr):
    block = source[0] + columns(BLOCK, rows_layout(gl.num_warps())) + INDEX * BLOCK
    start_copy(block_of([half.index(tile % 2) for half in tiles.halves], INDEX), block, source[1])
    if INDEX == 3:
        async_copy.commit_group()


@gluon.jit
def copy_tile(tiles, keys, tile, end, SCALED: tl.constexpr):
    """Start all of its copies, and return its scales."""
    if SCALED:
        scales = copy_codes(tiles, keys, tile, end)
    else:
        source, scales = copy_rope(tiles, keys, tile, end), []
        for index in gl.static_range(4):
            copy_block(tiles, source, tile, index)
    return scales


@gluon.jit
def await_tile(tiles, tile, scales, SCALED: tl.constexpr):
    """The tile's two halves."""
    ROWS: tl.constexpr = rows_layout(gl.num_warps())
    async_copy.wait_group(0)
    halves = [half.index(0 if SCALED else tile % 2) for half in tiles.halves]
    if SCALED:
        for index in gl.static_range(2):
            codes = tiles.codes[index].load(ROWS).to(gl.float8e4nv, bitcast=True)
            own = gl.where(columns(HALF, ROWS) < BLOCK, scales[2 * index], scales[2 * index + 1])
            halves[index].store((codes.to(gl.float32) * own).to(gl.bfloat16))
    # Copies and stores both write through the generic proxy, and the MMA reads through the asynchronous one.
    hopper.fence_async_shared()
    return halves
