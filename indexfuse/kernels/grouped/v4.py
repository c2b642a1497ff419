"""DeepSeek-V4's query and key paths in one launch. The queries are DSA's, with RoPE on the last dims."""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import PREPARE_LAUNCHES, count_launch
from indexfuse.kernels.common.launch import Launch, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.front.prepare import PAGE_SIZE, encode_queries, queries_per_program, store_keys
from indexfuse.kernels.front.transforms import (
    HEAD_DIM,
    QUARTER,
    hadamard,
    in_table,
    load_angles,
    load_quarters,
    rms_norm,
    rope,
    table_row,
)
from indexfuse.kernels.grouped.groups import (
    GROUP_SIZE,
    TokenInputs,
    Tokens,
    count_bad_coordinates,
    find_member,
    find_page,
    is_whole,
    program_tokens,
)
from indexfuse.kernels.grouped.ring import drop_stale, remember

ROPE_DIM = tl.constexpr(layout.GROUP_ROPE_DIM)
# A token's row: its values as a member of the next group and of its own, then their logits.
ROW_WIDTH = tl.constexpr(4 * layout.HEAD_DIM)


@triton.jit
def _load_member(members, bias, BACK: tl.constexpr, INDEX: tl.constexpr):
    row, present, _ = members[BACK]
    columns = (HEAD_DIM if BACK < GROUP_SIZE else 0) + INDEX * QUARTER + tl.arange(0, QUARTER)[None, :]
    logits = tl.load(row + 2 * HEAD_DIM + columns, mask=present, other=float("-inf")).to(tl.float32)
    logits += tl.load(bias + (2 * GROUP_SIZE - 1 - BACK) % GROUP_SIZE * 2 * HEAD_DIM + columns)
    return tl.load(row + columns, mask=present, other=0.0).to(tl.float32), logits


@triton.jit
def _pool_quarter(members, bias, INDEX: tl.constexpr):
    """Each dim is a softmax-weighted mean over the window."""
    loaded = [_load_member(members, bias, back, INDEX) for back in (0, 1, 2, 3, 4, 5, 6, 7)]
    highest = loaded[0][1]
    for back in tl.static_range(1, len(loaded)):
        highest = tl.maximum(highest, loaded[back][1])
    total = tl.zeros_like(highest)
    mass = tl.zeros_like(highest)
    for back in tl.static_range(len(loaded)):
        share = tl.exp(loaded[back][1] - highest)
        total += share * loaded[back][0]
        mass += share
    return total / mass


@kernel(
    aligned=(
        *("q", "q_token_stride", "q_head_stride", "q_fp8", "rows", "rows_stride", "state_rows"),
        *("bias", "norm_weight", "cos_sin", "cos_sin_stride", "cache", "page_stride"),
    )
)
def _prepare_v4_kernel(
    q, q_token_stride, q_head_stride, gates, gates_stride, gate_scale, q_fp8, weights,
    rows, rows_stride, tokens, positions, requests, coordinates, state_rows, state_tags, state_requests, ring,
    bias, norm_weight, norm_eps, cos_sin, cos_sin_stride, max_positions,
    block_table, table_stride, table_width, cache, page_stride, pool_pages, counters,
    HEADS: tl.constexpr, HADAMARD: tl.constexpr, POW2_QUERY_SCALES: tl.constexpr, POW2_KEY_SCALES: tl.constexpr,
    QUERIES: tl.constexpr, TILE: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    key_programs = tl.cdiv(tokens, TILE)
    if tl.program_id(0) < key_programs:
        inputs = TokenInputs(
            rows, rows_stride, tokens, positions, requests, coordinates, state_rows, state_tags, state_requests,
            ring,
        )  # fmt: skip
        token, position, request, live = program_tokens(inputs, TILE, OFFSET)
        ends_group = live & (position % GROUP_SIZE == GROUP_SIZE - 1)
        members = [
            find_member(inputs, token, position, request, ends_group, counters, back, ROW_WIDTH)
            for back in (0, 1, 2, 3, 4, 5, 6, 7)
        ]
        keys = [_pool_quarter(members, bias, index) for index in (0, 1, 2, 3)]
        keys = rms_norm(keys, load_quarters(norm_weight, True, 0, 1, ARCH), norm_eps)
        first = position + 1 - GROUP_SIZE
        valid, first = is_whole(members) & in_table(first, max_positions), table_row(first, max_positions)
        angles = load_angles((cos_sin + first.to(OFFSET) * cos_sin_stride)[:, None], ROPE_DIM, True)
        keys = rope(keys, angles, ROPE_DIM, True, LAST=True)
        if HADAMARD:
            keys = hadamard(keys)
        page, in_page, in_pool = find_page(
            position, request, ends_group, block_table, table_stride, table_width, pool_pages, PAGE_SIZE,
            counters,
        )  # fmt: skip
        store_keys(keys, valid, cache + page * page_stride, in_page, in_pool, POW2_KEY_SCALES, ARCH)
        count_bad_coordinates(inputs, token, live, max_positions, counters)
        count_launch(counters, PREPARE_LAUNCHES)
    elif HEADS > 0:
        encode_queries(
            tl.program_id(0) - key_programs, q, q_token_stride, q_head_stride, 0, gates, gates_stride, 0,
            gate_scale, q_fp8, weights, cos_sin, cos_sin_stride, max_positions, positions,
            HEADS, ROPE_DIM, True, True, HADAMARD, POW2_QUERY_SCALES, False, 1, 1, QUERIES, OFFSET, ARCH,
        )  # fmt: skip


def prepare_v4(
    encoding: layout.Encoding, q: torch.Tensor, gates: torch.Tensor, inputs: Tokens, target: Target, *,
    bias: torch.Tensor, norm_weight: torch.Tensor, cos_sin: torch.Tensor, cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Cache the key of each group that ends in `inputs`; return e4m3 queries and fp32 weights.

    They are shaped like `q` [tokens, heads, 128] and `gates` [tokens, heads], which may have no heads.
    `inputs.rows` is [tokens, 512], `bias` [4, 256], `norm_weight` [128], `cos_sin` [positions, 64], all
    floats, and `cache` uint8 [pages, 8448].
    """
    tokens, heads, _ = q.shape
    q_fp8 = torch.empty(q.shape, dtype=torch.uint8, device=q.device)
    weights = torch.empty(tokens, heads, dtype=torch.float32, device=q.device)
    if tokens:
        drop_stale(inputs, target)
        query_tile = queries_per_program(tokens)
        Launch(
            _prepare_v4_kernel,
            target,
            inputs.programs + tokens * triton.cdiv(heads, query_tile),
            q.device,
            q=q,
            q_token_stride=q.stride(0),
            q_head_stride=q.stride(1),
            gates=gates,
            gates_stride=gates.stride(0),
            gate_scale=(max(heads, 1) * layout.HEAD_DIM) ** -0.5,
            q_fp8=q_fp8,
            weights=weights,
            **inputs.arguments(cos_sin, cache),
            bias=bias,
            norm_weight=norm_weight,
            norm_eps=encoding.norm_eps,
            HEADS=heads,
            HADAMARD=encoding.hadamard,
            POW2_QUERY_SCALES=encoding.pow2_query_scales,
            POW2_KEY_SCALES=encoding.pow2_key_scales,
            QUERIES=query_tile,
            OFFSET=inputs.offset_type(q, gates, q_fp8, cos_sin, cache),
        )()
        remember(inputs, target)
    return q_fp8.view(torch.float8_e4m3fn), weights
