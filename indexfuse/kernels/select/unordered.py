"""Exact top-k of a row's survivors, which come in any order, in ascending position."""

import triton
import triton.language as tl

from indexfuse.kernels.common.primitives import count_bits, load_in_place, loop_condition
from indexfuse.kernels.score.survivors import COUNT, FIRST_ENTRY, ROOM
from indexfuse.kernels.select.radix import (
    NAN_RANK,
    count_before,
    find_threshold,
    flags_before,
    ranks_of,
    stripe_indices,
    thread_indices,
)
from indexfuse.kernels.select.workspace import (
    BINS,
    LISTED_POSITIONS,
    LISTED_SCORES,
    fresh_zero,
    read_cells,
    set_bits,
    write_cells,
)

_BIN_BITS = tl.constexpr(11)
_WORD_BITS = tl.constexpr(5)


@triton.jit
def _list_winners(entries, size, k, workspace, RUN: tl.constexpr, ARCH: tl.constexpr):
    """List the k best positions, in any order. Returns how many of the scores are numbers."""
    thread = thread_indices()[None, None, :, :] + fresh_zero(workspace)
    constant = (tl.arange(0, 4)[:, None] * RUN + tl.arange(0, RUN)[None, :])[:, :, None, None] * thread.numel
    own_entries = entries + 2 * thread
    # Where there is no entry, the bits are NaN's.
    bits = load_in_place(own_entries + 2 * constant, constant < size - thread, -1, ARCH)
    ranks = ranks_of(bits.to(tl.float32, bitcast=True), True)
    threshold, surplus, _, nans = find_threshold(ranks, k, 0, workspace)
    may_win = (ranks <= threshold) & (ranks != NAN_RANK)
    positions = load_in_place(own_entries + (2 * constant + 1), may_win, 0, ARCH)
    if (surplus > 0) & (threshold != NAN_RANK):
        # Tied scores go to the lower position.
        others = tl.where(ranks < threshold, 0, NAN_RANK)
        ranks = tl.where(ranks == threshold, positions.to(tl.uint32) + 1, others)
        threshold, _, _, _ = find_threshold(ranks, k, 0, workspace)
    wins = (ranks <= threshold) & (ranks != NAN_RANK)
    write_cells(workspace, LISTED_POSITIONS + flags_before(wins, workspace), positions, wins)
    tl.debug_barrier()
    return RUN * BINS - nans


@triton.jit
def _in_order(length, k, workspace, ARCH: tl.constexpr):
    """The k listed positions, which are distinct and below `length`, ascending.

    They start in 2048 bins. Each round marks their next five bits in their bin's word, and the
    count of marks before its own is a position's next bin. The last round's bins are the places.
    """
    cells = stripe_indices(workspace)
    # Spare threads repeat a position, which changes no mark.
    positions = read_cells(workspace, LISTED_POSITIONS + tl.minimum(cells, k - 1))
    shift = tl.full((), _WORD_BITS, tl.int32)
    while (length - 1) >> shift >> _BIN_BITS > 0:
        shift += _WORD_BITS
    bins = positions >> shift
    while loop_condition(shift > 0, disable_licm=True):
        shift -= _WORD_BITS
        marks = 1 << ((positions >> shift) & 31)
        write_cells(workspace, cells, 0, cells >= 0)
        tl.debug_barrier()
        set_bits(workspace, bins, marks)
        tl.debug_barrier()
        in_bin = count_bits(read_cells(workspace, bins) & (marks - 1), ARCH)
        sizes = count_bits(read_cells(workspace, cells), ARCH)
        write_cells(workspace, LISTED_SCORES + cells, count_before(sizes, workspace), cells >= 0)
        tl.debug_barrier()
        bins = read_cells(workspace, LISTED_SCORES + bins) + in_bin
    write_cells(workspace, bins, positions, cells >= 0)
    tl.debug_barrier()
    return read_cells(workspace, fresh_zero(workspace) + tl.arange(0, BINS))


@triton.jit
def select_survivors(row_scores, length, k, workspace, ARCH: tl.constexpr):
    """Whether the list holds the row's best k, those and then -1 up to 2048, and whether any score is NaN."""
    cells = row_scores.to(tl.pointer_type(tl.int32))
    size, entries = tl.load(cells + COUNT), cells + FIRST_ENTRY
    numbers = size * 0
    if size <= 2 * BINS:
        numbers = _list_winners(entries, size, k, workspace, 2, ARCH)
    elif size <= ROOM:
        numbers = _list_winners(entries, size, k, workspace, 4, ARCH)
    selection = tl.arange(0, BINS)
    if numbers >= k:
        selection = _in_order(length, k, workspace, ARCH)
    return numbers >= k, tl.where(tl.arange(0, BINS) < k, selection, -1), numbers < size
