"""How attention cuts a row's indices into segments of a fixed size, and merges their results in order.

Each segment is attended from a fresh start. One program may take a row's segments in turn, or each
may get its own. The arithmetic is the same, so a row's bytes depend neither on that nor on its batch.
"""

import triton
import triton.language as tl

from indexfuse.kernels.attention.latents import BLOCK, LATENT_DIM
from indexfuse.kernels.common import layout
from indexfuse.kernels.common.launch import kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel

# On an H200, 512 is 15% faster for 64 rows of 16 heads, and takes 1.6 times as long for one row.
SEGMENT = tl.constexpr(256)
# How many indices a program looks at in one go. A kernel is compiled for a number of WINDOWS.
WINDOW = tl.constexpr(2048)
# A segment's result for one head: the weighted sum of latents, the highest score and the sum of weights.
PARTIAL_WIDTH = tl.constexpr(layout.LATENT_DIM + 8)


@triton.jit
def program_share(heads, parts, HEAD_TILE: tl.constexpr):
    """This program's row, part and first head. Programs that read the same keys are neighbours."""
    head_tiles = tl.cdiv(heads, HEAD_TILE)
    row = (tl.program_id(0) // head_tiles // parts).to(tl.int64)
    return row, tl.program_id(0) // head_tiles % parts, tl.program_id(0) % head_tiles * HEAD_TILE


@triton.jit
def raise_highest(highest, candidate):
    """The new highest scores, what to subtract from scores, and the factor for what was summed before."""
    raised = tl.maximum(highest, candidate)
    origin = tl.where(raised == float("-inf"), 0.0, raised)
    return raised, origin, tl.exp2(highest - origin)


@triton.jit
def merge(total, part):
    """Each is (four blocks of sums [128, heads], highest scores, weights). Explicit FMAs fix the rounding."""
    highest, origin, old = raise_highest(total[1], part[1])
    new = tl.exp2(part[1] - origin)
    sums = [tl.fma(total[0][index], old[None, :], part[0][index] * new[None, :]) for index in (0, 1, 2, 3)]
    return sums, highest, tl.fma(total[2], old, part[2] * new)


@triton.jit
def nothing(HEAD_TILE: tl.constexpr):
    sums = [tl.zeros((BLOCK, HEAD_TILE), tl.float32) for _ in (0, 1, 2, 3)]
    return sums, tl.full((HEAD_TILE,), float("-inf"), tl.float32), tl.zeros((HEAD_TILE,), tl.float32)


@triton.jit
def _store_blocks(starts, dims, blocks, is_head):
    for index in tl.static_range(4):
        tl.store(starts[None, :] + dims[:, None] + index * BLOCK, blocks[index], is_head[None, :])


@triton.jit
def store_output(total, dims, row, head, heads, value_scale, out):
    factor = tl.where(total[2] == 0, 0.0, value_scale / total[2])
    blocks = [block * factor[None, :] for block in total[0]]
    _store_blocks(out + (row * heads + head) * LATENT_DIM, dims, blocks, head < heads)


@triton.jit
def store_partial(total, dims, row, part, parts, head, heads, partials):
    starts = partials + ((row * parts + part) * heads + head) * PARTIAL_WIDTH
    _store_blocks(starts, dims, total[0], head < heads)
    tl.store(starts + LATENT_DIM, total[1], head < heads)
    tl.store(starts + LATENT_DIM + 1, total[2], head < heads)


@kernel(aligned=("out", "partials"))
def _merge_kernel(
    partials, parts, heads, value_scale, out, WINDOWS: tl.constexpr, HEAD_TILE: tl.constexpr, ARCH: tl.constexpr
):
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row, _, first_head = program_share(heads, 1, HEAD_TILE)
    head, dims = first_head + tl.arange(0, HEAD_TILE), tl.arange(0, BLOCK)
    total = nothing(HEAD_TILE)
    # Unrolled, all loads are in flight at once. A part that does not exist changes nothing.
    for part in tl.static_range(WINDOWS * WINDOW // SEGMENT):
        starts = partials + ((row * parts + part) * heads + tl.minimum(head, heads - 1)) * PARTIAL_WIDTH
        # Triton 3.9's interpreter would spread a scalar as an integer, which it then refuses as a mask.
        exists = tl.full((HEAD_TILE,), part, tl.int32) < parts
        first = starts[None, :] + dims[:, None]
        sums = [tl.load(first + index * BLOCK, exists[None, :], 0.0) for index in (0, 1, 2, 3)]
        highest = tl.load(starts + LATENT_DIM, exists, float("-inf"))
        total = merge(total, (sums, highest, tl.load(starts + LATENT_DIM + 1, exists, 0.0)))
    store_output(total, dims, row, head, heads, value_scale, out)
