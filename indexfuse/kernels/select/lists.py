"""A program's list of the scores that may win, in order of position, and how several programs join theirs."""

import triton
import triton.language as tl

from indexfuse.kernels.common.primitives import device_range, load_in_place, loop_condition
from indexfuse.kernels.select.radix import (
    LANES,
    WARPS,
    best_of_tile,
    count_before,
    counted_total,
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
MAX_PARTS = tl.constexpr(16)
# What one part hands over: a list of positions, then one of scores. That is one tile.
HANDOVER_CELLS = tl.constexpr(2 * LIST_ENTRIES.value)
NO_TIE_END = tl.constexpr(2**30)
LOWEST_NUMBER = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def widened(scores):
    """fp32 holds every bf16 and fp16 value, so order and ties stay as they were."""
    if scores.dtype == tl.bfloat16:
        # The interpreter's own conversion is wrong for subnormals.
        scores = (scores.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return scores.to(tl.float32)


@triton.jit
def _load_vectors(pointers):
    """The bits of four fp32 from each of `pointers` [4, 1, WARPS, LANES], in the thread that holds it."""
    first, second, third, fourth = tl.inline_asm_elementwise(
        "ld.global.v4.u32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,l", [pointers],
        dtype=(tl.int32, tl.int32, tl.int32, tl.int32), is_pure=False, pack=1,
    )  # fmt: skip
    return first, second, third, fourth


@triton.jit
def _load_runs(scores, last_vector, LENGTH: tl.constexpr):
    """The bits of a tile of aligned fp32 with runs of LENGTH. No vector starts past `last_vector`."""
    place = tl.arange(0, LENGTH)[None, :, None, None]
    bits = tl.zeros((4, LENGTH, WARPS, LANES), tl.int32)
    for vector in tl.static_range(0, LENGTH, 4):
        parts = _load_vectors(scores + tl.minimum(tile_indices(0, 1) * LENGTH + vector, last_vector))
        for index in tl.static_range(4):
            bits = tl.where(place == vector + index, parts[index], bits)
    return bits


@triton.jit
def load_double_tile(scores, length, ARCH: tl.constexpr):
    """A row of aligned fp32, which is readable up to a multiple of four."""
    if ARCH:
        bits = _load_runs(scores, (length - 1) // 4 * 4, 2 * RUN)
    else:
        bits = load_in_place(scores + tile_indices(0, 2 * RUN), tile_mask(length, 2 * RUN), 0, ARCH)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_tile(scores, start, end, PADDING: tl.constexpr, ARCH: tl.constexpr):
    """Rows are readable up to a multiple of PADDING, which lets loads be vectors."""
    if PADDING == 1 and ARCH:
        # Without vectors, `tl.load` would pass every score through shared memory.
        TYPE: tl.constexpr = scores.dtype.element_ty
        if tl.float32 == TYPE and (end - start >= TILE) & ((scores + start).to(tl.int64) % 16 == 0):
            # After a branch, Triton 3.9 would spill what `tl.load` gives.
            bits = _load_runs(scores + start, TILE, RUN)
        else:
            bits = load_in_place(scores + tile_indices(start, RUN), tile_mask(end - start, RUN), 0, ARCH)
        tile = widened((bits if tl.float32 == TYPE else bits.to(tl.int16)).to(TYPE, bitcast=True))
    else:
        indices = tl.arange(0, TILE)
        # `start` is a multiple of TILE, but Triton must see that it is one.
        values = tl.load(
            scores + start // TILE * TILE + indices, mask=indices < tl.cdiv(end - start, PADDING) * PADDING
        )
        tile = tl.permute(tl.reshape(widened(values), (4, WARPS, LANES, RUN)), (0, 3, 1, 2))
    return tile


@triton.jit
def _best_of_list(filled, k, workspace, ENTRIES: tl.constexpr = LIST_ENTRIES):
    """`best_of_tile` of the list."""
    listed = read_cells(workspace, tile_indices(LISTED_SCORES + fresh_zero(workspace), ENTRIES // BINS))
    return best_of_tile(listed.to(tl.float32, bitcast=True), filled, k, workspace)


@triton.jit
def _keep_best(k, workspace):
    """Reduce a full list to its best k. Returns a cut-off for later scores, and whether any was NaN."""
    winners, threshold, saw_nan, _ = _best_of_list(LIST_ENTRIES, k, workspace)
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
def list_range(
    scores, upcoming, start, end, cut_off, tie_end, filled, k, workspace, PADDING: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    """Add the scores in [start, end) that pass to the `filled` in the list. `upcoming` is the first tile.

    From `tie_end` on, a score must be above `cut_off`. Returns the list's size, a cut-off for later
    scores, and whether a NaN has left the list.
    """
    taken = 0
    has_nan = start < 0
    tied, tile_cut_off = cut_off, cut_off
    # Hoisted out of these loops, the addresses that they use would not fit in registers.
    while loop_condition(start < end, disable_licm=True):
        tile = upcoming
        if tie_end < start + TILE:
            tile = tl.where((tile == tied) & ~tile_mask(tie_end - start, RUN), float("-inf"), tile)
            if start >= tie_end:
                tile_cut_off = tl.maximum(tile_cut_off, LOWEST_NUMBER)
        upcoming = load_tile(scores, start + TILE, end, PADDING, ARCH)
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
            upcoming = load_tile(scores, start, end, PADDING, ARCH)
        else:
            filled += waiting
            taken = 0
            start += TILE
            tile_cut_off = cut_off
    return filled, cut_off, has_nan


@triton.jit
def hand_over(filled, has_nan, handovers, reports, ticket, part, parts, workspace):
    """Whether this part was the last to do so. It must then join all lists."""
    handover = handovers + part * HANDOVER_CELLS
    for first in device_range(0, filled, WARPS * LANES):
        entries = first + tl.arange(0, WARPS * LANES)
        positions, scores = (
            read_cells(workspace, LISTED_POSITIONS + entries),
            read_cells(workspace, LISTED_SCORES + entries),
        )
        tl.store(handover + entries, positions, mask=entries < filled)
        tl.store(handover + LIST_ENTRIES + entries, scores, mask=entries < filled)
    tl.store(reports + part, 2 * filled + has_nan.to(tl.int32))
    tl.debug_barrier()
    is_last = tl.atomic_add(ticket, 1, sem="acq_rel") == parts - 1
    tl.store(ticket, 0, mask=is_last)
    return is_last


@triton.jit
def join_lists(handovers, reports, parts, k, workspace, SMALL_K: tl.constexpr, ARCH: tl.constexpr):
    """Stream the parts' lists into ours, in order. All together should hardly fill it."""
    part = tl.arange(0, MAX_PARTS)
    reported = load_in_place(reports + part, part < parts, 0, ARCH)
    sizes = reported // 2
    # The histogram is free, and holds each part's first entry for the search below.
    write_cells(workspace, part, tl.cumsum(sizes, axis=0) - sizes, part >= 0)
    total, has_nan = tl.sum(sizes), tl.max(reported % 2) > 0
    # With k = 512, about 850 pass.
    STEP: tl.constexpr = LIST_ENTRIES // 4 if SMALL_K else LIST_ENTRIES
    filled = 0
    taken = 0
    while loop_condition(taken < total, disable_licm=True):
        tl.debug_barrier()
        places = fresh_zero(workspace) + tl.arange(0, STEP)
        entries, sources = filled + places, taken + places
        owners = tl.zeros_like(entries)
        for level in tl.static_range(4):
            candidates = owners + (MAX_PARTS >> (level + 1))
            owners = tl.where(read_cells(workspace, candidates) <= sources, candidates, owners)
        cells = handovers + (owners * HANDOVER_CELLS + sources - read_cells(workspace, owners))
        wanted = (entries < LIST_ENTRIES) & (sources < total)
        positions, scores = (
            load_in_place(cells, wanted, 0, ARCH),
            load_in_place(cells + LIST_ENTRIES, wanted, 0, ARCH),
        )
        write_listed(workspace, entries, positions, scores, wanted)
        tl.debug_barrier()
        added = tl.minimum(total - taken, tl.minimum(LIST_ENTRIES - filled, STEP))
        taken += added
        filled += added
        if (taken < total) & (filled == LIST_ENTRIES):
            _, saw_nan = _keep_best(k, workspace)
            has_nan |= saw_nan
            filled = k
            write_cells(workspace, part, tl.cumsum(sizes, axis=0) - sizes, part >= 0)
    return filled, has_nan


@triton.jit
def filter_lists(handovers, reports, parts, k, workspace, ARCH: tl.constexpr):
    """`join_lists` for many long lists, under a rising cut-off. What it lists are cells of `handovers`."""
    scores = (handovers + LIST_ENTRIES).to(tl.pointer_type(tl.float32))
    cut_off = tl.full((), float("-inf"), tl.float32)
    part, filled = parts * 0, parts * 0
    has_nan = parts < 0
    while loop_condition(part < parts, disable_licm=True):
        report = tl.load(reports + part, volatile=True)
        start = part * HANDOVER_CELLS
        end = start + report // 2
        filled, cut_off, saw_nan = list_range(
            scores, load_tile(scores, start, end, RUN, ARCH), start, end, cut_off, NO_TIE_END, filled, k,
            workspace, RUN, ARCH,
        )  # fmt: skip
        has_nan |= saw_nan | (report % 2 > 0)
        part += 1
    return filled, has_nan


@triton.jit
def best_listed(filled, k, workspace, SMALL_K: tl.constexpr = False):
    """The positions of the list's best k, whether it holds a NaN, and whether those k are all numbers."""
    if SMALL_K and filled <= BINS:
        winners, _, has_nan, enough = _best_of_list(filled, k, workspace, BINS)
    else:
        winners, _, has_nan, enough = _best_of_list(filled, k, workspace)
    return read_cells(workspace, LISTED_POSITIONS + winners), has_nan, enough
