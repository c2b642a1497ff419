"""QSA's query and key paths in one launch, and the step from selected groups to token positions."""

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import operand_view
from indexfuse.kernels.common.counters import PREPARE_LAUNCHES, count_launch
from indexfuse.kernels.common.launch import Launch, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, encode_fp8, release_next_kernel
from indexfuse.kernels.front.transforms import (
    HEAD_DIM,
    QUARTER,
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
    first_coordinate,
    is_whole,
    program_tokens,
)
from indexfuse.kernels.grouped.ring import drop_stale, remember

ROPE_DIM = tl.constexpr(layout.GROUP_ROPE_DIM)
MAX_TOP_K = tl.constexpr(layout.MAX_TOP_K)
PLACES_PER_PROGRAM = tl.constexpr(1024)


@triton.jit
def _load_member(member, ARCH: tl.constexpr):
    row, present, _ = member
    return [tl.where(present, quarter, 0.0) for quarter in load_quarters(row, present, 0, 1, ARCH)]


@triton.jit
def _encode(
    vectors, valid, norm_weight, norm_eps, axes, cos_sin, cos_sin_stride, max_positions, destination, mask,
    HEIGHT_PAIRS: tl.constexpr, WIDTH_PAIRS: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Normalise, rotate and store. `axes` holds each vector's time, height and width coordinates."""
    for axis in tl.static_range(3):
        valid &= in_table(axes[axis], max_positions)
    axes = [table_row(coordinate, max_positions) for coordinate in axes]
    gains = [1.0 + quarter for quarter in load_quarters(norm_weight, True, 0, 1, ARCH)]
    # With 64 half-split dims, a quarter's column is its pair. Pairs take the axes in turn.
    pair = tl.arange(0, QUARTER)[None, :]
    coordinate = tl.where((pair % 3 == 1) & (pair < 3 * HEIGHT_PAIRS), axes[1][:, None], axes[0][:, None])
    coordinate = tl.where((pair % 3 == 2) & (pair < 3 * WIDTH_PAIRS), axes[2][:, None], coordinate)
    angles = load_angles(cos_sin + coordinate.to(OFFSET) * cos_sin_stride, ROPE_DIM, False)
    vectors = rope(rms_norm(vectors, gains, norm_eps), angles, ROPE_DIM, False)
    for index in tl.static_range(4):
        values = tl.where(valid[:, None], vectors[index], float("nan"))
        if destination.dtype.element_ty == tl.uint8:
            values = encode_fp8(values, ARCH)
        tl.store(destination[:, None] + index * QUARTER + pair, values, mask=mask[:, None])


@kernel(
    aligned=(
        *("q", "q_token_stride", "q_head_stride", "queries", "rows", "rows_stride", "state_rows"),
        *("q_norm_weight", "k_norm_weight", "cos_sin", "cos_sin_stride", "cache", "page_stride"),
    )
)
def _prepare_qsa_kernel(
    q, q_token_stride, q_head_stride, queries, q_norm_weight, k_norm_weight, norm_eps,
    rows, rows_stride, tokens, positions, requests, coordinates, state_rows, state_tags, state_requests, ring,
    cos_sin, cos_sin_stride, max_positions,
    block_table, table_stride, table_width, cache, page_stride, pool_pages, page_keys, counters,
    HEADS: tl.constexpr, HEIGHT_PAIRS: tl.constexpr, WIDTH_PAIRS: tl.constexpr,
    TILE: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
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
            find_member(inputs, token, position, request, ends_group, counters, back, HEAD_DIM)
            for back in (0, 1, 2, 3)
        ]
        a, b, c, d = [_load_member(member, ARCH) for member in members]
        means = [((a[index] + b[index]) + (c[index] + d[index])) / GROUP_SIZE for index in (0, 1, 2, 3)]
        first = [first_coordinate(inputs, token, position, request, ends_group, axis) for axis in (0, 1, 2)]
        page, in_page, in_pool = find_page(
            position, request, ends_group, block_table, table_stride, table_width, pool_pages, page_keys,
            counters,
        )  # fmt: skip
        _encode(
            means, is_whole(members), k_norm_weight, norm_eps, first, cos_sin, cos_sin_stride, max_positions,
            cache + page * page_stride + in_page * HEAD_DIM, in_pool,
            HEIGHT_PAIRS, WIDTH_PAIRS, OFFSET, ARCH,
        )  # fmt: skip
        count_bad_coordinates(inputs, token, live, max_positions, counters)
        count_launch(counters, PREPARE_LAUNCHES)
    elif HEADS > 0:
        vector = (tl.program_id(0) - key_programs).to(OFFSET) * TILE
        vector += tl.arange(0, TILE)
        owner = vector // HEADS
        real = owner < tokens
        source = q + owner * q_token_stride + vector % HEADS * q_head_stride
        # Not `axis` again: Triton cannot compile an `if` whose branches share only a constant's name.
        own = [tl.load(coordinates + row * tokens + owner, mask=real, other=0) for row in (0, 1, 2)]
        _encode(
            load_quarters(source[:, None], real[:, None], 0, 1, ARCH), real, q_norm_weight, norm_eps, own,
            cos_sin, cos_sin_stride, max_positions, queries + vector * HEAD_DIM, real,
            HEIGHT_PAIRS, WIDTH_PAIRS, OFFSET, ARCH,
        )  # fmt: skip


def prepare_qsa(
    encoding: layout.Encoding, q: torch.Tensor, inputs: Tokens, target: Target, *,
    q_norm_weight: torch.Tensor, k_norm_weight: torch.Tensor, cos_sin: torch.Tensor, cache: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """Cache the key of each group that ends in `inputs`; return queries of the cache's dtype.

    They are shaped like `q` [tokens, heads, 128], which may have no heads. `inputs.rows` is [tokens, 128],
    the norm weights [128], `cos_sin` [positions, 64], all floats, and `cache` bf16 or e4m3 [pages, keys, 128].
    """
    tokens, heads, _ = q.shape
    queries = torch.empty(q.shape, dtype=cache.dtype, device=q.device)
    if tokens:
        drop_stale(inputs, target)
        Launch(
            _prepare_qsa_kernel,
            target,
            inputs.programs + triton.cdiv(tokens * heads, inputs.tile),
            q.device,
            q=q,
            q_token_stride=q.stride(0),
            q_head_stride=q.stride(1),
            queries=operand_view(queries),
            q_norm_weight=q_norm_weight,
            k_norm_weight=k_norm_weight,
            norm_eps=encoding.norm_eps,
            **inputs.arguments(cos_sin, operand_view(cache)),
            page_keys=inputs.page_keys,
            HEADS=heads,
            HEIGHT_PAIRS=encoding.mrope_pairs[0],
            WIDTH_PAIRS=encoding.mrope_pairs[1],
            OFFSET=inputs.offset_type(q, queries, cos_sin, cache),
        )()
        remember(inputs, target)
    return queries


@kernel()
def _expand_kernel(groups, k, lengths, out, width, ARCH: tl.constexpr):
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    parts = tl.cdiv(width, PLACES_PER_PROGRAM)
    row = (tl.program_id(0) // parts).to(tl.int64)
    places = tl.program_id(0) % parts * PLACES_PER_PROGRAM + tl.arange(0, PLACES_PER_PROGRAM)
    length = tl.load(lengths + row).to(tl.int32)
    listed = tl.load(groups + row * k + places // GROUP_SIZE, mask=places // GROUP_SIZE < k, other=-1)
    everywhere = tl.arange(0, MAX_TOP_K)
    selected = tl.load(groups + row * k + everywhere, mask=everywhere < k, other=-1) >= 0
    in_tail = places - tl.sum(selected.to(tl.int32)) * GROUP_SIZE
    tail = tl.where(
        (in_tail >= 0) & (in_tail < length % GROUP_SIZE), length - length % GROUP_SIZE + in_tail, -1
    )
    chosen = tl.where(listed >= 0, listed * GROUP_SIZE + places % GROUP_SIZE, tail)
    tl.store(out + row * width + places, chosen, mask=places < width)


def expand_groups(groups: torch.Tensor, lengths: torch.Tensor, target: Target) -> torch.Tensor:
    """int32 [rows, 4 * k + 3]: the tokens of int32 `groups` [rows, k], then the open group's, then -1.

    `lengths` [rows] counts each row's visible tokens.
    """
    rows, k = groups.shape
    out = groups.new_empty(rows, (k + 1) * layout.GROUP_SIZE - 1)
    if rows:
        Launch(
            _expand_kernel,
            target,
            rows * triton.cdiv(out.shape[1], PLACES_PER_PROGRAM.value),
            groups.device,
            groups=groups.contiguous(),
            k=k,
            lengths=lengths.contiguous(),
            out=out,
            width=out.shape[1],
        )()
    return out
