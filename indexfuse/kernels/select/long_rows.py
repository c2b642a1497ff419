"""Rows longer than one tile: list the scores that may win, in order, and select among those.

A sample gives a cut-off that a little more than k scores should pass. Several programs can scan
one row, and the last to finish joins their lists. The cut-off only affects speed: a full list is
reduced to its best k, and a row whose list stays too short is scanned again with no cut-off.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common.primitives import load_in_place, loop_condition
from indexfuse.kernels.select.radix import (
    LANES,
    WARPS,
    best_of_tile,
    count_before,
    counted_total,
    find_threshold,
    ranks_of,
    score_of,
    tile_indices,
    tile_mask,
)
from indexfuse.kernels.select.workspace import (
    BINS,
    LIST_ENTRIES,
    LISTED_POSITIONS,
    LISTED_SCORES,
    fresh_zero,
    read_cells,
    write_cells,
    write_listed,
)

TILE = tl.constexpr(8192)
RUN = tl.constexpr(4)
SAMPLES = tl.constexpr(4096)
MAX_PARTS = tl.constexpr(16)
# What one part hands over: a list of positions, then one of scores.
HANDOVER_CELLS = tl.constexpr(2 * LIST_ENTRIES.value)
# Up to here, one program scans a row sooner than several can hand over.
UNSHARED_TILES = tl.constexpr(2)


@triton.jit
def _widened(scores):
    """fp32 holds every bf16 and fp16 value, so order and ties stay as they were."""
    if scores.dtype == tl.bfloat16:
        # The interpreter's own conversion is wrong for subnormals.
        scores = (scores.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return scores.to(tl.float32)


@triton.jit
def load_tile(scores, start, end, PADDING: tl.constexpr):
    """Rows are readable up to a multiple of PADDING, which lets loads be vectors."""
    indices = tl.arange(0, TILE)
    # `start` is a multiple of TILE, but Triton must see that it is one.
    values = tl.load(
        scores + start // TILE * TILE + indices, mask=indices < tl.cdiv(end - start, PADDING) * PADDING
    )
    return tl.permute(tl.reshape(_widened(values), (4, WARPS, LANES, RUN)), (0, 3, 1, 2))


@triton.jit
def _sampled_cut_off(scores, length, k, workspace):
    runs = tl.arange(0, SAMPLES // RUN)[:, None]
    # In fixed point, the runs spread over the whole row whatever its length.
    starts = (runs * (length // SAMPLES) + runs * (length % SAMPLES) // SAMPLES) * RUN
    sample = _widened(tl.load(scores + starts + tl.arange(0, RUN)[None, :]))
    expected = k.to(tl.float32) * SAMPLES / length.to(tl.float32)
    # Four standard deviations above the number of winners that the sample should hold.
    wanted = (expected + 4 * tl.sqrt(expected) + 4).to(tl.int32)
    threshold, _, _, _ = find_threshold(ranks_of(sample, True), wanted, wanted // 32, workspace)
    return score_of(threshold)


@triton.jit
def _best_listed(filled, k, workspace):
    """`best_of_tile` of the list."""
    listed = read_cells(workspace, tile_indices(LISTED_SCORES + fresh_zero(workspace), LIST_ENTRIES // BINS))
    return best_of_tile(listed.to(tl.float32, bitcast=True), filled, k, workspace)


@triton.jit
def _keep_best(k, workspace):
    """Reduce a full list to its best k. Returns a cut-off for later scores, and whether any was NaN."""
    winners, threshold, saw_nan, _ = _best_listed(LIST_ENTRIES, k, workspace)
    positions, scores = (
        read_cells(workspace, LISTED_POSITIONS + winners),
        read_cells(workspace, LISTED_SCORES + winners),
    )
    tl.debug_barrier()
    places = fresh_zero(workspace) + tl.arange(0, BINS)
    write_listed(workspace, places, positions, scores, places < k)
    tl.debug_barrier()
    return score_of(threshold), saw_nan


@triton.jit
def _list_tile(tile, start, end, cut_off, skipped, filled, workspace):
    """Append the scores that pass, but for the first `skipped`. Returns how many, with or without room."""
    padding = tl.maximum(start + TILE - end, 0)
    if padding > 0:
        tile = tl.where(tile_mask(end - start, RUN), tile, float("-inf"))
    # NaN passes too, so that the selection sees it and counts it.
    offsets = count_before(tl.sum(tl.where(tile < cut_off, 0, 1), axis=1), workspace) - skipped
    passed = counted_total(workspace)
    # This adds zero. Comparing again is cheaper than the compiler's way of keeping 16 predicates.
    cut_off += (passed >> 31).to(tl.float32)
    room = LIST_ENTRIES - filled
    positions = tile_indices(start, RUN)
    for index in tl.static_range(RUN):
        chosen = tl.arange(0, RUN)[None, :, None, None] == index
        bits = tl.sum(tl.where(chosen, tile.to(tl.int32, bitcast=True), 0), axis=1)
        passes = ~(bits.to(tl.float32, bitcast=True) < cut_off)
        # What was listed before or finds no room goes to the spare entry.
        entries = filled + tl.minimum(offsets.to(tl.uint32), room.to(tl.uint32)).to(tl.int32)
        write_listed(workspace, entries, tl.sum(tl.where(chosen, positions, 0), axis=1), bits, passes)
        offsets += passes.to(tl.int32)
    # Padding that passed comes last, so it is enough not to count it.
    return passed - skipped - tl.where(cut_off > float("-inf"), 0, padding)


@triton.jit
def _list_range(scores, upcoming, start, end, cut_off, k, workspace, PADDING: tl.constexpr):
    """List the scores in [start, end) that pass. `upcoming` is the first tile."""
    filled = 0
    taken = 0
    has_nan = start < 0
    tile_cut_off = cut_off
    # Hoisted out of these loops, the addresses that they use would not fit in registers.
    while loop_condition(start < end, disable_licm=True):
        tile = upcoming
        upcoming = load_tile(scores, start + TILE, end, PADDING)
        room = LIST_ENTRIES - filled
        waiting = _list_tile(tile, start, end, tile_cut_off, taken, filled, workspace)
        tl.debug_barrier()
        if waiting > room:
            higher, saw_nan = _keep_best(k, workspace)
            # The rest of this tile is counted against the cut-off with which it began.
            cut_off = tl.where(higher > cut_off, higher, cut_off)
            has_nan |= saw_nan
            filled = k
            taken += room
            upcoming = load_tile(scores, start, end, PADDING)
        else:
            filled += waiting
            taken = 0
            start += TILE
            tile_cut_off = cut_off
    return filled, has_nan


@triton.jit
def _hand_over(filled, has_nan, handover, report, workspace):
    entries = fresh_zero(workspace) + tl.arange(0, LIST_ENTRIES)
    positions, scores = (
        read_cells(workspace, LISTED_POSITIONS + entries),
        read_cells(workspace, LISTED_SCORES + entries),
    )
    tl.store(handover + entries, positions, mask=entries < filled)
    tl.store(handover + LIST_ENTRIES + entries, scores, mask=entries < filled)
    tl.store(report, 2 * filled + has_nan.to(tl.int32))
    tl.debug_barrier()


@triton.jit
def _join_lists(handovers, reports, parts, k, workspace, ARCH: tl.constexpr):
    """Stream the parts' lists into ours, in order."""
    part = tl.arange(0, MAX_PARTS)
    reported = load_in_place(reports + part, part < parts, 0, ARCH)
    sizes = reported // 2
    # The histogram is free, and holds each part's first entry for the search below.
    write_cells(workspace, part, tl.cumsum(sizes, axis=0) - sizes, part >= 0)
    total, has_nan = tl.sum(sizes), tl.max(reported % 2) > 0
    filled = 0
    taken = 0
    while loop_condition(taken < total, disable_licm=True):
        tl.debug_barrier()
        entries = fresh_zero(workspace) + tl.arange(0, LIST_ENTRIES)
        sources = taken + entries - filled
        owners = tl.zeros_like(entries)
        for level in tl.static_range(4):
            candidates = owners + (MAX_PARTS >> (level + 1))
            owners = tl.where(read_cells(workspace, candidates) <= sources, candidates, owners)
        cells = handovers + (owners * HANDOVER_CELLS + sources - read_cells(workspace, owners))
        wanted = (entries >= filled) & (sources < total)
        positions, scores = (
            load_in_place(cells, wanted, 0, ARCH),
            load_in_place(cells + LIST_ENTRIES, wanted, 0, ARCH),
        )
        write_listed(workspace, entries, positions, scores, wanted)
        tl.debug_barrier()
        added = tl.minimum(total - taken, LIST_ENTRIES - filled)
        taken += added
        filled += added
        if taken < total:
            _, saw_nan = _keep_best(k, workspace)
            has_nan |= saw_nan
            filled = k
            write_cells(workspace, part, tl.cumsum(sizes, axis=0) - sizes, part >= 0)
    return filled, has_nan


@triton.jit
def select_long_row(
    scores, length, k, handovers, reports, ticket, part, parts, workspace, PADDING: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    """Whether this program finished the row, its selection, and whether any score is NaN.

    Without `handovers`, the program takes the whole row and draws no sample.
    """
    span = length
    if handovers is not None:
        tiles = tl.cdiv(length, TILE)
        span = tl.where(tiles > UNSHARED_TILES, tl.cdiv(tiles, parts), tiles) * TILE
    start = part * span
    end = tl.minimum(start + span, length)
    selection = tl.arange(0, BINS)
    finishes = start < end
    has_nan = start < 0
    if finishes:
        upcoming = load_tile(scores, start, end, PADDING)
        if handovers is None:
            cut_off = tl.full((), float("-inf"), tl.float32)
        else:
            cut_off = _sampled_cut_off(scores, length, k, workspace)
        while loop_condition(start < end, disable_licm=True):
            filled, has_nan = _list_range(scores, upcoming, start, end, cut_off, k, workspace, PADDING)
            if handovers is not None:  # noqa: SIM102
                if end - start < length:
                    _hand_over(filled, has_nan, handovers + part * HANDOVER_CELLS, reports + part, workspace)
                    live_parts = tl.cdiv(length, span)
                    finishes = tl.atomic_add(ticket, 1, sem="acq_rel") == live_parts - 1
                    if finishes:
                        filled, has_nan = _join_lists(handovers, reports, live_parts, k, workspace, ARCH)
            start = end
            if finishes:
                winners, _, saw_nan, enough = _best_listed(filled, k, workspace)
                selection = read_cells(workspace, LISTED_POSITIONS + winners)
                has_nan |= saw_nan
                if ~enough & (cut_off > float("-inf")):
                    start = 0
                    end = length
                    cut_off = tl.full((), float("-inf"), tl.float32)
            upcoming = load_tile(scores, 0, tl.where(start < end, end, 0), PADDING)
    return finishes, selection, has_nan
