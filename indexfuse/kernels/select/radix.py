"""Exact top-k of one tile of scores that sits in registers.

Scores become unsigned ranks, 0 the best. Up to three histograms, of 11, 11 and 10 bits, find the
k-th rank. A prefix sum then gives each winner its place, which also sends ties to the lower
index. Atomics only count, so thread timing cannot reach the result.

A tile is [4 stripes, run, WARPS, LANES]: in each stripe, a thread holds a run of neighbours.
Shapes end in [WARPS, LANES] so that Triton maps them onto threads as written.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common.primitives import loop_condition
from indexfuse.kernels.select.workspace import (
    BINS,
    MAILBOX,
    WARP_TOTALS,
    fresh_zero,
    increment_cells,
    read_cells,
    write_cells,
)

WARPS = tl.constexpr(16)
LANES = tl.constexpr(32)
NAN_RANK = tl.constexpr(0xFFFFFFFF)


@triton.jit
def thread_indices():
    return tl.arange(0, WARPS)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def stripe_indices(workspace):
    """0 to 2047, as [4, WARPS, LANES]."""
    return (thread_indices() + fresh_zero(workspace))[None, :, :] + tl.arange(0, 4)[:, None, None] * (
        WARPS * LANES
    )


@triton.jit
def _tile_parts(RUN: tl.constexpr):
    stripes = tl.arange(0, 4)[:, None, None, None] * (WARPS * LANES * RUN)
    return thread_indices()[None, None, :, :] * RUN, stripes + tl.arange(0, RUN)[None, :, None, None]


@triton.jit
def tile_indices(first, RUN: tl.constexpr):
    of_thread, constant = _tile_parts(RUN)
    return (first + of_thread) + constant


@triton.jit
def tile_mask(size, RUN: tl.constexpr):
    of_thread, constant = _tile_parts(RUN)
    return constant < size - of_thread


@triton.jit
def ranks_of(scores, present):
    """Unsigned integers that sort against the scores. -0.0 equals 0.0, and NaN and padding are last."""
    bits = (0.0 - scores).to(tl.int32, bitcast=True)
    return tl.where(present & (scores == scores), bits ^ ((bits >> 31) | -0x80000000), -1).to(
        tl.uint32, bitcast=True
    )


@triton.jit
def score_of(rank):
    """The lowest score that has this rank or a better one."""
    bits = rank.to(tl.int32, bitcast=True)
    # No score has the rank just ahead of zero's, which would come out as zero again.
    bits -= (bits == 0x7FFFFFFF).to(tl.int32)
    return -(bits ^ ((~bits >> 31) | -0x80000000)).to(tl.float32, bitcast=True)


@triton.jit
def _scan_warps(values, workspace, FIRST_CELL: tl.constexpr):
    inclusive = tl.cumsum(values, axis=1)
    write_cells(
        workspace, FIRST_CELL + thread_indices() // LANES, inclusive, thread_indices() % LANES == LANES - 1
    )
    return inclusive - values


@triton.jit
def _add_earlier_warps(in_warp, workspace, FIRST_CELL: tl.constexpr):
    warp, lane = thread_indices() // LANES, thread_indices() % LANES
    totals = read_cells(workspace, FIRST_CELL + lane % WARPS)
    earlier = tl.sum(tl.where(lane < warp, totals, 0), axis=1, keep_dims=True)
    return in_warp + earlier, tl.sum(tl.where(lane < WARPS, totals, 0), axis=1, keep_dims=True)


@triton.jit
def count_before(counts, workspace):
    """The exclusive prefix sum of [4, WARPS, LANES] counts.

    Two stripes share each integer, so a stripe's sum must be below 2^15. This takes one barrier,
    and needs another before it is called again.
    """
    stripe = tl.arange(0, 4)[:, None, None]
    shifts = stripe % 2 * 16
    front = _scan_warps(tl.sum(tl.where(stripe < 2, counts << shifts, 0), axis=0), workspace, WARP_TOTALS)
    back = _scan_warps(
        tl.sum(tl.where(stripe < 2, 0, counts << shifts), axis=0), workspace, WARP_TOTALS + WARPS
    )
    tl.debug_barrier()
    front, front_totals = _add_earlier_warps(front, workspace, WARP_TOTALS)
    back, back_totals = _add_earlier_warps(back, workspace, WARP_TOTALS + WARPS)
    pairs = tl.where(stripe < 2, (front + (front_totals << 16))[None], (back + (back_totals << 16))[None])
    front_total = (front_totals & 0xFFFF) + (front_totals >> 16)
    return ((pairs >> shifts) & 0xFFFF) + tl.where(stripe < 2, 0, front_total[None])


@triton.jit
def counted_total(workspace):
    """The sum of all counts in the last `count_before`."""
    pairs = read_cells(workspace, WARP_TOTALS + tl.arange(0, 2 * WARPS))
    return tl.sum((pairs & 0xFFFF) + (pairs >> 16))


@triton.jit
def find_threshold(ranks, k, slack, workspace):
    """A rank that at least k ranks do not exceed, and how many more than k that is, up to 511.

    The surplus is above `slack` only if that many ranks equal the threshold. Also returns how
    many of those equal ranks are among the first k, and how many ranks are NaN's.
    """
    bins = stripe_indices(workspace)
    write_cells(workspace, bins, 0, bins >= 0)
    tl.debug_barrier()
    lowest = tl.zeros((), tl.uint32)
    width = tl.full((), NAN_RANK, tl.uint32)
    shift = tl.full((), 21, tl.uint32)
    needed = k
    surplus = slack + 1
    nans = 0
    while loop_condition((surplus > slack) & (width > 0), disable_licm=True):
        # Ranks that are already decided go to a spare cell. A masked atomic would be a branch.
        increment_cells(workspace, tl.minimum((ranks - lowest) >> shift, BINS).to(tl.int32))
        tl.debug_barrier()
        sizes = read_cells(workspace, bins)
        # Even -inf ranks before the first histogram's last bin.
        nans = tl.where(shift == 21, read_cells(workspace, BINS - 1), nans)
        before = count_before(sizes, workspace)
        write_cells(workspace, bins, 0, bins >= 0)
        beyond = before + sizes - needed
        facts = bins | (before << 11) | (tl.minimum(beyond, 511) << 22)
        write_cells(workspace, MAILBOX, facts, (before < needed) & (beyond >= 0))
        tl.debug_barrier()
        found = read_cells(workspace, MAILBOX)
        lowest += (found & (BINS - 1)).to(tl.uint32) << shift
        needed -= (found >> 11) & (BINS - 1)
        surplus = found >> 22
        width = (tl.full((), 1, tl.uint32) << shift) - 1
        shift = tl.where(shift == 21, 10, 0).to(tl.uint32)
    return lowest + width, surplus, needed, nans


@triton.jit
def flags_before(flags, workspace):
    flags = flags.to(tl.int32)
    return count_before(tl.sum(flags, axis=1), workspace)[:, None, :, :] + tl.cumsum(flags, axis=1) - flags


@triton.jit
def best_of_tile(scores, size, k, workspace):
    """The ascending indices of the k best among a tile's first `size` scores: the first k of 2048.

    Also returns the threshold that a later score must reach to join them, whether any score is
    NaN, and whether the k best are all numbers.
    """
    RUN: tl.constexpr = scores.shape[1]
    ranks = ranks_of(scores, tile_mask(size, RUN))
    threshold, surplus, needed, nans = find_threshold(ranks, k, 0, workspace)
    if surplus > 0:
        # Move the first of the tied ranks ahead of the others.
        tied = ranks == threshold
        ranks -= (tied & (flags_before(tied, workspace) < needed)).to(tl.uint32)
        threshold -= 1
        tl.debug_barrier()
    wins = ranks <= threshold
    write_cells(workspace, flags_before(wins, workspace), tile_indices(fresh_zero(workspace), RUN), wins)
    tl.debug_barrier()
    numbers = scores.numel - nans
    return (
        read_cells(workspace, fresh_zero(workspace) + tl.arange(0, BINS)),
        threshold,
        numbers < size,
        numbers >= k,
    )
