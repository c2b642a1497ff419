"""Both of the indexer's GEMMs in one launch, for steps with few tokens.

Such a step only streams weights. So weights lie on the MMA's long side, and each GEMM is split
along its inputs until every multiprocessor has work. `prepare_splits` adds the splits, in order.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.counters import PROJECT_LAUNCHES, count_launch, counter_storage
from indexfuse.kernels.common.launch import INTERPRETED, kernel, launch, target_of
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.kernels.common.primitives import await_inputs, device_range, dot, load_fp8, release_next_kernel

TOKEN_TILES = (16, 32, 64)
SCALE_BLOCK = tl.constexpr(128)


@dataclass(frozen=True)
class Matrix:
    """bf16 [outputs, inputs], or e4m3 with an fp32 scale for each 128 x 128 block."""

    weight: torch.Tensor
    scales: torch.Tensor | None = None

    def is_readable(self) -> bool:
        weight, scales = self.weight, self.scales
        if (
            weight.ndim != 2
            or not weight.is_contiguous()
            or any(size % SCALE_BLOCK.value for size in weight.shape)
        ):
            return False
        if scales is None:
            return weight.dtype == torch.bfloat16
        blocks = tuple(size // SCALE_BLOCK.value for size in weight.shape)
        formats = (weight.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        return formats and scales.shape == blocks and scales.is_contiguous()


@dataclass(frozen=True)
class Tiling:
    outputs: int
    query_splits: int
    key_inputs_per_split: int
    step: int
    stages: int


def tiling_for(queries: Matrix, token_tile: int) -> Tiling:
    """The best of about 40 tilings on an H100 and an H200, for both models' sizes."""
    few_tokens = token_tile == TOKEN_TILES[0]
    if INTERPRETED:
        return Tiling(2048 if queries.scales is None else 128, 2, 1024, step=512, stages=1)
    if queries.scales is None:
        return Tiling(64, 1, 1024, step=128, stages=4) if few_tokens else Tiling(64, 1, 512, step=128, stages=5)
    return Tiling(64, 4, 384, step=64, stages=3) if few_tokens else Tiling(64, 2, 512, step=128, stages=3)


@triton.jit
def multiply(
    program, inputs, inputs_stride, tokens, weight, scales, out, output_count, input_count, steps,
    OUTPUT_TILE: tl.constexpr, STEP: tl.constexpr, TOKEN_TILE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(output_count, OUTPUT_TILE)
    split, first_output = program // tiles, program % tiles * OUTPUT_TILE
    outputs = first_output + tl.arange(0, OUTPUT_TILE)
    token = tl.arange(0, TOKEN_TILE)
    total = tl.zeros((OUTPUT_TILE, TOKEN_TILE), tl.float32)
    for step in device_range(split * steps, split * steps + steps):
        columns = (step * STEP + tl.arange(0, STEP))[None, :]
        values = tl.load(
            inputs + token[:, None] * inputs_stride + columns, mask=token[:, None] < tokens, other=0.0
        )
        offsets = outputs[:, None] * input_count + columns
        if scales is None:
            block = tl.load(weight + offsets, mask=outputs[:, None] < output_count, other=0.0)
            total = dot(block, tl.trans(values), total)
        else:
            scale = tl.load(scales + first_output // SCALE_BLOCK * (input_count // SCALE_BLOCK) + step)
            # Quantising the inputs instead was no faster at 16 tokens, and 4 µs slower at 64.
            # Straight from fp16 to bf16, Triton 3.9 picks an instruction that costs 2 µs.
            block = load_fp8(weight, offsets, ARCH).to(tl.float32).to(tl.bfloat16)
            total += dot(block, tl.trans(values)) * scale
    destination = out + (split * tokens + token)[None, :] * output_count + outputs[:, None]
    tl.store(destination, total, mask=(outputs < output_count)[:, None] & (token < tokens)[None, :])


@kernel(
    aligned=(
        *("hidden", "hidden_stride", "key_weight", "key_out"),
        *("latent", "latent_stride", "query_weight", "query_out"),
    )
)
def _project_kernel(
    hidden, hidden_stride, key_weight, key_out, latent, latent_stride, query_weight, query_scales, query_out,
    tokens, key_programs, counters,
    HIDDEN: tl.constexpr, KEY_OUTPUTS: tl.constexpr, KEY_STEPS: tl.constexpr,
    LATENT: tl.constexpr, QUERY_OUTPUTS: tl.constexpr, QUERY_STEPS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, STEP: tl.constexpr, TOKEN_TILE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    program = tl.program_id(0)
    is_key = program < key_programs
    if query_scales is None:
        # One loop serves both. Two alike would each get their own shared memory.
        multiply(
            program - tl.where(is_key, 0, key_programs), tl.where(is_key, hidden, latent),
            tl.where(is_key, hidden_stride, latent_stride), tokens, tl.where(is_key, key_weight, query_weight),
            None, tl.where(is_key, key_out, query_out), tl.where(is_key, KEY_OUTPUTS, QUERY_OUTPUTS),
            tl.where(is_key, HIDDEN, LATENT), tl.where(is_key, KEY_STEPS, QUERY_STEPS),
            OUTPUT_TILE, STEP, TOKEN_TILE, ARCH,
        )  # fmt: skip
    elif is_key:
        multiply(
            program, hidden, hidden_stride, tokens, key_weight, None, key_out, KEY_OUTPUTS, HIDDEN, KEY_STEPS,
            OUTPUT_TILE, STEP, TOKEN_TILE, ARCH,
        )  # fmt: skip
    else:
        multiply(
            program - key_programs, latent, latent_stride, tokens, query_weight, query_scales, query_out,
            QUERY_OUTPUTS, LATENT, QUERY_STEPS, OUTPUT_TILE, SCALE_BLOCK, TOKEN_TILE, ARCH,
        )  # fmt: skip
    count_launch(counters, PROJECT_LAUNCHES)


def can_project(hidden: torch.Tensor, latent: torch.Tensor, key_gates: torch.Tensor, queries: Matrix) -> bool:
    return (
        0 < len(hidden) <= TOKEN_TILES[-1]
        and (INTERPRETED or target_of(hidden.device).arch == 90)
        and hidden.dtype == latent.dtype == key_gates.dtype == torch.bfloat16
        and hidden.stride(1) == latent.stride(1) == 1
        # Offsets are int32.
        and max(hidden.stride(0), latent.stride(0)) * TOKEN_TILES[-1] < 2**30
        and max(key_gates.numel(), queries.weight.numel()) < 2**31
        and key_gates.is_contiguous()
        and key_gates.shape[1] % SCALE_BLOCK.value == 0
        and queries.is_readable()
    )


def _split(steps: int, wanted_splits: int) -> tuple[int, int]:
    """Equal splits that are made of whole steps: how many, and the steps in each."""
    splits = max(count for count in range(1, max(wanted_splits, 1) + 1) if steps % count == 0)
    return splits, steps // splits


def project(
    hidden: torch.Tensor, latent: torch.Tensor, key_gates: torch.Tensor, queries: Matrix
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """fp32 splits of queries [splits, tokens, heads, 128], key and gates. Ask `can_project` first."""
    tokens, device = len(hidden), hidden.device
    token_tile = next(tile for tile in TOKEN_TILES if tokens <= tile)
    tiling = tiling_for(queries, token_tile)
    (key_outputs, hidden_size), (query_outputs, latent_size) = key_gates.shape, queries.weight.shape
    step = math.gcd(tiling.step, hidden_size, latent_size)
    query_step = step if queries.scales is None else SCALE_BLOCK.value
    key_splits, key_steps = _split(hidden_size // step, hidden_size // tiling.key_inputs_per_split)
    query_splits, query_steps = _split(latent_size // query_step, tiling.query_splits)
    key_out = torch.empty(key_splits, tokens, key_outputs, dtype=torch.float32, device=device)
    query_out = torch.empty(query_splits, tokens, query_outputs, dtype=torch.float32, device=device)
    key_programs = key_splits * triton.cdiv(key_outputs, tiling.outputs)
    launch(
        _project_kernel,
        key_programs + query_splits * triton.cdiv(query_outputs, tiling.outputs),
        device,
        hidden=hidden,
        hidden_stride=hidden.stride(0),
        key_weight=key_gates,
        key_out=key_out,
        latent=latent,
        latent_stride=latent.stride(0),
        query_weight=queries.weight if queries.scales is None else queries.weight.view(torch.uint8),
        query_scales=queries.scales,
        query_out=query_out,
        tokens=tokens,
        key_programs=key_programs,
        counters=counter_storage(device),
        HIDDEN=hidden_size,
        KEY_OUTPUTS=key_outputs,
        KEY_STEPS=key_steps,
        LATENT=latent_size,
        QUERY_OUTPUTS=query_outputs,
        QUERY_STEPS=query_steps,
        OUTPUT_TILE=tiling.outputs,
        STEP=step,
        TOKEN_TILE=token_tile,
        num_warps=4,
        num_stages=tiling.stages,
    )
    return query_out.unflatten(2, (-1, HEAD_DIM)), key_out[..., :HEAD_DIM], key_out[..., HEAD_DIM:]
