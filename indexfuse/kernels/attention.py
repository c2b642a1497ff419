"""Sparse MLA attention: softmax(scale * q . key) over a row's selected tokens, times their latents.

A row's indices are cut into segments of a fixed size. Each is attended from a fresh start, and the
results are merged in order. One program may take a row's segments in turn, or each may get its own
program. The arithmetic is the same, so a row's bytes do not depend on that choice or on its batch.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from indexfuse.kernels import layout
from indexfuse.kernels.addressing import offset_type
from indexfuse.kernels.checks import (
    INTEGERS,
    check_flags,
    check_heads,
    check_input,
    check_integer,
    check_number,
    kernel_device,
)
from indexfuse.kernels.counters import ATTENTION_LAUNCHES, BAD_SLOTS, count, count_launch, counter_storage
from indexfuse.kernels.latents import (
    BLOCK,
    LATENT_DIM,
    ROPE_DIM,
    Latents,
    check_latents,
    load_block,
    load_rope,
    token_starts,
)
from indexfuse.kernels.launch import INTERPRETED, kernel, launch, target_of
from indexfuse.kernels.paged import operand_view, request_of
from indexfuse.kernels.primitives import await_inputs, device_range, dot, load_unstaged, release_next_kernel

SEGMENT = tl.constexpr(256)
MAX_TOP_K = tl.constexpr(layout.MAX_TOP_K)
# A segment's result for one head: the weighted sum of latents, the highest score and the sum of weights.
PARTIAL_WIDTH = tl.constexpr(layout.LATENT_DIM + 4)
MAX_PARTIAL_BYTES = 256 << 20


@dataclass(frozen=True)
class Tiling:
    """It orders the sums, so it depends on the device and the model alone. Sized to fit, and not measured."""

    keys: int
    heads: int
    warps: int
    stages: int


def _tiling_for(heads: int, device: torch.device) -> Tiling:
    if INTERPRETED:
        return Tiling(keys=SEGMENT.value // 2, heads=16, warps=4, stages=1)
    arch = target_of(device).arch
    if arch // 10 != 9:
        return Tiling(keys=32 if arch else 16, heads=16, warps=4, stages=1)
    # Two sets of sums stay in registers, which 64 heads would overflow.
    return Tiling(keys=64, heads=32, warps=8, stages=2) if heads > 16 else Tiling(64, 16, 4, 2)


@triton.jit
def _merge(total, part):
    """Each is (four blocks of sums [128, heads], highest scores, weights). Explicit FMAs fix the rounding."""
    highest = tl.maximum(total[1], part[1])
    origin = tl.where(highest == float("-inf"), 0.0, highest)
    old, new = tl.exp2(total[1] - origin), tl.exp2(part[1] - origin)
    sums = [tl.fma(total[0][index], old[None, :], part[0][index] * new[None, :]) for index in (0, 1, 2, 3)]
    return sums, highest, tl.fma(total[2], old, part[2] * new)


@triton.jit
def _nothing(HEAD_TILE: tl.constexpr):
    sums = [tl.zeros((BLOCK, HEAD_TILE), tl.float32) for _ in (0, 1, 2, 3)]
    return sums, tl.full((HEAD_TILE,), float("-inf"), tl.float32), tl.zeros((HEAD_TILE,), tl.float32)


@triton.jit
def _block_offsets(INDEX: tl.constexpr):
    return (tl.arange(0, BLOCK) + INDEX * BLOCK)[:, None]


@triton.jit
def _store_output(total, starts, is_head, value_scale):
    factor = tl.where(total[2] == 0, 0.0, value_scale / total[2])
    for index in tl.static_range(4):
        tl.store(starts[None, :] + _block_offsets(index), total[0][index] * factor[None, :], is_head[None, :])


@triton.jit
def _attend_tile(
    state, queries, q_rope, keys, values, page, in_page, present, scale,
    SCALED: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    # Tokens and dims are the long sides of both products, so few heads waste no tensor-core rows.
    starts = token_starts(keys, page, in_page, OFFSET)
    blocks = [load_block(starts, present, index, SCALED, ARCH) for index in (0, 1, 2, 3)]
    scores = dot(load_rope(starts, present, SCALED, ARCH), q_rope)
    for index in tl.static_range(4):
        scores = dot(blocks[index], queries[index], scores)
    scores = tl.where(present[:, None], scores * scale, float("-inf"))
    highest = tl.maximum(state[1], tl.max(scores, axis=0))
    origin = tl.where(highest == float("-inf"), 0.0, highest)
    old, weights = tl.exp2(state[1] - origin), tl.exp2(scores - origin[None, :])
    if values.base is not None:
        starts = token_starts(values, page, in_page, OFFSET)
        blocks = [load_block(starts, present, index, False, ARCH) for index in (0, 1, 2, 3)]
    rounded = weights.to(tl.bfloat16)
    sums = [dot(tl.trans(blocks[index]), rounded, state[0][index] * old[None, :]) for index in (0, 1, 2, 3)]
    return sums, highest, tl.fma(state[2], old, tl.sum(weights, axis=0))


@kernel(
    aligned=(
        *("q_latent", "q_row_stride", "q_head_stride", "q_rope", "rope_row_stride", "rope_head_stride"),
        *("keys", "key_page_stride", "key_slot_stride", "values", "value_page_stride", "value_slot_stride"),
        *("out", "partials"),
    )
)
def _attention_kernel(
    q_latent, q_row_stride, q_head_stride, q_rope, rope_row_stride, rope_head_stride, heads,
    keys, key_page_stride, key_slot_stride, values, value_page_stride, value_slot_stride, pool_pages,
    indices, indices_stride, k, block_table, table_stride, table_rows, table_width, requests,
    scale, value_scale, out, partials, parts, counters,
    PAGE_SIZE: tl.constexpr, SCALED: tl.constexpr, KEY_TILE: tl.constexpr, HEAD_TILE: tl.constexpr,
    STAGES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """`parts` is 1, or the number of segments. It is no constant, so that both run the same instructions."""
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    head_tiles = tl.cdiv(heads, HEAD_TILE)
    head = tl.program_id(0) % head_tiles * HEAD_TILE + tl.arange(0, HEAD_TILE)
    part = tl.program_id(0) // head_tiles % parts
    row = (tl.program_id(0) // head_tiles // parts).to(tl.int64)
    # Padding repeats the last head.
    read = tl.minimum(head, heads - 1).to(tl.int64)[None, :]
    first = q_latent + row * q_row_stride + read * q_head_stride
    queries = [tl.load(first + _block_offsets(index)) for index in (0, 1, 2, 3)]
    rope = tl.load(q_rope + row * rope_row_stride + read * rope_head_stride + tl.arange(0, ROPE_DIM)[:, None])

    listed, everywhere = indices + row * indices_stride, tl.arange(0, MAX_TOP_K)
    end = tl.max(tl.where(tl.load(listed + everywhere, mask=everywhere < k, other=-1) >= 0, everywhere + 1, 0))
    if parts > 1:
        end = tl.minimum(end, (part + 1) * SEGMENT)
    if block_table is not None:
        request = request_of(row, True, requests, 0, 1, table_rows)
        table_row = block_table + tl.maximum(request, 0).to(tl.int64) * table_stride

    total = _nothing(HEAD_TILE)
    missing = tl.zeros((KEY_TILE,), tl.int32)
    for segment in device_range(part * SEGMENT, end, SEGMENT):
        state = _nothing(HEAD_TILE)
        for start in device_range(segment, tl.minimum(segment + SEGMENT, end), KEY_TILE, num_stages=STAGES):
            places = start + tl.arange(0, KEY_TILE)
            token = load_unstaged(listed + tl.minimum(places, k - 1), ARCH)
            wanted = (places < end) & (token >= 0)
            page, in_page, present = tl.maximum(token, 0) // PAGE_SIZE, tl.maximum(token, 0) % PAGE_SIZE, wanted
            if block_table is not None:
                present &= (request >= 0) & (page < table_width)
                page = load_unstaged(table_row + tl.minimum(page, table_width - 1), ARCH)
            present &= (page >= 0) & (page < pool_pages)
            missing += (wanted & ~present).to(tl.int32)
            state = _attend_tile(
                state, queries, rope, Latents(keys, key_page_stride, key_slot_stride),
                Latents(values, value_page_stride, value_slot_stride), page, in_page, present, scale,
                SCALED, OFFSET, ARCH,
            )  # fmt: skip
        total = _merge(total, state)

    if parts == 1:
        _store_output(total, out + (row * heads + head) * LATENT_DIM, head < heads, value_scale)
    else:
        starts = partials + ((row * parts + part) * heads + head) * PARTIAL_WIDTH
        for index in tl.static_range(4):
            tl.store(starts[None, :] + _block_offsets(index), total[0][index], (head < heads)[None, :])
        tl.store(starts + LATENT_DIM, total[1], head < heads)
        tl.store(starts + LATENT_DIM + 1, total[2], head < heads)
    count(counters, BAD_SLOTS, tl.where(tl.program_id(0) % head_tiles == 0, tl.sum(missing), 0))
    count_launch(counters, ATTENTION_LAUNCHES)


@kernel(aligned=("out", "partials"))
def _merge_kernel(partials, parts, heads, value_scale, out, HEAD_TILE: tl.constexpr, ARCH: tl.constexpr):
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    head_tiles = tl.cdiv(heads, HEAD_TILE)
    head = tl.program_id(0) % head_tiles * HEAD_TILE + tl.arange(0, HEAD_TILE)
    row = (tl.program_id(0) // head_tiles).to(tl.int64)
    total = _nothing(HEAD_TILE)
    for part in device_range(0, parts):
        starts = partials + ((row * parts + part) * heads + tl.minimum(head, heads - 1)) * PARTIAL_WIDTH
        sums = [tl.load(starts[None, :] + _block_offsets(index)) for index in (0, 1, 2, 3)]
        total = _merge(total, (sums, tl.load(starts + LATENT_DIM), tl.load(starts + LATENT_DIM + 1)))
    _store_output(total, out + (row * heads + head) * LATENT_DIM, head < heads, value_scale)


def _checked_table(
    block_table: torch.Tensor | None, requests: torch.Tensor | None, rows: int, device: torch.device
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if block_table is None:
        if requests is not None:
            raise ValueError("requests needs a block_table.")
        return None, None
    shape = (rows if requests is None else "requests", "pages")
    block_table = check_input("block_table", block_table, shape, INTEGERS, device)
    if rows and not block_table.numel():
        raise ValueError("block_table must name at least one page.")
    return block_table, None if requests is None else check_input(
        "requests", requests, (rows,), INTEGERS, device
    )


def sparse_attention(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    keys: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    *,
    values: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    requests: torch.Tensor | None = None,
    cache_scale: float = 1.0,
    split: bool | None = None,
) -> torch.Tensor:
    """bf16 [rows, heads, 512]: each row's attention over the tokens in `indices`. An empty row gives zeros.

    Indices are slots of `keys`, or with `block_table` positions in request `requests[row]`. Negative
    ones are skipped. `split` changes only the speed. By default, steps that would idle the GPU split.
    """
    device = kernel_device("q_latent", q_latent)
    q_latent = check_input(
        "q_latent", q_latent, ("rows", "heads", layout.LATENT_DIM), (torch.bfloat16,), device
    )
    rows, heads, _ = q_latent.shape
    check_heads("q_latent", heads)
    q_rope = check_input("q_rope", q_rope, (rows, heads, layout.LATENT_ROPE_DIM), (torch.bfloat16,), device)
    check_latents(keys, values, device)
    indices = check_input("indices", indices, (rows, "k"), INTEGERS, device)
    check_integer("The width of indices", indices.shape[1], 1, layout.MAX_TOP_K)
    block_table, requests = _checked_table(block_table, requests, rows, device)
    check_number("scale", scale)
    check_number("cache_scale", cache_scale)
    check_flags(split=False if split is None else split)

    out = q_latent.new_empty(q_latent.shape)
    if not rows:
        return out
    tiling = _tiling_for(heads, device)
    programs, parts = rows * triton.cdiv(heads, tiling.heads), triton.cdiv(indices.shape[1], SEGMENT.value)
    if split is None:
        split = programs < target_of(device).multiprocessors
    partial_count = rows * parts * heads * PARTIAL_WIDTH.value
    if not split or 4 * partial_count > MAX_PARTIAL_BYTES:
        parts = 1
    shared = {
        "partials": out.new_empty(partial_count if parts > 1 else 4, dtype=torch.float32),
        "parts": parts,
        "heads": heads,
        "value_scale": float(cache_scale),
        "out": out,
    }
    read_values = keys if values is None else values
    launch(
        _attention_kernel,
        programs * parts,
        device,
        **shared,
        q_latent=q_latent,
        q_row_stride=q_latent.stride(0),
        q_head_stride=q_latent.stride(1),
        q_rope=q_rope,
        rope_row_stride=q_rope.stride(0),
        rope_head_stride=q_rope.stride(1),
        keys=operand_view(keys),
        key_page_stride=keys.stride(0),
        key_slot_stride=keys.stride(1),
        values=None if values is None else operand_view(values),
        value_page_stride=read_values.stride(0),
        value_slot_stride=read_values.stride(1),
        pool_pages=len(keys),
        indices=indices,
        indices_stride=indices.stride(0),
        k=indices.shape[1],
        block_table=block_table,
        table_stride=0 if block_table is None else block_table.stride(0),
        table_rows=0 if block_table is None else block_table.shape[0],
        table_width=0 if block_table is None else block_table.shape[1],
        requests=requests,
        scale=scale * cache_scale * math.log2(math.e),
        counters=counter_storage(device),
        PAGE_SIZE=keys.shape[1],
        SCALED=keys.dtype == torch.uint8,
        KEY_TILE=tiling.keys,
        HEAD_TILE=tiling.heads,
        STAGES=tiling.stages if values is None else 1,
        OFFSET=offset_type(keys, read_values),
        num_warps=tiling.warps,
    )
    if parts > 1:
        merged = tiling.heads if INTERPRETED else 1
        launch(_merge_kernel, rows * triton.cdiv(heads, merged), device, **shared, HEAD_TILE=merged)
    return out
