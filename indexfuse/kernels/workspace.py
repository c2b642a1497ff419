"""int32 cells that one program's threads address freely: a histogram, a few mailboxes and a list.

Triton has no such memory. NVIDIA GPUs get shared memory through inline PTX; the portable twin
is a slice of global memory. Put a `tl.debug_barrier()` between writing and reading.
"""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.launch import target_of

# The histogram comes first, with one spare bin. Once a threshold is known, its cells hold the winners.
BINS = tl.constexpr(2048)
MAILBOX = tl.constexpr(2049)
WARP_TOTALS = tl.constexpr(2080)
LIST = tl.constexpr(2112)
LIST_ENTRIES = tl.constexpr(4096)
CELLS = tl.constexpr(LIST.value + LIST_ENTRIES.value * 33 // 32)

# The alignment keeps Triton's own swizzled buffers, which follow ours, aligned.
_DECLARE = tl.constexpr(f"{{ .shared .align 1024 .b32 cells[{CELLS.value}]; mov.u32 $0, cells; }}")
_APPEND_SET_BITS = tl.constexpr("""{
    .reg .b32 word, entry, position, cell; .reg .pred more, fits;
    mov.b32 word, $2; mov.b32 entry, $4;
    setp.ne.b32 more, word, 0; @!more bra DONE;
    NEXT:
    brev.b32 position, word; clz.b32 position, position; add.s32 position, position, $3;
    sub.s32 cell, entry, $5; setp.lt.u32 fits, cell, $6;
    shr.s32 cell, entry, 5; add.s32 cell, cell, entry; mad.lo.s32 cell, cell, 4, $1;
    @fits st.shared.b32 [cell], position;
    add.s32 entry, entry, 1; sub.s32 cell, word, 1; and.b32 word, word, cell;
    setp.ne.b32 more, word, 0; @more bra NEXT;
    DONE:
}""")


def global_workspaces(programs: int, device: torch.device) -> torch.Tensor:
    return torch.empty(programs, CELLS.value, dtype=torch.int32, device=device)


def allocate_workspaces(programs: int, device: torch.device) -> torch.Tensor | None:
    """None selects shared memory."""
    return None if target_of(device).arch else global_workspaces(programs, device)


@triton.jit
def _ptx(TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, arguments):
    return tl.inline_asm_elementwise(TEXT, CONSTRAINTS, arguments, dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def open_workspace(workspaces):
    if workspaces is None:
        workspace = tl.inline_asm_elementwise(_DECLARE, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
    else:
        workspace = workspaces + tl.program_id(0) * CELLS
    return workspace


@triton.jit
def write_cells(workspace, cells, values, mask):
    if workspace.dtype == tl.int32:
        _ptx(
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
        _ptx("red.shared.add.u32 [$1], 1;", "=r,r", [workspace + cells * 4])
    else:
        tl.atomic_add(workspace + cells, 1, sem="relaxed")


@triton.jit
def read_cells(workspace, cells):
    if workspace.dtype == tl.int32:
        values = _ptx("ld.volatile.shared.b32 $0, [$1];", "=r,r", [workspace + cells * 4])
    else:
        values = tl.load(workspace + cells, volatile=True)
    return values


@triton.jit
def list_cells(entries):
    """One spare cell in 33 keeps threads that read every second entry on different banks."""
    return LIST + entries + (entries >> 5)


@triton.jit
def append_set_bits(workspace, words, first_positions, first_entries, filled):
    """Put each word's set bits into the list as positions. Entries below `filled` or past the end are dropped."""
    if workspace.dtype == tl.int32:
        # Each thread loops for as long as its own word needs, which Triton cannot express.
        arguments = [workspace + LIST * 4, words, first_positions, first_entries, filled, LIST_ENTRIES - filled]
        _ptx(_APPEND_SET_BITS, "=r,r,r,r,r,r,r", arguments)
    else:
        entries = first_entries
        for bit in range(32):
            is_set = (words >> bit) & 1
            fits = (is_set == 1) & (entries >= filled) & (entries < LIST_ENTRIES)
            tl.store(workspace + list_cells(entries), first_positions + bit, mask=fits)
            entries += is_set
