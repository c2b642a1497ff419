"""2048 int32 cells that one program's threads address freely: a histogram, then a list.

Triton has no such memory. NVIDIA GPUs get shared memory through inline PTX; the portable twin
is a slice of global memory. Put a `tl.debug_barrier()` between writing and reading. Tiles must
have at least as many elements as the program has threads, or threads would repeat each other.
"""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.launch import target_of

CELLS = tl.constexpr(2048)


def allocate_workspaces(programs: int, device: torch.device) -> torch.Tensor | None:
    if target_of(device).arch:
        return None
    return torch.empty(programs, CELLS.value, dtype=torch.int32, device=device)


@triton.jit
def open_workspace(workspaces, ARCH: tl.constexpr):
    if ARCH:
        # The alignment keeps Triton's own swizzled buffers, which follow ours, aligned.
        workspace = tl.inline_asm_elementwise(
            "{ .shared .align 1024 .b32 cells[2048]; mov.u32 $0, cells; }",
            "=r",
            [],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        workspace = workspaces + tl.program_id(0) * CELLS
    return workspace


@triton.jit
def write_cells(workspace, cells, values, mask, ARCH: tl.constexpr):
    if ARCH:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }",
            "=r,r,r,r",
            [workspace + cells * 4, values, mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(workspace + cells, values, mask=mask)


@triton.jit
def increment_cells(workspace, cells, mask, ARCH: tl.constexpr):
    if ARCH:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p red.shared.add.u32 [$1], 1; }",
            "=r,r,r",
            [workspace + cells * 4, mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.atomic_add(workspace + cells, 1, mask=mask, sem="relaxed")


@triton.jit
def read_cells(workspace, cells, ARCH: tl.constexpr):
    if ARCH:
        values = tl.inline_asm_elementwise(
            "ld.volatile.shared.b32 $0, [$1];",
            "=r,r",
            [workspace + cells * 4],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        values = tl.load(workspace + cells, volatile=True)
    return values
