"""The query and key paths in one launch: its first programs write keys, the rest encode queries."""

import torch
import triton
import triton.language as tl

from indexfuse.indexer.checks import FLOATS, INTEGERS, check_cache, check_heads, check_input, kernel_device
from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.counters import (
    BAD_POSITIONS,
    BAD_SLOTS,
    PREPARE_LAUNCHES,
    count_each,
    count_launch,
    counter_storage,
)
from indexfuse.kernels.common.launch import INTERPRETED, kernel, launch
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.front.transforms import (
    HEAD_DIM,
    add_splits,
    hadamard,
    layer_norm,
    load_angles,
    load_quarters,
    load_splits,
    rope,
    store_fp8,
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
def store_keys(keys, pages, in_page, mask, POW2_SCALES: tl.constexpr, ARCH: tl.constexpr):
    scales = store_fp8(keys, (pages + in_page * HEAD_DIM)[:, None], mask[:, None], POW2_SCALES, ARCH)
    tl.store((pages + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32)) + in_page, scales, mask=mask)


@triton.jit
def encode_queries(
    program, q, q_token_stride, q_head_stride, q_split_stride, gates, gates_stride, gates_split_stride,
    gate_scale, q_fp8, weights, cos_sin, cos_sin_stride, max_positions, positions,
    HEADS: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, ROPE_LAST: tl.constexpr,
    HADAMARD: tl.constexpr, POW2_QUERY_SCALES: tl.constexpr, AFTER_PROJECT: tl.constexpr,
    QUERY_SPLITS: tl.constexpr, GATE_SPLITS: tl.constexpr, QUERIES: tl.constexpr,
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
    position = tl.where((position >= 0) & (position < max_positions), position, 0)
    angles = load_angles(cos_sin + position.to(OFFSET) * cos_sin_stride, ROPE_DIM, INTERLEAVED)
    if AFTER_PROJECT:
        await_inputs(ARCH)
        release_next_kernel(ARCH)
    head_gates = load_splits(gates + token * gates_stride + heads, real, gates_split_stride, GATE_SPLITS)
    if AFTER_PROJECT:
        queries = load_quarters(source, real[:, None], q_split_stride, QUERY_SPLITS, ARCH)
    queries = rope(queries, angles, ROPE_DIM, INTERLEAVED, ROPE_LAST)
    if HADAMARD:
        queries = hadamard(queries)
    vectors = token * HEADS + heads
    scales = store_fp8(queries, q_fp8 + vectors[:, None] * HEAD_DIM, real[:, None], POW2_QUERY_SCALES, ARCH)
    tl.store(weights + vectors, add_splits(head_gates) * gate_scale * scales, mask=real)


@kernel(
    aligned=(
        *("q", "q_token_stride", "q_head_stride", "q_split_stride", "q_fp8"),
        *("key", "key_stride", "key_split_stride"),
        *("norm_weight", "norm_bias", "cos_sin", "cos_sin_stride", "cache", "page_stride"),
    )
)
def _prepare_kernel(
    q, q_token_stride, q_head_stride, q_split_stride, gates, gates_stride, gate_scale, q_fp8, weights,
    key, key_stride, key_split_stride, norm_weight, norm_bias, norm_eps, slots, cache, page_stride, pool_pages,
    cos_sin, cos_sin_stride, max_positions, positions, tokens, counters,
    HEADS: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, HADAMARD: tl.constexpr,
    POW2_QUERY_SCALES: tl.constexpr, POW2_KEY_SCALES: tl.constexpr,
    AFTER_PROJECT: tl.constexpr, QUERY_SPLITS: tl.constexpr, KEY_SPLITS: tl.constexpr,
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
        in_table = (row_positions >= 0) & (row_positions < max_positions)
        table_rows = cos_sin + tl.where(in_table, row_positions, 0).to(OFFSET) * cos_sin_stride
        key_angles = load_angles(table_rows[:, None], ROPE_DIM, INTERLEAVED)
        if AFTER_PROJECT:
            await_inputs(ARCH)
            release_next_kernel(ARCH)
            keys = load_quarters(
                key + rows[:, None] * key_stride, live[:, None], key_split_stride, KEY_SPLITS, ARCH
            )
        keys = rope(layer_norm(keys, weight, bias, norm_eps), key_angles, ROPE_DIM, INTERLEAVED)
        if HADAMARD:
            keys = hadamard(keys)

        in_pool = (row_slots >= 0) & (row_slots // PAGE_SIZE < pool_pages)
        pages = cache + (row_slots // PAGE_SIZE).to(OFFSET) * page_stride
        in_page = (row_slots % PAGE_SIZE).to(tl.int32)
        store_keys(keys, pages, in_page, in_pool, POW2_KEY_SCALES, ARCH)
        count_each(counters, BAD_SLOTS, ~in_pool & (row_slots != -1))
        count_each(counters, BAD_POSITIONS, ~in_table & (row_slots != -1))
        count_launch(counters, PREPARE_LAUNCHES)
    elif HEADS > 0:
        encode_queries(
            program - key_programs, q, q_token_stride, q_head_stride, q_split_stride, gates, gates_stride,
            key_split_stride, gate_scale, q_fp8, weights, cos_sin, cos_sin_stride, max_positions, positions,
            HEADS, ROPE_DIM, INTERLEAVED, False, HADAMARD, POW2_QUERY_SCALES, AFTER_PROJECT, QUERY_SPLITS,
            KEY_SPLITS, QUERIES, OFFSET, ARCH,
        )  # fmt: skip


def prepare(
    encoding: layout.Encoding,
    q: torch.Tensor,
    key: torch.Tensor,
    gates: torch.Tensor,
    *,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Write `key` to the cache; return FP8 queries and the fp32 weight of each head's score."""
    device = kernel_device("q", q)
    q = check_input("q", q, ("tokens", "heads", layout.HEAD_DIM), FLOATS, device)
    tokens, heads, _ = q.shape
    check_heads("q", heads)
    key = check_input("key", key, (tokens, layout.HEAD_DIM), FLOATS, device)
    gates = check_input("gates", gates, (tokens, heads), FLOATS, device)
    return _with_queries(
        encoding,
        q[None],
        key[None],
        gates[None],
        after_project=False,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        cos_sin=cos_sin,
        positions=positions,
        slots=slots,
        cache=cache,
    )


def prepare_splits(
    encoding: layout.Encoding, q: torch.Tensor, key: torch.Tensor, gates: torch.Tensor, **tensors: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`prepare` of sums over the first dimension, such as `project` has just launched.

    All but q, key and gates must be complete when the previous kernel starts: they are read early.
    """
    return _with_queries(encoding, q, key, gates, after_project=True, **tensors)


def _with_queries(
    encoding: layout.Encoding,
    q: torch.Tensor,
    key: torch.Tensor,
    gates: torch.Tensor,
    *,
    after_project: bool,
    **tensors: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    q_fp8 = torch.empty(q.shape[1:], dtype=torch.uint8, device=q.device)
    weights = torch.empty(gates.shape[1:], dtype=torch.float32, device=q.device)
    _run(encoding, (q, gates, q_fp8, weights), key, after_project, **tensors)
    return q_fp8.view(torch.float8_e4m3fn), weights


def prepare_keys(
    encoding: layout.Encoding,
    key: torch.Tensor,
    *,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> None:
    """The key half of `prepare`, for steps in which every row selects all of its keys."""
    key = check_input("key", key, ("tokens", layout.HEAD_DIM), FLOATS, kernel_device("key", key))
    _run(encoding, None, key[None], False, norm_weight, norm_bias, cos_sin, positions, slots, cache)


def _run(
    encoding: layout.Encoding,
    queries: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] | None,
    key: torch.Tensor,
    after_project: bool,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> None:
    device, tokens = key.device, key.shape[1]
    norm_weight = check_input("norm_weight", norm_weight, (layout.HEAD_DIM,), FLOATS, device)
    norm_bias = check_input("norm_bias", norm_bias, (layout.HEAD_DIM,), FLOATS, device)
    cos_sin = check_input("cos_sin", cos_sin, ("positions", encoding.rope_dim), FLOATS, device)
    positions = check_input("positions", positions, (tokens,), INTEGERS, device)
    slots = check_input("slots", slots, (tokens,), INTEGERS, device)
    check_cache(cache, device)
    if len(cos_sin) == 0:
        raise ValueError("cos_sin must have at least one row.")
    if tokens == 0:
        return

    q, gates, q_fp8, weights = queries or (None, None, None, None)
    heads = 0 if q is None else q.shape[2]
    query_tile = queries_per_program(tokens) if heads else 0
    query_programs = tokens * triton.cdiv(heads, query_tile) if heads else 0
    launch(
        _prepare_kernel,
        triton.cdiv(tokens, KEYS_PER_PROGRAM) + query_programs,
        device,
        q=q,
        q_token_stride=0 if q is None else q.stride(1),
        q_head_stride=0 if q is None else q.stride(2),
        q_split_stride=0 if q is None or len(q) == 1 else q.stride(0),
        gates=gates,
        gates_stride=0 if gates is None else gates.stride(1),
        gate_scale=(heads * layout.HEAD_DIM) ** -0.5 if heads else 0.0,
        q_fp8=q_fp8,
        weights=weights,
        key=key,
        key_stride=key.stride(1),
        key_split_stride=0 if len(key) == 1 else key.stride(0),
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        norm_eps=encoding.norm_eps,
        slots=slots,
        cache=cache,
        page_stride=cache.stride(0),
        pool_pages=len(cache),
        cos_sin=cos_sin,
        cos_sin_stride=cos_sin.stride(0),
        max_positions=len(cos_sin),
        positions=positions,
        tokens=tokens,
        counters=counter_storage(device),
        HEADS=heads,
        ROPE_DIM=encoding.rope_dim,
        INTERLEAVED=encoding.rope_interleaved,
        HADAMARD=encoding.hadamard,
        POW2_QUERY_SCALES=encoding.pow2_query_scales,
        POW2_KEY_SCALES=encoding.pow2_key_scales,
        AFTER_PROJECT=after_project,
        QUERY_SPLITS=1 if q is None else len(q),
        KEY_SPLITS=len(key),
        KEYS=KEYS_PER_PROGRAM,
        QUERIES=query_tile,
        OFFSET=offset_type(key, cos_sin, cache, *(queries or ())),
        num_warps=WARPS,
    )
