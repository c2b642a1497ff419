"""DeepSeek-V4's queries alone, for an engine that writes the keys itself."""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.counters import PREPARE_LAUNCHES, count_launch
from indexfuse.kernels.common.launch import Launch, Target, kernel
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.front.prepare import encode_queries, queries_per_program
from indexfuse.kernels.grouped.v4 import ROPE_DIM


@kernel(aligned=("q", "q_token_stride", "q_head_stride", "q_fp8", "angles", "angles_stride"))
def _v4_queries_kernel(
    q, q_token_stride, q_head_stride, gates, gates_stride, gate_scale, q_fp8, weights,
    angles, angles_stride, max_positions, positions, counters, HEADS: tl.constexpr, HADAMARD: tl.constexpr,
    COMPLEX: tl.constexpr, QUERIES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    encode_queries(
        tl.program_id(0), q, q_token_stride, q_head_stride, 0, gates, gates_stride, 0, gate_scale, q_fp8,
        weights, angles, angles_stride, max_positions, positions,
        HEADS, ROPE_DIM, True, True, HADAMARD, False, False, 1, 1, QUERIES, OFFSET, ARCH, COMPLEX,
    )  # fmt: skip
    count_launch(counters, PREPARE_LAUNCHES)


@by_layout
def _plan(
    q: torch.Tensor, gates: torch.Tensor, gate_scale: float, angles: torch.Tensor, positions: torch.Tensor,
    hadamard: bool, target: Target,
) -> Launch:  # fmt: skip
    (tokens, heads, _), tile = q.shape, queries_per_program(len(q))
    # Checked once a layout, because the kernel would read past the tensors' ends.
    if tokens > (rows := min(len(gates), len(positions))):
        raise RuntimeError(f"indexfuse: the layer has {tokens} queries, but gates or positions for {rows}.")
    return Launch(
        _v4_queries_kernel, target, tokens * triton.cdiv(heads, tile), q.device, q_token_stride=q.stride(0),
        q_head_stride=q.stride(1), gates_stride=gates.stride(0), gate_scale=gate_scale,
        angles_stride=angles.stride(0), max_positions=len(angles), HEADS=heads, HADAMARD=hadamard,
        COMPLEX=angles.ndim == 3, QUERIES=tile, OFFSET=offset_type(q, gates, angles),
    )  # fmt: skip


def encode_v4_queries(
    q: torch.Tensor, gates: torch.Tensor, gate_scale: float, angles: torch.Tensor, positions: torch.Tensor,
    target: Target, *, hadamard: bool,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """e4m3 queries and fp32 weights, shaped like `q` [tokens, heads, 128] and `gates` [tokens, heads].

    `angles` has cosines and then sines, as [positions, 64], or complex [positions, 32]. Every last
    dimension is contiguous.
    """
    angles = torch.view_as_real(angles) if angles.is_complex() else angles
    q_fp8, weights = (
        q.new_empty(q.shape, dtype=torch.float8_e4m3fn),
        q.new_empty(q.shape[:2], dtype=torch.float32),
    )
    if q.shape[0]:
        tensors = dict(q=q, gates=gates, angles=angles, positions=positions, q_fp8=q_fp8, weights=weights)
        _plan(q, gates, gate_scale, angles, positions, hadamard, target)(tensors)
    return q_fp8, weights
