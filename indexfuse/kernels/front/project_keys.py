"""The GEMM for keys and gates in the deterministic modes, where a token's bytes must not depend on its step.

The engines' invariant GEMMs would leave so narrow a product to two programs with shallow pipelines.
"""

import math

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.counters import PROJECT_LAUNCHES, count_launch
from indexfuse.kernels.common.launch import INTERPRETED, Launch, Target, kernel
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.primitives import await_inputs
from indexfuse.kernels.front.project import TOKEN_TILES, multiply

OUTPUT_TILE = 64
SLAB = 128


@kernel(aligned=("hidden", "weight", "out"))
def _project_keys_kernel(
    hidden, tokens, weight, out, counters, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, SLAB: tl.constexpr, TOKEN_TILE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Inputs are never cut into parts, so every sum runs in one order, whatever the tile."""
    await_inputs(ARCH)
    output_tiles = tl.cdiv(OUTPUTS, OUTPUT_TILE)
    first = tl.program_id(0) // output_tiles * TOKEN_TILE
    multiply(
        tl.program_id(0) % output_tiles, hidden + first.to(tl.int64) * HIDDEN, HIDDEN, tokens - first,
        weight, None, out + first.to(tl.int64) * OUTPUTS, OUTPUTS, OUTPUTS, HIDDEN, HIDDEN // SLAB,
        OUTPUT_TILE, SLAB, TOKEN_TILE, ARCH,
    )  # fmt: skip
    count_launch(counters, PROJECT_LAUNCHES)


@by_layout
def _plan(hidden: torch.Tensor, weight: torch.Tensor, target: Target) -> Launch:
    tokens, (outputs, hidden_size) = len(hidden), weight.shape
    # On an H200 with V3.2's sizes: 12 µs up to 64 tokens and 32 µs for 4096, against vLLM's 52 and 76.
    token_tile, stages = (TOKEN_TILES[0], 8) if tokens <= TOKEN_TILES[-1] else (TOKEN_TILES[-1], 3)
    output_tile = triton.next_power_of_2(outputs) if INTERPRETED else OUTPUT_TILE
    programs = triton.cdiv(tokens, token_tile) * triton.cdiv(outputs, output_tile)
    return Launch(
        _project_keys_kernel, target, programs, hidden.device, tokens=tokens, HIDDEN=hidden_size,
        OUTPUTS=outputs, OUTPUT_TILE=output_tile, SLAB=math.gcd(SLAB, hidden_size), TOKEN_TILE=token_tile,
        num_warps=4, num_stages=stages,
    )  # fmt: skip


def project_keys(hidden: torch.Tensor, weight: torch.Tensor, target: Target) -> torch.Tensor:
    """fp32 [tokens, outputs], from bf16 `hidden` [tokens, hidden] and bf16 `weight` [outputs, hidden]."""
    hidden, weight = hidden.contiguous(), weight.contiguous()
    out = hidden.new_empty(hidden.shape[0], weight.shape[0], dtype=torch.float32)
    if hidden.shape[0]:
        _plan(hidden, weight, target)({"hidden": hidden, "weight": weight, "out": out})
    return out
