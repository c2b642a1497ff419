"""The GEMM of the deterministic modes and the modules, where a token's bytes must not depend on its step.

The engines' invariant GEMMs would leave the keys' narrow product to two programs with shallow pipelines,
and no trainer has them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.counters import PROJECT_LAUNCHES, count_launch
from indexfuse.kernels.common.launch import INTERPRETED, Launch, Target, has_kernels, kernel
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.front.project import SCALE_BLOCK, Matrix, multiply

SHORTEST_SLAB = 16
# Keys and gates stay below this many outputs, and the real models' queries above.
NARROW = 1024
# Each tiling for queries serves up to so many tokens. The last serves the rest.
FEW_QUERIES, SOME_QUERIES = 32, 128


class Product(NamedTuple):
    """`inputs` [tokens, width], a `matrix` [outputs, width] that `can_project`, and the result's type."""

    inputs: torch.Tensor
    matrix: Matrix
    dtype: torch.dtype = torch.float32


class Tiling(NamedTuple):
    outputs: int
    tokens: int
    stages: int
    warps: int = 4


def _tiling_for(tokens: int, outputs: int, target: Target) -> Tiling:
    if INTERPRETED:
        most = SCALE_BLOCK.value * 64
        return Tiling(min(triton.next_power_of_2(outputs), most), 16 if tokens <= FEW_QUERIES else 128, 1)
    if target.arch != 90:
        # Elsewhere the tile may choose the instruction, and so the order of a sum.
        return Tiling(64, 32, stages=2)
    if outputs < NARROW:
        # On an H200 with GLM-5's keys: 11 µs up to 128 tokens, and 32 µs for 4096.
        return Tiling(64, 16, stages=8) if tokens <= SOME_QUERIES else Tiling(64, 64, stages=3)
    # With its block-FP8 queries: 11 and 14 µs, and 190 for 4096. Fewer than 64 outputs sum in another order.
    if tokens <= SOME_QUERIES:
        return Tiling(64, 16, stages=4) if tokens <= FEW_QUERIES else Tiling(64, 64, stages=3)
    return Tiling(128, 128, stages=3, warps=8)


@kernel(aligned=("inputs", "weight", "out"))
def _project_invariant_kernel(
    inputs, tokens, weight, scales, out, follows, counters, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, SLAB: tl.constexpr, TOKEN_TILE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Inputs are never cut into parts, so every sum runs in one order, whatever the tile."""
    # The product before this one has waited for the inputs of both.
    if follows == 0:
        await_inputs(ARCH)
    release_next_kernel(ARCH)
    output_tiles = tl.cdiv(OUTPUTS, OUTPUT_TILE)
    first = tl.program_id(0) // output_tiles * TOKEN_TILE
    multiply(
        tl.program_id(0) % output_tiles, inputs + first.to(tl.int64) * INPUTS, INPUTS, tokens - first,
        weight, scales, out + first.to(tl.int64) * OUTPUTS, OUTPUTS, OUTPUTS, INPUTS, INPUTS // SLAB,
        OUTPUT_TILE, SLAB, TOKEN_TILE, ARCH, AS_LOADED=True,
    )  # fmt: skip
    # Our end must imply that product's.
    await_inputs(ARCH)
    count_launch(counters, PROJECT_LAUNCHES)


@by_layout
def _plan(
    inputs: torch.Tensor, matrix: Matrix, out: torch.Tensor, target: Target, follows: bool
) -> Launch | None:
    tokens, (outputs, width) = len(inputs), matrix.weight.shape
    suits = (
        has_kernels(inputs.device)
        and inputs.itemsize == 2
        and (matrix.scales is not None or matrix.weight.dtype == inputs.dtype)
        and width % SHORTEST_SLAB == 0
        # Offsets are int32.
        and 0 < matrix.weight.numel() < 2**31
    )
    if not (tokens and suits):
        return None
    tiling = _tiling_for(tokens, outputs, target)
    programs = triton.cdiv(tokens, tiling.tokens) * triton.cdiv(outputs, tiling.outputs)
    return Launch(
        _project_invariant_kernel, target, programs, inputs.device, tokens=tokens, follows=int(follows),
        INPUTS=width, OUTPUTS=outputs, OUTPUT_TILE=tiling.outputs, SLAB=math.gcd(SCALE_BLOCK.value, width),
        TOKEN_TILE=tiling.tokens, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def can_project(inputs: torch.Tensor, matrix: Matrix) -> bool:
    return matrix.scales is None or (inputs.dtype == torch.bfloat16 and matrix.is_readable())


def project_together(target: Target, *products: Product) -> list[torch.Tensor]:
    """Each one's [tokens, outputs]. They run side by side, because the keys occupy few multiprocessors.

    A block-FP8 matrix gives the bytes of its bf16 copy, which is what a trainer or a module holds.
    """
    # No copy may run between the launches, and no memory change hands.
    operands = [
        (
            inputs.contiguous(),
            Matrix(weight.contiguous(), scales),
            inputs.new_empty(len(inputs), len(weight), dtype=dtype),
        )
        for inputs, (weight, scales), dtype in products
    ]
    follows = False
    for inputs, matrix, out in operands:
        if launch := _plan(inputs, matrix, out, target, follows):
            launch({"inputs": inputs, "weight": matrix.weight, "scales": matrix.scales, "out": out})
        elif inputs.shape[0]:
            # In fp64, the order of a sum all but never shows after rounding.
            out.copy_(inputs.double() @ matrix.weight.double().T)
        follows = launch is not None
    return [out for *_, out in operands]


def project_invariant(
    inputs: torch.Tensor, matrix: Matrix, target: Target, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    return project_together(target, Product(inputs, matrix, dtype))[0]
