"""Rows longer than one tile: list the scores that may win, in order, and select among those.

A sample gives a cut-off that a little more than k scores should pass. Several programs can scan
one row, and the last to finish joins their lists. The cut-off only affects speed: a full list is
reduced to its best k, and a row whose list stays too short is scanned again with no cut-off.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common.primitives import loop_condition
from indexfuse.kernels.score.survivors import GOLDEN
from indexfuse.kernels.select.lists import (
    NO_TIE_END,
    TILE,
    best_listed,
    hand_over,
    join_lists,
    list_range,
    load_tile,
    widened,
)
from indexfuse.kernels.select.radix import NAN_RANK, find_threshold, ranks_of, score_of
from indexfuse.kernels.select.workspace import BINS

SAMPLES = tl.constexpr(4096)
# Neighbours are often alike. Runs of four then mislead too often, and single scores take 1 µs longer.
SAMPLE_RUN = tl.constexpr(2)
# Up to here, one program scans a row sooner than several can hand over.
UNSHARED_TILES = tl.constexpr(2)


@triton.jit
def _sampled_position(index, length):
    runs = index // SAMPLE_RUN
    # The row is cut into equal stretches, in fixed point, and each gives one run from a place of its own.
    jitter = (runs + 1) * GOLDEN % (1 << 14) * (length // SAMPLES) >> 14
    starts = runs * (length // SAMPLES) + runs * (length % SAMPLES) // SAMPLES + jitter
    return starts * SAMPLE_RUN + index % SAMPLE_RUN


@triton.jit
def _sampled_cut_off(scores, length, k, workspace):
    """A score that a little more than k should reach, and the position at which its ties stop counting."""
    index = tl.arange(0, SAMPLES)
    ranks = ranks_of(widened(tl.load(scores + _sampled_position(index, length))), True)
    expected = k.to(tl.float32) * SAMPLES / length.to(tl.float32)
    # Well above the number of winners that the sample should hold, even if each run's scores are equal.
    wanted = (expected + 4.5 * tl.sqrt(expected) + 5).to(tl.int32)
    threshold, surplus, needed, _ = find_threshold(ranks, wanted, wanted // 32, workspace)
    tie_end = tl.full((), NO_TIE_END, tl.int32)
    if (surplus > wanted // 8) & (threshold != NAN_RANK):
        tied = ranks == threshold
        last = tl.max(tl.where(tied & (tl.cumsum(tied.to(tl.int32)) <= needed), index, 0))
        # Keeping every sample's position until here would spill registers.
        tie_end = _sampled_position(last, length) + 1
    return score_of(threshold), tie_end


@triton.jit
def select_long_row(
    scores, length, k, handovers, reports, ticket, part, parts, workspace, SMALL_K: tl.constexpr,
    PADDING: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Whether this program finished the row, its selection, and whether any score is NaN."""
    tiles = tl.cdiv(length, TILE)
    span = tl.where(tiles > UNSHARED_TILES, tl.cdiv(tiles, parts), tiles) * TILE
    start = part * span
    end = tl.minimum(start + span, length)
    selection = tl.arange(0, BINS)
    finishes = start < end
    has_nan = start < 0
    if finishes:
        upcoming = load_tile(scores, start, end, PADDING, ARCH)
        cut_off, tie_end = _sampled_cut_off(scores, length, k, workspace)
        while loop_condition(start < end, disable_licm=True):
            filled, _, has_nan = list_range(
                scores, upcoming, start, end, cut_off, tie_end, start * 0, k, workspace, PADDING, ARCH
            )
            if end - start < length:
                live_parts = tl.cdiv(length, span)
                finishes = hand_over(filled, has_nan, handovers, reports, ticket, part, live_parts, workspace)
                if finishes:
                    filled, has_nan = join_lists(handovers, reports, live_parts, k, workspace, SMALL_K, ARCH)
            start = end
            if finishes:
                selection, saw_nan, enough = best_listed(filled, k, workspace, SMALL_K)
                has_nan |= saw_nan
                if ~enough & ((cut_off > float("-inf")) | (tie_end < NO_TIE_END)):
                    start = 0
                    end = length
                    cut_off = tl.full((), float("-inf"), tl.float32)
                    tie_end = tl.full((), NO_TIE_END, tl.int32)
            upcoming = load_tile(scores, 0, tl.where(start < end, end, 0), PADDING, ARCH)
    return finishes, selection, has_nan
