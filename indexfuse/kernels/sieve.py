"""Rows longer than one tile: mark the scores that may win, one bit each, and select among those.

A sample gives a cut-off that a little more than k scores should pass. Several programs can mark
one row, and the last to finish selects. The cut-off only affects speed: too many marks take more
rounds, and too few make every score a candidate.
"""

import triton
import triton.language as tl

from indexfuse.kernels.primitives import device_range, load_in_place, loop_condition
from indexfuse.kernels.radix import (
    best_of_tile,
    count_before,
    counted_total,
    find_threshold,
    ranks_of,
    score_of,
    stripe_indices,
    tile_indices,
)
from indexfuse.kernels.workspace import BINS, LIST_ENTRIES, append_set_bits, list_cells, read_cells, write_cells

TILE = tl.constexpr(8192)
RUN = tl.constexpr(4)
WORD_BITS = tl.constexpr(32)
SAMPLES = tl.constexpr(4096)
WORDS_PER_STEP = tl.constexpr(2048)
# Up to here, one program marks a row sooner than several can hand over.
UNSHARED_TILES = tl.constexpr(4)


@triton.jit
def load_tile(scores, start, end, PADDING: tl.constexpr):
    """Rows are readable up to a multiple of PADDING, which lets loads be vectors."""
    positions = start + tl.arange(0, TILE)
    return tl.load(scores + positions, mask=positions < tl.cdiv(end, PADDING) * PADDING, other=0.0)


@triton.jit
def _cut_off(scores, length, k, workspace):
    runs = tl.arange(0, SAMPLES // RUN)[:, None]
    # In fixed point, the runs spread over the whole row whatever its length.
    whole, fraction = length // SAMPLES, length % SAMPLES
    starts = (runs * whole + runs * fraction // SAMPLES) * RUN
    sample = tl.load(scores + starts + tl.arange(0, RUN)[None, :])
    expected = k.to(tl.float32) * SAMPLES / length.to(tl.float32)
    # Five standard deviations above the number of winners that the sample should hold.
    wanted = (expected + 5 * tl.sqrt(expected) + 6).to(tl.int32)
    threshold, _, _, _ = find_threshold(ranks_of(sample, True), wanted, wanted // 16, workspace)
    return score_of(threshold)


@triton.jit
def mark_row(scores, length, k, marks, ticket, part, parts, workspace, PADDING: tl.constexpr):
    """Mark this program's part of a row. True for the one program that goes on to select."""
    tiles = tl.cdiv(length, TILE)
    span = tl.where(tiles > UNSHARED_TILES, tl.cdiv(tiles, parts), tiles) * TILE
    first = part * span
    selects = part == 0
    if (length > TILE) & (first < length):
        end = tl.minimum(first + span, length)
        upcoming = load_tile(scores, first, end, PADDING)
        cut_off = _cut_off(scores, length, k, workspace)
        for start in device_range(first, end, TILE):
            # NaN passes too, so that the selection sees it and counts it.
            passes = tl.where(tl.reshape(upcoming, (TILE // WORD_BITS, WORD_BITS)) < cut_off, 0, 1)
            upcoming = load_tile(scores, start + TILE, end, PADDING)
            words = start // WORD_BITS + tl.arange(0, TILE // WORD_BITS)
            bits = tl.sum(passes << tl.arange(0, WORD_BITS)[None, :], axis=1)
            tl.store(marks + words, bits, mask=words * WORD_BITS < end)
        tl.debug_barrier()
        if span < length:
            selects = tl.atomic_add(ticket, 1, sem="acq_rel") == tl.cdiv(length, span) - 1
    return selects


@triton.jit
def _popcount(words):
    words = words.to(tl.uint32, bitcast=True)
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _load_marks(marks, first_word, length, ignore_marks, ARCH: tl.constexpr):
    words = first_word + stripe_indices()
    visible = length - words * WORD_BITS
    bits = load_in_place(marks + words, (visible > 0) & ~ignore_marks, -1, ARCH)
    return bits & tl.where(visible >= WORD_BITS, -1, (1 << (tl.maximum(visible, 0) % WORD_BITS)) - 1)


@triton.jit
def _best_of_list(scores, filled, k, workspace, ARCH: tl.constexpr):
    entries = tile_indices(LIST_ENTRIES // BINS)
    positions = read_cells(workspace, list_cells(entries))
    candidates = load_in_place(scores + positions, entries < filled, 0, ARCH).to(tl.float32, bitcast=True)
    winners, saw_nan, enough = best_of_tile(candidates, filled, k, workspace)
    return read_cells(workspace, list_cells(winners)), saw_nan, enough


@triton.jit
def select_marked(scores, length, k, marks, ignore_marks, workspace, ARCH: tl.constexpr):
    """Candidates stream through the list in order. Whenever it is full, only its best k stay.

    Returns the selection as the first k of 2048 values, and whether any score is NaN.
    """
    places = tl.arange(0, BINS)
    selection = places
    has_nan = length < 0
    first_word = 0
    taken = 0
    filled = 0
    upcoming = _load_marks(marks, 0, length, ignore_marks, ARCH)
    # Hoisted out of this loop, the addresses that it uses would not fit in registers.
    while loop_condition(first_word * WORD_BITS < length, disable_licm=True):
        bits = upcoming
        upcoming = _load_marks(marks, first_word + WORDS_PER_STEP, length, ignore_marks, ARCH)
        before = count_before(_popcount(bits), workspace)
        waiting = counted_total(workspace) - taken
        append_set_bits(
            workspace, bits, (first_word + stripe_indices()) * WORD_BITS, filled - taken + before, filled
        )
        tl.debug_barrier()
        room = LIST_ENTRIES - filled
        overflows = waiting > room
        filled += tl.minimum(waiting, room)
        taken = tl.where(overflows, taken + room, 0)
        first_word += tl.where(overflows, 0, WORDS_PER_STEP)

        if overflows | (first_word * WORD_BITS >= length):
            selection, saw_nan, enough = _best_of_list(scores, filled, k, workspace, ARCH)
            has_nan |= saw_nan
            if overflows:
                tl.debug_barrier()
                write_cells(workspace, list_cells(places), selection, places < k)
                filled = k
            elif ~enough & ~ignore_marks:
                ignore_marks = length > 0
                first_word = 0
                filled = 0
            if first_word * WORD_BITS < length:
                upcoming = _load_marks(marks, first_word, length, ignore_marks, ARCH)
    return selection, has_nan
