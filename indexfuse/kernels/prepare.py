"""The query and key paths in one launch: its first programs write keys, the rest encode queries."""

import torch
import triton
import triton.language as tl

from indexfuse.kernels import layout
from indexfuse.kernels.addressing import offset_type
from indexfuse.kernels.checks import (
    FLOATS,
    INTEGERS,
    check_cache,
    check_heads,
    check_input,
    kernel_device,
)
from indexfuse.kernels.counters import (
    BAD_POSITIONS,
    BAD_SLOTS,
    PREPARE_LAUNCHES,
    count,
    count_launch,
    counter_storage,
)
from indexfuse.kernels.launch import INTERPRETED, kernel, launch
from indexfuse.kernels.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.transforms import HEAD_DIM, hadamard, layer_norm, quantize, rope

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)

# The interpreter pays for each program, not for each element.
VECTORS_PER_PROGRAM = 256 if INTERPRETED else 8
WARPS = 4


@triton.jit
def _store_keys(codes, scales, slots, cache, page_stride, pool_pages, counters, OFFSET: tl.constexpr):
    in_pool = (slots >= 0) & (slots // PAGE_SIZE < pool_pages)
    pages = cache + (slots // PAGE_SIZE).to(OFFSET) * page_stride
    in_page = (slots % PAGE_SIZE).to(tl.int32)
    dims = tl.arange(0, HEAD_DIM)[None, :]
    tl.store((pages + in_page * HEAD_DIM)[:, None] + dims, codes, mask=in_pool[:, None])
    page_scales = (pages + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32))
    tl.store(page_scales + in_page, scales, mask=in_pool)
    count(counters, BAD_SLOTS, tl.sum((~in_pool & (slots != -1)).to(tl.int32)))


@kernel(
    aligned=(
        *("q", "q_token_stride", "q_head_stride", "q_fp8", "key", "key_stride"),
        *("norm_weight", "norm_bias", "cos_sin", "cos_sin_stride", "cache", "page_stride"),
    )
)
def _prepare_kernel(
    q, q_token_stride, q_head_stride, gates, gates_stride, gate_scale, q_fp8, weights,
    key, key_stride, norm_weight, norm_bias, norm_eps, slots, cache, page_stride, pool_pages,
    cos_sin, cos_sin_stride, max_positions, positions, tokens, counters,
    HEADS: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, HADAMARD: tl.constexpr,
    POW2_QUERY_SCALES: tl.constexpr, POW2_KEY_SCALES: tl.constexpr,
    VECTORS: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    program = tl.program_id(0)
    key_programs = tl.cdiv(tokens, VECTORS)
    dims = tl.arange(0, HEAD_DIM)[None, :]

    if program < key_programs:
        rows = (program * VECTORS + tl.arange(0, VECTORS)).to(OFFSET)
        live = rows < tokens
        row_positions = tl.load(positions + rows, mask=live, other=0)
        row_slots = tl.load(slots + rows, mask=live, other=-1)
        keys = tl.load(key + rows[:, None] * key_stride + dims, mask=live[:, None], other=0.0)
        keys = layer_norm(keys.to(tl.float32), norm_weight, norm_bias, norm_eps)
        in_table = (row_positions >= 0) & (row_positions < max_positions)
        table_rows = cos_sin + tl.where(in_table, row_positions, 0).to(OFFSET) * cos_sin_stride
        keys = rope(keys, table_rows[:, None], ROPE_DIM, INTERLEAVED)
        if HADAMARD:
            keys = hadamard(keys)
        key_codes, key_scales = quantize(keys, POW2_KEY_SCALES, ARCH)
        _store_keys(key_codes, key_scales, row_slots, cache, page_stride, pool_pages, counters, OFFSET)
        count(counters, BAD_POSITIONS, tl.sum((~in_table & (row_slots != -1)).to(tl.int32)))
        count_launch(counters, PREPARE_LAUNCHES)
    elif HEADS > 0:
        PROGRAMS_PER_TOKEN: tl.constexpr = (HEADS + VECTORS - 1) // VECTORS
        token = ((program - key_programs) // PROGRAMS_PER_TOKEN).to(OFFSET)
        heads = (program - key_programs) % PROGRAMS_PER_TOKEN * VECTORS + tl.arange(0, VECTORS)
        real = heads < HEADS
        position = tl.load(positions + token)
        head_gates = tl.load(gates + token * gates_stride + heads, mask=real, other=0.0)
        source = q + token * q_token_stride + heads.to(OFFSET)[:, None] * q_head_stride
        queries = tl.load(source + dims, mask=real[:, None], other=0.0).to(tl.float32)
        position = tl.where((position >= 0) & (position < max_positions), position, 0)
        queries = rope(queries, cos_sin + position.to(OFFSET) * cos_sin_stride, ROPE_DIM, INTERLEAVED)
        if HADAMARD:
            queries = hadamard(queries)
        codes, scales = quantize(queries, POW2_QUERY_SCALES, ARCH)
        vectors = token * HEADS + heads
        tl.store(q_fp8 + vectors[:, None] * HEAD_DIM + dims, codes, mask=real[:, None])
        tl.store(weights + vectors, head_gates.to(tl.float32) * gate_scale * scales, mask=real)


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
    q_fp8 = torch.empty(q.shape, dtype=torch.uint8, device=device)
    weights = torch.empty(gates.shape, dtype=torch.float32, device=device)
    queries = (q, gates, q_fp8, weights)
    _run(encoding, queries, key, norm_weight, norm_bias, cos_sin, positions, slots, cache)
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
    _run(encoding, None, key, norm_weight, norm_bias, cos_sin, positions, slots, cache)


def _run(
    encoding: layout.Encoding,
    queries: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] | None,
    key: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> None:
    device, tokens = key.device, key.shape[0]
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
    heads = 0 if q is None else q.shape[1]
    launch(
        _prepare_kernel,
        triton.cdiv(tokens, VECTORS_PER_PROGRAM) + tokens * triton.cdiv(heads, VECTORS_PER_PROGRAM),
        device,
        q=q,
        q_token_stride=0 if q is None else q.stride(0),
        q_head_stride=0 if q is None else q.stride(1),
        gates=gates,
        gates_stride=0 if gates is None else gates.stride(0),
        gate_scale=(heads * layout.HEAD_DIM) ** -0.5 if heads else 0.0,
        q_fp8=q_fp8,
        weights=weights,
        key=key,
        key_stride=key.stride(0),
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
        VECTORS=VECTORS_PER_PROGRAM,
        OFFSET=offset_type(key, cos_sin, cache, *(queries or ())),
        num_warps=WARPS,
    )
