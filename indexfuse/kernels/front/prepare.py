"""The query and key paths in one launch: its first programs write keys, the rest encode queries."""

from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.counters import (
    BAD_POSITIONS,
    BAD_SLOTS,
    PREPARE_LAUNCHES,
    count_each,
    count_launch,
)
from indexfuse.kernels.common.launch import INTERPRETED, BoundKernel, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.front.transforms import (
    HEAD_DIM,
    add_parts,
    hadamard,
    in_table,
    layer_norm,
    load_angles,
    load_parts,
    load_quarters,
    rope,
    store_fp8,
    table_row,
)

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)

# The interpreter pays for each program, not for each element. A key's norm is summed in an order
# that depends on the tile, so that tile never changes.
KEYS_PER_PROGRAM = 512 if INTERPRETED else 8
WARPS = 4
FEW_TOKENS = 128


def queries_per_program(tokens: int) -> int:
    """Small tiles finish soonest; large ones need fewer shuffles."""
    return 128 if INTERPRETED else 16 if tokens <= FEW_TOKENS else 32


@triton.jit
def store_keys(keys, valid, pages, in_page, mask, POW2_SCALES: tl.constexpr, ARCH: tl.constexpr):
    scales = store_fp8(keys, valid, (pages + in_page * HEAD_DIM)[:, None], mask[:, None], POW2_SCALES, ARCH)
    tl.store((pages + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32)) + in_page, scales, mask=mask)


@triton.jit
def encode_queries(
    program, q, q_token_stride, q_head_stride, q_part_stride, gates, gates_stride, gates_part_stride,
    gate_scale, q_fp8, weights, cos_sin, cos_sin_stride, max_positions, positions,
    HEADS: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, ROPE_LAST: tl.constexpr,
    HADAMARD: tl.constexpr, POW2_QUERY_SCALES: tl.constexpr, AFTER_PROJECT: tl.constexpr,
    QUERY_PARTS: tl.constexpr, GATE_PARTS: tl.constexpr, QUERIES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """One program's share of the queries: up to QUERIES heads of one token."""
    PROGRAMS_PER_TOKEN: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    token = (program // PROGRAMS_PER_TOKEN).to(OFFSET)
    heads = program % PROGRAMS_PER_TOKEN * QUERIES + tl.arange(0, QUERIES)
    real = heads < HEADS
    position = tl.load(positions + token)
    source = q + token * q_token_stride + heads.to(OFFSET)[:, None] * q_head_stride
    if not AFTER_PROJECT:
        queries = load_quarters(source, real[:, None], 0, 1, ARCH)
    valid, position = in_table(position, max_positions), table_row(position, max_positions)
    angles = load_angles(cos_sin + position.to(OFFSET) * cos_sin_stride, ROPE_DIM, INTERLEAVED)
    if AFTER_PROJECT:
        await_inputs(ARCH)
        release_next_kernel(ARCH)
    head_gates = load_parts(gates + token * gates_stride + heads, real, gates_part_stride, GATE_PARTS)
    if AFTER_PROJECT:
        queries = load_quarters(source, real[:, None], q_part_stride, QUERY_PARTS, ARCH)
    queries = rope(queries, angles, ROPE_DIM, INTERLEAVED, ROPE_LAST)
    if HADAMARD:
        queries = hadamard(queries)
    vectors = token * HEADS + heads
    scales = store_fp8(
        queries, valid, q_fp8 + vectors[:, None] * HEAD_DIM, real[:, None], POW2_QUERY_SCALES, ARCH
    )
    tl.store(weights + vectors, add_parts(head_gates) * gate_scale * scales, mask=real)


@kernel(
    aligned=(
        *("q", "q_token_stride", "q_head_stride", "q_part_stride", "q_fp8"),
        *("key", "key_stride", "key_part_stride"),
        *("norm_weight", "norm_bias", "cos_sin", "cos_sin_stride", "cache", "page_stride"),
    )
)
def _prepare_kernel(
    q, q_token_stride, q_head_stride, q_part_stride, gates, gates_stride, gate_scale, q_fp8, weights,
    key, key_stride, key_part_stride, norm_weight, norm_bias, norm_eps, slots, cache, page_stride, pool_pages,
    cos_sin, cos_sin_stride, max_positions, positions, tokens, counters,
    HEADS: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, HADAMARD: tl.constexpr,
    POW2_QUERY_SCALES: tl.constexpr, POW2_KEY_SCALES: tl.constexpr,
    AFTER_PROJECT: tl.constexpr, QUERY_PARTS: tl.constexpr, KEY_PARTS: tl.constexpr,
    KEYS: tl.constexpr, QUERIES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    if not AFTER_PROJECT:
        await_inputs(ARCH)
        release_next_kernel(ARCH)
    program = tl.program_id(0)
    key_programs = tl.cdiv(tokens, KEYS)

    if program < key_programs:
        rows = (program * KEYS + tl.arange(0, KEYS)).to(OFFSET)
        live = rows < tokens
        row_positions = tl.load(positions + rows, mask=live, other=0)
        row_slots = tl.load(slots + rows, mask=live, other=-1)
        weight, bias = load_quarters(norm_weight, True, 0, 1, ARCH), load_quarters(norm_bias, True, 0, 1, ARCH)
        if not AFTER_PROJECT:
            keys = load_quarters(key + rows[:, None] * key_stride, live[:, None], 0, 1, ARCH)
        valid = in_table(row_positions, max_positions)
        table_rows = cos_sin + table_row(row_positions, max_positions).to(OFFSET) * cos_sin_stride
        key_angles = load_angles(table_rows[:, None], ROPE_DIM, INTERLEAVED)
        if AFTER_PROJECT:
            await_inputs(ARCH)
            release_next_kernel(ARCH)
            keys = load_quarters(
                key + rows[:, None] * key_stride, live[:, None], key_part_stride, KEY_PARTS, ARCH
            )
        keys = rope(layer_norm(keys, weight, bias, norm_eps), key_angles, ROPE_DIM, INTERLEAVED)
        if HADAMARD:
            keys = hadamard(keys)

        in_pool = (row_slots >= 0) & (row_slots // PAGE_SIZE < pool_pages)
        pages = cache + (row_slots // PAGE_SIZE).to(OFFSET) * page_stride
        in_page = (row_slots % PAGE_SIZE).to(tl.int32)
        store_keys(keys, valid, pages, in_page, in_pool, POW2_KEY_SCALES, ARCH)
        count_each(counters, BAD_SLOTS, ~in_pool & (row_slots != -1))
        count_each(counters, BAD_POSITIONS, ~valid & (row_slots != -1))
        count_launch(counters, PREPARE_LAUNCHES)
    elif HEADS > 0:
        encode_queries(
            program - key_programs, q, q_token_stride, q_head_stride, q_part_stride, gates, gates_stride,
            key_part_stride, gate_scale, q_fp8, weights, cos_sin, cos_sin_stride, max_positions, positions,
            HEADS, ROPE_DIM, INTERLEAVED, False, HADAMARD, POW2_QUERY_SCALES, AFTER_PROJECT, QUERY_PARTS,
            KEY_PARTS, QUERIES, OFFSET, ARCH,
        )  # fmt: skip


_NO_QUERIES = dict(
    q=None, gates=None, q_fp8=None, weights=None, q_token_stride=0, q_head_stride=0, q_part_stride=0,
    gates_stride=0, gate_scale=0.0, HEADS=0, QUERIES=0, QUERY_PARTS=1,
)  # fmt: skip


class Encoder:
    """The query and key kernel for one encoding.

    Every last dimension is contiguous. Floats are bf16, fp16 or fp32, and integers int32 or int64.
    Both methods take `norm_weight` and `norm_bias` [128], `cos_sin` [positions, rope_dim],
    `positions` and `slots` [tokens], and a uint8 `cache` [pages, 8448]. A key or query at a position
    outside `cos_sin` becomes NaN.
    """

    def __init__(self, encoding: layout.Encoding, target: Target) -> None:
        self._kernel = BoundKernel(
            _prepare_kernel,
            target,
            norm_eps=encoding.norm_eps,
            ROPE_DIM=encoding.rope_dim,
            INTERLEAVED=encoding.rope_interleaved,
            HADAMARD=encoding.hadamard,
            POW2_QUERY_SCALES=encoding.pow2_query_scales,
            POW2_KEY_SCALES=encoding.pow2_key_scales,
            KEYS=KEYS_PER_PROGRAM,
            num_warps=WARPS,
        )

    def prepare(
        self, q: torch.Tensor, key: torch.Tensor, gates: torch.Tensor, after_project: bool = False,
        **tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        """Cache `key` [tokens, 128]. Return `q` [tokens, heads, 128] in e4m3, and its fp32 weights.

        Those are shaped like `gates` [tokens, heads]. With `after_project`, the three may have a first
        dimension of partial sums, and the other tensors must be older than the previous kernel.
        """
        tokens, heads = gates.shape[-2:]
        q_fp8 = torch.empty(q.shape[-3:], dtype=torch.uint8, device=q.device)
        weights = torch.empty(tokens, heads, dtype=torch.float32, device=q.device)
        tile, parts = queries_per_program(tokens), len(q) if q.ndim == 4 else 1
        queries = dict(
            q=q, q_token_stride=q.stride(-3), q_head_stride=q.stride(-2),
            q_part_stride=q.stride(0) if parts > 1 else 0, q_fp8=q_fp8, weights=weights,
            gates=gates, gates_stride=gates.stride(-2), gate_scale=(heads * layout.HEAD_DIM) ** -0.5,
            HEADS=heads, QUERIES=tile, QUERY_PARTS=parts,
        )  # fmt: skip
        self._launch(key, tensors, queries, tokens * -(-heads // tile), after_project, q, gates, q_fp8)
        return q_fp8.view(torch.float8_e4m3fn), weights

    def prepare_keys(self, key: torch.Tensor, **tensors: torch.Tensor) -> None:
        """The key half of `prepare`, for steps in which every row selects all of its keys."""
        self._launch(key, tensors, _NO_QUERIES, 0, False)

    def _launch(
        self, key: torch.Tensor, tensors: dict[str, torch.Tensor], queries: dict[str, Any],
        query_programs: int, after_project: bool, *indexed: torch.Tensor,
    ) -> None:  # fmt: skip
        cache, cos_sin = tensors["cache"], tensors["cos_sin"]
        tokens, parts = key.shape[-2], len(key) if key.ndim == 3 else 1
        if tokens:
            self._kernel(
                -(-tokens // KEYS_PER_PROGRAM) + query_programs, key.device, **tensors, **queries,
                key=key, key_stride=key.stride(-2), key_part_stride=key.stride(0) if parts > 1 else 0,
                page_stride=cache.stride(0), pool_pages=len(cache),
                cos_sin_stride=cos_sin.stride(0), max_positions=len(cos_sin), tokens=tokens,
                AFTER_PROJECT=after_project, KEY_PARTS=parts, OFFSET=offset_type(key, cos_sin, cache, *indexed),
            )  # fmt: skip
