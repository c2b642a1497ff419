"""Both of the indexer's GEMMs in one launch, for steps with few tokens.

Such a step only streams weights. So weights lie on the MMA's long side, and each GEMM is cut
along its inputs until every multiprocessor has work. The `Encoder` adds the parts, in order.
"""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.counters import PROJECT_LAUNCHES, count_launch
from indexfuse.kernels.common.launch import INTERPRETED, Launch, Target, kernel
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.primitives import (
    await_inputs,
    device_range,
    dot,
    load_fp8,
    load_unstaged,
    release_next_kernel,
    round_to,
)

TOKEN_TILES = (16, 32, 64)
SCALE_BLOCK = tl.constexpr(128)


class Matrix(NamedTuple):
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
    query_parts: int
    key_inputs_per_part: int
    # How many inputs one iteration takes.
    slab: int
    stages: int


def tiling_for(scaled: bool, token_tile: int) -> Tiling:
    """The best of about 40 tilings on an H100 and an H200, for both models' sizes."""
    few_tokens = token_tile == TOKEN_TILES[0]
    if INTERPRETED:
        return Tiling(128 if scaled else 2048, 2, 1024, slab=512, stages=1)
    if not scaled:
        return Tiling(64, 1, 1024, slab=128, stages=4) if few_tokens else Tiling(64, 1, 512, slab=128, stages=5)
    return Tiling(64, 4, 384, slab=64, stages=3) if few_tokens else Tiling(64, 2, 512, slab=128, stages=3)


@triton.jit
def multiply(
    program, inputs, inputs_stride, tokens, weight, scales, out, out_stride, output_count, input_count, slabs,
    OUTPUT_TILE: tl.constexpr, SLAB: tl.constexpr, TOKEN_TILE: tl.constexpr, ARCH: tl.constexpr,
    AS_LOADED: tl.constexpr = False,
):  # fmt: skip
    """With AS_LOADED, scaled weights are rounded to bf16 first, as a loader would round them."""
    tiles = tl.cdiv(output_count, OUTPUT_TILE)
    part, first_output = program // tiles, program % tiles * OUTPUT_TILE
    outputs = first_output + tl.arange(0, OUTPUT_TILE)
    token = tl.arange(0, TOKEN_TILE)
    total = tl.zeros((OUTPUT_TILE, TOKEN_TILE), tl.float32)
    for slab in device_range(part * slabs, part * slabs + slabs):
        columns = (slab * SLAB + tl.arange(0, SLAB))[None, :]
        values = tl.load(
            inputs + token[:, None] * inputs_stride + columns, mask=token[:, None] < tokens, other=0.0
        )
        offsets = outputs[:, None] * input_count + columns
        if scales is None:
            block = tl.load(weight + offsets, mask=outputs[:, None] < output_count, other=0.0)
            total = dot(block, tl.trans(values), total)
        elif AS_LOADED:
            rows = tl.minimum(outputs, output_count - 1)[:, None]
            codes = load_fp8(weight, rows * input_count + columns, ARCH).to(tl.float32)
            row_scales = load_unstaged(scales + rows // SCALE_BLOCK * (input_count // SCALE_BLOCK) + slab, ARCH)
            total = dot(round_to(codes * row_scales, tl.bfloat16), tl.trans(values), total)
        else:
            scale = tl.load(scales + first_output // SCALE_BLOCK * (input_count // SCALE_BLOCK) + slab)
            # Quantising the inputs instead was no faster at 16 tokens, and 4 µs slower at 64.
            # Straight from fp16 to bf16, Triton 3.9 picks an instruction that costs 2 µs.
            block = load_fp8(weight, offsets, ARCH).to(tl.float32).to(tl.bfloat16)
            total += dot(block, tl.trans(values)) * scale
    destination = out + (part * tokens + token)[None, :] * out_stride + outputs[:, None]
    total = round_to(total, out.dtype.element_ty)
    tl.store(destination, total, mask=(outputs < output_count)[:, None] & (token < tokens)[None, :])


@kernel(
    aligned=(
        *("hidden", "hidden_stride", "key_weight", "key_codes", "key_out"),
        *("latent", "latent_stride", "query_weight", "query_out"),
    )
)
def _project_kernel(
    hidden, hidden_stride, key_weight, key_codes, key_scales, key_out,
    latent, latent_stride, query_weight, query_scales, query_out, tokens, key_programs, code_programs, counters,
    HIDDEN: tl.constexpr, KEY_OUTPUTS: tl.constexpr, KEY_SLABS: tl.constexpr, CODE_OUTPUTS: tl.constexpr,
    LATENT: tl.constexpr, QUERY_OUTPUTS: tl.constexpr, QUERY_SLABS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, SLAB: tl.constexpr, TOKEN_TILE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    program = tl.program_id(0)
    is_key = program < key_programs
    if query_scales is None:
        # One loop serves both. Two alike would each get their own shared memory.
        outputs = tl.where(is_key, KEY_OUTPUTS, QUERY_OUTPUTS)
        multiply(
            program - tl.where(is_key, 0, key_programs), tl.where(is_key, hidden, latent),
            tl.where(is_key, hidden_stride, latent_stride), tokens, tl.where(is_key, key_weight, query_weight),
            None, tl.where(is_key, key_out, query_out), outputs, outputs,
            tl.where(is_key, HIDDEN, LATENT), tl.where(is_key, KEY_SLABS, QUERY_SLABS),
            OUTPUT_TILE, SLAB, TOKEN_TILE, ARCH,
        )  # fmt: skip
    elif is_key:
        multiply(
            program, hidden, hidden_stride, tokens, key_weight, None, key_out + CODE_OUTPUTS, KEY_OUTPUTS,
            KEY_OUTPUTS - CODE_OUTPUTS, HIDDEN, KEY_SLABS, OUTPUT_TILE, SLAB, TOKEN_TILE, ARCH,
        )  # fmt: skip
    elif key_codes is None:
        multiply(
            program - key_programs, latent, latent_stride, tokens, query_weight, query_scales, query_out,
            QUERY_OUTPUTS, QUERY_OUTPUTS, LATENT, QUERY_SLABS, OUTPUT_TILE, SCALE_BLOCK, TOKEN_TILE, ARCH,
        )  # fmt: skip
    else:
        is_key = program < key_programs + code_programs
        multiply(
            program - key_programs - tl.where(is_key, 0, code_programs), tl.where(is_key, hidden, latent),
            tl.where(is_key, hidden_stride, latent_stride), tokens, tl.where(is_key, key_codes, query_weight),
            tl.where(is_key, key_scales, query_scales), tl.where(is_key, key_out, query_out),
            tl.where(is_key, KEY_OUTPUTS, QUERY_OUTPUTS), tl.where(is_key, CODE_OUTPUTS, QUERY_OUTPUTS),
            tl.where(is_key, HIDDEN, LATENT), tl.where(is_key, KEY_SLABS * SLAB // SCALE_BLOCK, QUERY_SLABS),
            OUTPUT_TILE, SCALE_BLOCK, TOKEN_TILE, ARCH,
        )  # fmt: skip
    count_launch(counters, PROJECT_LAUNCHES)


def _cut(slabs: int, wanted_parts: int) -> tuple[int, int]:
    """Equal parts that are made of whole slabs: how many, and the slabs in each."""
    parts = max(count for count in range(1, max(wanted_parts, 1) + 1) if slabs % count == 0)
    return parts, slabs // parts


@by_layout
def _plan(
    hidden: torch.Tensor, latent: torch.Tensor, key_gates: torch.Tensor, queries: Matrix, keys: Matrix | None,
    target: Target,
) -> tuple[Launch, tuple[int, ...], tuple[int, ...]]:  # fmt: skip
    """The launch, and the shapes of its outputs for queries and for keys."""
    tokens, scaled, codes = len(hidden), queries.scales is not None, HEAD_DIM if keys else 0
    token_tile = TOKEN_TILES[bisect.bisect_left(TOKEN_TILES, tokens)]
    tiling = tiling_for(scaled, token_tile)
    (key_outputs, hidden_size), (query_outputs, latent_size) = key_gates.shape, queries.weight.shape
    slab = math.gcd(tiling.slab, hidden_size, latent_size)
    # The keys' parts must be the gates' too, and hold whole blocks.
    unit = max(slab, SCALE_BLOCK.value) if codes else slab
    key_parts, key_units = _cut(hidden_size // unit, hidden_size // tiling.key_inputs_per_part)
    query_parts, query_slabs = _cut(latent_size // (SCALE_BLOCK.value if scaled else slab), tiling.query_parts)
    key_programs, code_programs = (
        key_parts * triton.cdiv(each, tiling.outputs) for each in (key_outputs, codes)
    )
    programs = key_programs + code_programs + query_parts * triton.cdiv(query_outputs, tiling.outputs)
    launch = Launch(
        _project_kernel, target, programs, hidden.device, tokens=tokens, hidden_stride=hidden.stride(0),
        latent_stride=latent.stride(0), key_programs=key_programs, code_programs=code_programs,
        HIDDEN=hidden_size, KEY_OUTPUTS=codes + key_outputs, KEY_SLABS=key_units * unit // slab,
        CODE_OUTPUTS=codes, LATENT=latent_size, QUERY_OUTPUTS=query_outputs, QUERY_SLABS=query_slabs,
        OUTPUT_TILE=tiling.outputs, SLAB=slab, TOKEN_TILE=token_tile, num_warps=4, num_stages=tiling.stages,
    )  # fmt: skip
    return launch, (query_parts, tokens, query_outputs), (key_parts, tokens, codes + key_outputs)


class Projector:
    """The launch for any weights with these shapes and formats, and for up to `most_tokens`."""

    def __init__(
        self, key_gates: torch.Tensor, queries: Matrix, target: Target,
        most_tokens: int = TOKEN_TILES[-1], keys: Matrix | None = None,
    ) -> None:  # fmt: skip
        suits = (
            (INTERPRETED or target.arch == 90)
            and key_gates.dtype == torch.bfloat16
            and key_gates.is_contiguous()
            and key_gates.shape[1] % SCALE_BLOCK.value == 0
            # Offsets are int32.
            and max(key_gates.numel(), queries.weight.numel()) < 2**31
            and queries.is_readable()
            and (
                keys is None or (keys.is_readable() and keys.scales is not None and queries.scales is not None)
            )
        )
        self._most_tokens, self._target = most_tokens if suits else 0, target

    def accepts(self, hidden: torch.Tensor, latent: torch.Tensor) -> bool:
        return (
            0 < hidden.shape[0] <= self._most_tokens
            and hidden.dtype == latent.dtype == torch.bfloat16
            and hidden.stride(1) == latent.stride(1) == 1
            and max(hidden.stride(0), latent.stride(0)) * TOKEN_TILES[-1] < 2**30
        )

    def __call__(
        self,
        hidden: torch.Tensor,
        latent: torch.Tensor,
        key_gates: torch.Tensor,
        queries: Matrix,
        keys: Matrix | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """fp32 partial sums [parts, tokens, ...] of q [heads * 128], and of the key and gates [128 + heads].

        `hidden` [tokens, hidden] meets `key_gates` [128 + heads, hidden], and `latent` [tokens, rank]
        meets `queries` [128 * heads, rank]. With block-FP8 `keys` [128, hidden], `key_gates` has only
        the gates' rows. Ask `accepts` first.
        """
        launch, query_shape, key_shape = _plan(hidden, latent, key_gates, queries, keys, self._target)
        query_out = hidden.new_empty(query_shape, dtype=torch.float32)
        key_out = query_out.new_empty(key_shape)
        tensors = dict(
            hidden=hidden, key_weight=key_gates, key_out=key_out,
            key_codes=keys and keys.weight, key_scales=keys and keys.scales,
            latent=latent, query_weight=queries.weight, query_scales=queries.scales, query_out=query_out,
        )  # fmt: skip
        launch(tensors)
        return query_out, key_out
