"""What one warpgroup of Hopper's scorer does with each page, for up to eight rows.

Adding up the heads costs about as much as the MMA. So they are cut in two. The first half is added up beside
the second's MMA, which Triton cannot say, and the second beside another warpgroup's. The MMA's columns
are ordered so that a lane gets all four of a row's shares (see `heads`), and exchanges nothing with others.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.gluon_names import start_copy, sync_warps
from indexfuse.kernels.common.primitives import keep_order
from indexfuse.kernels.score.heads import lane_shares
from indexfuse.kernels.score.schedule import SURVIVORS
from indexfuse.kernels.score.signals import EMPTIED, FILLED, await_signal, signal
from indexfuse.kernels.score.survivors import claim_entries, load_gate, no_claims, write_entries

HEAD_DIM = tl.constexpr(layout.HEAD_DIM)
PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)

# Pages that are copied and signalled together. One or two at a time were no faster on an H100.
BATCH = tl.constexpr(4)
COPY = tl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _columns(
    first_row, last_row, HALF: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Each column's row and head, and whether the model has that head. Half h has the shares h and h + 2."""
    ROWS: tl.constexpr = 2 * WIDTH // PADDED_HEADS
    columns = gl.arange(0, WIDTH, layout=LAYOUT)
    chain = columns // PADDED_HEADS * 4 + columns // 2 % 4
    head = columns % PADDED_HEADS // 8 * 8 + (HALF + chain // ROWS * 2) * 2 + columns % 2
    row = gl.minimum(first_row + chain % ROWS, last_row)
    return row.to(OFFSET), gl.minimum(head, HEADS - 1).to(OFFSET), head < HEADS


@gluon.jit
def _load_half(
    inputs, queries, first_row, last_row, HALF: tl.constexpr, MMA: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Start copying one half's queries, and return half of each head's weight."""
    WIDTH: tl.constexpr = queries.shape[0]
    row, head, _ = _columns(
        first_row, last_row, HALF, WIDTH, gl.SliceLayout(1, COPY), HEADS, PADDED_HEADS, OFFSET
    )
    dims = gl.arange(0, HEAD_DIM, layout=gl.SliceLayout(0, COPY))
    offsets = (row * inputs.q_row_stride + head * inputs.q_head_stride)[:, None] + dims[None, :]
    start_copy(queries, inputs.q_fp8.to(gl.pointer_type(gl.float8e4nv)) + offsets)
    row, head, real = _columns(
        first_row, last_row, HALF, WIDTH, gl.SliceLayout(0, MMA), HEADS, PADDED_HEADS, OFFSET
    )
    return gl.where(real, 0.5 * gl.load(inputs.weights + row * inputs.weights_stride + head), 0.0)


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


@gluon.jit
def _computed_here(values):
    """LLVM would put off a computation until its result is used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, is_pure=False, pack=1)


@gluon.constexpr_function
def _sums_layout(rows):
    """For [key, row]. With two rows, two lanes have each sum."""
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], [0, 4]][: 1 + rows // 8],
        lane_bases=[[0, 1], [0, 2 % rows], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[layout.PAGE_SIZE, rows],
    )


@gluon.jit
def _add_half(dots, half_weights, PADDED_HEADS: tl.constexpr):
    ROWS: tl.constexpr = 2 * dots.shape[1] // PADDED_HEADS
    shares = gl.reshape(lane_shares(dots, half_weights, PADDED_HEADS), (PAGE_SIZE, 2, ROWS))
    return gl.convert_layout(gl.sum(shares, axis=1), _sums_layout(ROWS), assert_trivial=True)


@gluon.jit
def score_ring(
    inputs, ring, all_queries, turn, GROUP: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr,
    WRITES: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Score the turn's pages as they arrive in `ring`, for this warpgroup's part of the bundle."""
    STAGES: tl.constexpr = ring.keys.shape[0]
    WIDTH: tl.constexpr = all_queries.shape[1]
    ROWS: tl.constexpr = 2 * WIDTH // PADDED_HEADS
    SUMS: tl.constexpr = _sums_layout(ROWS)
    PAIRED: tl.constexpr = ROWS > 2
    MMA: tl.constexpr = gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, WIDTH, 32]
    )
    front_queries, back_queries = all_queries.index(2 * GROUP), all_queries.index(2 * GROUP + 1)
    first_row, last_row = turn.first_row + GROUP * ROWS, turn.last_row
    front_weights = _load_half(inputs, front_queries, first_row, last_row, 0, MMA, HEADS, PADDED_HEADS, OFFSET)
    back_weights = _load_half(inputs, back_queries, first_row, last_row, 1, MMA, HEADS, PADDED_HEADS, OFFSET)
    async_copy.commit_group()

    in_page = gl.arange(0, PAGE_SIZE, layout=gl.SliceLayout(1, SUMS))[:, None]
    members = GROUP * ROWS + gl.arange(0, ROWS, layout=gl.SliceLayout(0, SUMS))[None, :]
    row_scores, wanted = turn.destination + members * turn.row_stride, (turn.wanted_rows >> members) & 1 == 1
    if WRITES == SURVIVORS:
        gate, claims = load_gate(row_scores, wanted), no_claims(gl.zeros((PAGE_SIZE, ROWS), gl.int32, SUMS))

    async_copy.wait_group(0)
    # The copies write through the generic proxy, and the MMA reads through the asynchronous one.
    hopper.fence_async_shared()
    sync_warps()
    await_signal(ring.signals + FILLED, gl.to_tensor(0), STAGES // BATCH)

    # No MMA stays in flight across iterations: ptxas would then serialise them all.
    for step in range(turn.pages):
        stage, first_key = step & (STAGES - 1), (turn.first_page + step) * PAGE_SIZE
        front = _multiply(ring.keys.index(stage), front_queries, MMA)
        back = _multiply(ring.keys.index(stage), back_queries, MMA)
        # After the last page comes a spare one. That costs less than a branch.
        await_signal(ring.signals + FILLED, (step + 1) // BATCH, STAGES // BATCH)
        key_scales = ring.scales.index(stage).load(gl.SliceLayout(1, SUMS))[:, None]
        in_pool = ring.in_pool.index(stage).load(gl.SliceLayout(1, SUMS))[:, None] != 0
        front = hopper.warpgroup_mma_wait(1, deps=(front,))
        sums = _computed_here(_add_half(front, front_weights, PADDED_HEADS))
        back = _finish(back)
        signal(ring.signals + EMPTIED, step // BATCH, STAGES // BATCH)
        sums += _add_half(back, back_weights, PADDED_HEADS)
        scores = gl.where(in_pool, sums * key_scales, float("-inf"))
        if WRITES == SURVIVORS:
            write_entries(gate, claims, first_key - PAGE_SIZE + in_page, 90, PAIRED)
            claims = claim_entries(gate, scores, first_key, in_page, PAIRED)
        else:
            gl.store(row_scores + in_page + first_key, scores, wanted)
    if WRITES == SURVIVORS:
        write_entries(gate, claims, (turn.first_page + turn.pages - 1) * PAGE_SIZE + in_page, 90, PAIRED)
