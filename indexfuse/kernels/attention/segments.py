"""How attention cuts a row's indices into segments of a fixed size, and merges their results in order.

Each segment is attended from a fresh start. One program may take a row's segments in turn, or several
may store theirs for a second launch. The arithmetic is the same, so a row's bytes depend neither on that
nor on its batch.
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
def weigh(highest, weight, part_highest, part_weight):
    """A total's highest scores and weights with one more part, and the factors that `blend` needs."""
    highest, origin, old = raise_highest(highest, part_highest)
    new, earlier = tl.exp2(part_highest - origin), weight * old
    weight = tl.fma(part_weight, new, earlier)
    # A part without weight must leave every byte as it is.
    is_empty = part_weight == 0
    return highest, weight, tl.where(is_empty, 1.0, earlier / weight), tl.where(is_empty, 0.0, new / weight)


@triton.jit
def blend(means, kept, sums, added):
    """The explicit FMA fixes the rounding."""
    return tl.fma(means, kept, sums * added)


@triton.jit
def merge(total, part, MEANS: tl.constexpr):
    """Each is (four blocks [128, heads], highest scores, weights). A part has sums, and a total means."""
    highest, weight, kept, added = weigh(total[1], total[2], part[1], part[2])
    means = [blend(total[0][index], kept[None, :], part[0][index], added[None, :]) for index in (0, 1, 2, 3)]
    return [block.to(MEANS).to(tl.float32) for block in means], highest, weight


@triton.jit
def nothing(HEAD_TILE: tl.constexpr):
    sums = [tl.zeros((BLOCK, HEAD_TILE), tl.float32) for _ in (0, 1, 2, 3)]
    return sums, tl.full((HEAD_TILE,), float("-inf"), tl.float32), tl.zeros((HEAD_TILE,), tl.float32)


@triton.jit
def store_blocks(starts, blocks, is_head):
    for index in tl.static_range(4):
        tl.store(
            starts[None, :] + tl.arange(0, BLOCK)[:, None] + index * BLOCK, blocks[index], is_head[None, :]
        )


@triton.jit
def store_output(total, row, head, heads, value_scale, out):
    blocks = [block * value_scale for block in total[0]]
    store_blocks(out + (row * heads + head) * LATENT_DIM, blocks, head < heads)


@triton.jit
def partial_starts(partials, segment, head, heads):
    """`segment` counts through all rows."""
    return partials + (segment * heads + head) * PARTIAL_WIDTH


@triton.jit
def store_weights(starts, highest, weight, is_head):
    tl.store(starts + LATENT_DIM, highest, is_head)
    tl.store(starts + LATENT_DIM + 1, weight, is_head)


@kernel(aligned=("out", "partials"))
def _merge_kernel(
    partials, segments, heads, value_scale, out,
    MEANS: tl.constexpr, WINDOWS: tl.constexpr, HEAD_TILE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """MEANS is the type in which the attention's own kernel keeps a total."""
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row, _, first_head = program_share(heads, 1, HEAD_TILE)
    head, dims = first_head + tl.arange(0, HEAD_TILE), tl.arange(0, BLOCK)
    total = nothing(HEAD_TILE)
    # Unrolled, all loads are in flight at once. A segment that does not exist changes nothing.
    for segment in tl.static_range(WINDOWS * WINDOW // SEGMENT):
        starts = partial_starts(partials, row * segments + segment, tl.minimum(head, heads - 1), heads)
        # Triton 3.9's interpreter would spread a scalar as an integer, which it then refuses as a mask.
        exists = tl.full((HEAD_TILE,), segment, tl.int32) < segments
        first = starts[None, :] + dims[:, None]
        sums = [tl.load(first + index * BLOCK, exists[None, :], 0.0) for index in (0, 1, 2, 3)]
        highest = tl.load(starts + LATENT_DIM, exists, float("-inf"))
        total = merge(total, (sums, highest, tl.load(starts + LATENT_DIM + 1, exists, 0.0)), MEANS)
    store_output(total, row, head, heads, value_scale, out)
