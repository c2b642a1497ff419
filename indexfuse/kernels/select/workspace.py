"""int32 cells that one program's threads address freely: a histogram, a few mailboxes and a list.

Triton has no such memory. NVIDIA GPUs get shared memory through inline PTX; the generic twin
is a slice of global memory. Put a `tl.debug_barrier()` between writing and reading.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common.launch import Target, Temporary
from indexfuse.kernels.common.primitives import ptx

# The histogram comes first, with one spare bin. Once a threshold is known, its cells hold the winners.
BINS = tl.constexpr(2048)
MAILBOX = tl.constexpr(2049)
WARP_TOTALS = tl.constexpr(2080)
# The list has a spare entry after these.
LIST_ENTRIES = tl.constexpr(4096)
LISTED_POSITIONS = tl.constexpr(2112)
LISTED_SCORES = tl.constexpr(LISTED_POSITIONS.value + LIST_ENTRIES.value + 32)
# Whole KiB. Triton's swizzled buffers follow ours, and off that alignment an MMA sums in another order.
CELLS = tl.constexpr(triton.cdiv(LISTED_SCORES.value + LIST_ENTRIES.value + 1, 256) * 256)

_DECLARE = tl.constexpr(f"{{ .shared .align 1024 .b32 cells[{CELLS.value}]; mov.u32 $0, cells; }}")
_WRITE_LISTED = tl.constexpr(
    f"{{ .reg .pred p; setp.ne.b32 p, $4, 0; @p st.shared.b32 [$1+{4 * LISTED_POSITIONS.value}], $2;"
    f" @p st.shared.b32 [$1+{4 * LISTED_SCORES.value}], $3; }}"
)


def workspaces_for(programs: int, target: Target) -> Temporary | None:
    return None if target.arch else Temporary(programs * CELLS.value)


@triton.jit
def open_workspace(workspaces):
    if workspaces is None:
        workspace = tl.inline_asm_elementwise(_DECLARE, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
    else:
        workspace = workspaces + tl.program_id(0) * CELLS
    return workspace


@triton.jit
def fresh_zero(workspace):
    """A zero that LLVM cannot see through. Indices built on it are recomputed, not kept in registers."""
    if workspace.dtype == tl.int32:
        zero = tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)
    else:
        zero = tl.zeros((), tl.int32)
    return zero


@triton.jit
def write_cells(workspace, cells, values, mask):
    if workspace.dtype == tl.int32:
        ptx(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }",
            "=r,r,r,r",
            [workspace + cells * 4, values, mask.to(tl.int32)],
        )
    else:
        tl.store(workspace + cells + tl.zeros(mask.shape, tl.int32), values, mask=mask)


@triton.jit
def increment_cells(workspace, cells):
    """`cells` must have at least as many elements as the program has threads, or some count twice."""
    if workspace.dtype == tl.int32:
        ptx("red.shared.add.u32 [$1], 1;", "=r,r", [workspace + cells * 4])
    else:
        tl.atomic_add(workspace + cells, 1, sem="relaxed")


@triton.jit
def set_bits(workspace, cells, bits):
    if workspace.dtype == tl.int32:
        ptx("red.shared.or.b32 [$1], $2;", "=r,r,r", [workspace + cells * 4, bits])
    else:
        tl.atomic_or(workspace + cells, bits, sem="relaxed")


@triton.jit
def read_cells(workspace, cells):
    if workspace.dtype == tl.int32:
        values = ptx("ld.volatile.shared.b32 $0, [$1];", "=r,r", [workspace + cells * 4])
    else:
        values = tl.load(workspace + cells, volatile=True)
    return values


@triton.jit
def write_listed(workspace, entries, positions, score_bits, mask):
    if workspace.dtype == tl.int32:
        ptx(_WRITE_LISTED, "=r,r,r,r,r", [workspace + entries * 4, positions, score_bits, mask.to(tl.int32)])
    else:
        tl.store(workspace + LISTED_POSITIONS + entries, positions, mask=mask)
        tl.store(workspace + LISTED_SCORES + entries, score_bits, mask=mask)
