"""The query and key paths in one launch: its first programs write keys, the rest encode queries."""

from typing import Any, NamedTuple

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
from indexfuse.kernels.common.launch import INTERPRETED, Launch, Place, Target, kernel
from indexfuse.kernels.common.plans import by_layout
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
    OFFSET: tl.constexpr, ARCH: tl.constexpr, COMPLEX: tl.constexpr = False,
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
    angles = load_angles(cos_sin + position.to(OFFSET) * cos_sin_stride, ROPE_DIM, INTERLEAVED, COMPLEX)
    if AFTER_PROJECT:
        await_inputs(ARCH)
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


class KeyTensors(NamedTuple):
    """`norm_weight` and `norm_bias` [128], `cos_sin` [positions, rope_dim] and a uint8 `cache` [pages, 8448].

    `slots` [tokens] says how many tokens there are. `positions` and the projections may have more.
    """

    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    cos_sin: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    cache: torch.Tensor


class Encoder:
    """The query and key kernel for one encoding. A key or query at a position outside `cos_sin` becomes NaN.

    Every last dimension is contiguous. Floats are bf16, fp16 or fp32, and integers int32 or int64.
    """

    def __init__(self, encoding: layout.Encoding, target: Target) -> None:
        self._constants = (encoding, target)

    def prepare(
        self, q: torch.Tensor, key: torch.Tensor, gates: torch.Tensor | None, tensors: KeyTensors,
        after_project: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        """Cache `key` [tokens, 128]. Return `q` [tokens, heads, 128] in e4m3, and its fp32 weights.

        Those are shaped like `gates` [tokens, heads]. If that is None, the gates are further columns of
        `key`. `q` may come as [tokens, heads * 128]. With `after_project`, the projections may have a first
        dimension of partial sums, and `tensors` must be older than the previous kernel.
        """
        launch, (tokens, heads) = _plan(*self._constants, q, key, gates, tensors, after_project)
        q_fp8 = q.new_empty((tokens, heads, layout.HEAD_DIM), dtype=torch.float8_e4m3fn)
        weights = q.new_empty((tokens, heads), dtype=torch.float32)
        if tokens:
            launch(dict(tensors._asdict(), q=q, key=key, gates=gates, q_fp8=q_fp8, weights=weights))
        return q_fp8, weights

    def prepare_keys(self, key: torch.Tensor, tensors: KeyTensors) -> None:
        """The key half of `prepare`, for steps in which every row selects all of its keys."""
        launch, (tokens, _) = _plan(*self._constants, None, key, None, tensors, False)
        if tokens:
            launch(dict(tensors._asdict(), key=key))


@by_layout
def _plan(
    encoding: layout.Encoding, target: Target, q: torch.Tensor | None, key: torch.Tensor,
    gates: torch.Tensor | None, tensors: KeyTensors, after_project: bool,
) -> tuple[Launch, tuple[int, int]]:  # fmt: skip
    """The launch, and the shape of its weights."""
    tokens, cache, cos_sin = len(tensors.slots), tensors.cache, tensors.cos_sin
    # Checked once a layout, because the kernel would read past the tensors' ends.
    if tokens > (
        rows := min(len(tensors.positions), key.shape[-2], tokens if q is None else q.shape[key.ndim - 2])
    ):
        raise RuntimeError(f"indexfuse: the step has {tokens} slots, but its layer has {rows} tokens.")
    key_parts, indexed = len(key) if key.ndim == 3 else 1, [key, cos_sin, cache]
    queries: dict[str, Any] = _NO_QUERIES
    programs, heads = triton.cdiv(tokens, KEYS_PER_PROGRAM), 0
    if q is not None:
        if q.ndim == key.ndim:
            q = q.unflatten(-1, (-1, layout.HEAD_DIM))
        heads, tile, parts = q.shape[-2], queries_per_program(tokens), len(q) if q.ndim == 4 else 1
        programs += tokens * triton.cdiv(heads, tile)
        indexed += [q, key if gates is None else gates, torch.empty(q.shape[-3:], device="meta")]
        queries = dict(
            q_token_stride=q.stride(-3), q_head_stride=q.stride(-2),
            q_part_stride=q.stride(0) if parts > 1 else 0,
            gates=Place("key", layout.HEAD_DIM) if gates is None else Place("gates"),
            gates_stride=(key if gates is None else gates).stride(-2),
            gate_scale=(heads * layout.HEAD_DIM) ** -0.5, HEADS=heads, QUERIES=tile, QUERY_PARTS=parts,
        )  # fmt: skip
    launch = Launch(
        _prepare_kernel, target, programs, key.device, **queries,
        key_stride=key.stride(-2), key_part_stride=key.stride(0) if key_parts > 1 else 0,
        norm_eps=encoding.norm_eps, page_stride=cache.stride(0), pool_pages=len(cache),
        cos_sin_stride=cos_sin.stride(0), max_positions=len(cos_sin), tokens=tokens,
        ROPE_DIM=encoding.rope_dim, INTERLEAVED=encoding.rope_interleaved, HADAMARD=encoding.hadamard,
        POW2_QUERY_SCALES=encoding.pow2_query_scales, POW2_KEY_SCALES=encoding.pow2_key_scales,
        AFTER_PROJECT=after_project, KEY_PARTS=key_parts, KEYS=KEYS_PER_PROGRAM, OFFSET=offset_type(*indexed),
        num_warps=WARPS,
    )  # fmt: skip
    return launch, (tokens, heads)
