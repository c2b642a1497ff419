"""How a long prefill row keeps only the scores that pass its gate, as an unordered list.

The row's memory first holds a sample: the score of one key in every 64. From that comes the gate,
which is written over the sample's start. Scoring programs then append (score, position) entries
behind it, in any order. The selection does not depend on that order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

KEYS_PER_SAMPLE = tl.constexpr(64)
# The golden ratio, in 14 bits. Its multiples spread evenly, and fall in step with no period.
GOLDEN = tl.constexpr(10125)

# In 32-bit cells. The count of entries goes on rising when there is no more room.
COUNT, EARLY, LATE, LAST_EARLY_KEY, LENGTH = (tl.constexpr(cell) for cell in range(5))
FIRST_ENTRY = tl.constexpr(8)
ROW_CELLS = tl.constexpr(16384)
ROOM = tl.constexpr((ROW_CELLS.value - FIRST_ENTRY.value) // 2)


class Gate(NamedTuple):
    """A score must reach `early` up to `last_early_key`, and then `late`. So ties cannot flood the list."""

    cells: Any
    early: Any
    late: Any
    last_early_key: Any
    length: Any


class Claims(NamedTuple):
    """Scores and the entries that they were given. Writing them a page later hides the wait for those."""

    passes: Any
    entries: Any
    scores: Any


@triton.jit
def sampled_key(sample):
    return sample * KEYS_PER_SAMPLE + ((sample * GOLDEN >> 8) & (KEYS_PER_SAMPLE - 1))


@triton.jit
def load_gate(row_scores, wanted):
    cells = row_scores.to(tl.pointer_type(tl.int32))
    return Gate(
        cells,
        tl.load(row_scores + EARLY, wanted),
        tl.load(row_scores + LATE, wanted),
        tl.load(cells + LAST_EARLY_KEY, wanted),
        tl.where(wanted, tl.load(cells + LENGTH, wanted), 0),
    )


@triton.jit
def no_claims(zeros):
    return Claims(zeros != 0, zeros, zeros.to(tl.float32))


@triton.jit
def claim_entries(gate, scores, first_key, in_page, PAIRED: tl.constexpr = False):
    """For [keys, rows] scores. NaN passes too, so that the selection sees it and counts it.

    PAIRED halves the atomics. It is for a layout in which a thread's registers come in pairs of
    one row, and no other thread holds the same. A pair's second entry then counts from its first.
    """
    cut_off = tl.where(first_key <= gate.last_early_key, gate.early, gate.late)
    passes = ~(scores < cut_off) & (first_key + in_page < gate.length)
    # Gluon 3.6 spreads no scalar here.
    counts, ones = gate.cells + COUNT + in_page * 0, passes.to(tl.int32)
    if PAIRED:
        entries = tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 n; add.u32 n, $4, $5; setp.ne.b32 p, n, 0;"
            " @p atom.relaxed.gpu.global.add.u32 $0, [$2], n; mov.b32 $1, $4; }",
            "=&r,=&r,l,l,r,r", [counts, ones], dtype=tl.int32, is_pure=False, pack=2,
        )  # fmt: skip
    else:
        entries = tl.atomic_add(counts, ones | 1, passes, sem="relaxed")
    return Claims(passes, entries, scores)


@triton.jit
def write_entries(gate, claims, positions, ARCH: tl.constexpr, PAIRED: tl.constexpr = False):
    """Each is a score's bits, and then its position."""
    entries = claims.entries
    if PAIRED:
        entries = tl.inline_asm_elementwise(
            "mov.b32 $0, $2; add.u32 $1, $2, $3;", "=&r,=&r,r,r", [entries],
            dtype=tl.int32, is_pure=False, pack=2,
        )  # fmt: skip
    cells = (gate.cells + FIRST_ENTRY).to(tl.pointer_type(tl.int64)) + entries.to(tl.uint32)
    bits, fits = claims.scores.to(tl.int32, bitcast=True), claims.passes & (entries < ROOM)
    if ARCH:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $4, 0; @p st.global.v2.b32 [$1], {$2, $3}; }", "=r,l,r,r,r",
            [cells, bits, positions, fits.to(tl.int32)], dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    else:
        tl.store(cells, (positions.to(tl.int64) << 32) | bits.to(tl.uint32, bitcast=True).to(tl.int64), fits)
