"""Sparse MLA attention: softmax(scale * q . key) over a row's selected tokens, times their latents."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from indexfuse.kernels.attention.latents import (
    ALIGNED,
    BLOCK,
    ROPE_DIM,
    Latents,
    Paging,
    load_block,
    load_rope,
    locate,
    token_starts,
)
from indexfuse.kernels.attention.segments import (
    PARTIAL_WIDTH,
    SEGMENT,
    WINDOW,
    _merge_kernel,
    merge,
    nothing,
    partial_starts,
    program_share,
    raise_highest,
    store_blocks,
    store_output,
    store_weights,
)
from indexfuse.kernels.common.addressing import dense, offset_type, operand_view
from indexfuse.kernels.common.counters import ATTENTION_LAUNCHES, BAD_SLOTS, count, count_launch
from indexfuse.kernels.common.launch import INTERPRETED, KNOWN_TRITON, Launch, Target, kernel
from indexfuse.kernels.common.primitives import (
    await_inputs,
    device_range,
    dot,
    load_unstaged,
    release_next_kernel,
)

MAX_PARTIAL_BYTES = 256 << 20
# Each divides the segments that Hopper's kernel lists at a time.
PART_SEGMENTS = (1, 2, 4)


@dataclass(frozen=True)
class Tiling:
    """`keys` orders the sums, so it depends on the device and the cache alone."""

    keys: int
    heads: int
    warps: int


def _is_aligned(tensor: torch.Tensor) -> bool:
    return not any(address % 16 for address in (tensor.data_ptr(), *tensor.stride()[:2]))


def _aligned(queries: torch.Tensor) -> torch.Tensor:
    """A copy where needed, because taking the other kernel would change the bytes."""
    return queries if _is_aligned(queries) else queries.clone(memory_format=torch.contiguous_format)


def _suits_hopper(keys: torch.Tensor, values: torch.Tensor | None, target: Target) -> bool:
    """Its asynchronous copies need aligned tokens, and its language changes between releases."""
    return (
        target.arch == 90
        and KNOWN_TRITON
        and values is None
        and keys.dtype != torch.float8_e4m3fn
        and _is_aligned(keys)
    )


def _tiling_for(heads: int, keys: torch.Tensor, on_hopper: bool, target: Target) -> Tiling:
    if on_hopper:
        few_warps = heads <= 16 and keys.dtype == torch.bfloat16
        return Tiling(
            keys=64, heads=min(max(triton.next_power_of_2(heads), 16), 64), warps=4 if few_warps else 8
        )
    if INTERPRETED:
        return Tiling(keys=SEGMENT.value // 2, heads=16, warps=4)
    # Sized to fit the smallest shared memory, and not measured.
    return Tiling(keys=32 if target.arch else 16, heads=16, warps=4)


def _span_for(programs: int, k: int, in_parts: bool | None, target: Target) -> int:
    """How many of a row's indices one program takes. A second wave would cost more than it saves."""
    spans = [] if in_parts is False else [count * SEGMENT.value for count in PART_SEGMENTS]
    fitting = (span for span in spans if span < k and programs * triton.cdiv(k, span) <= target.multiprocessors)
    return next(fitting, SEGMENT.value if in_parts else k)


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
    highest, origin, old = raise_highest(state[1], tl.max(scores, axis=0))
    weights = tl.exp2(scores - origin[None, :])
    if values.base is not None:
        starts = token_starts(values, page, in_page, OFFSET)
        blocks = [load_block(starts, present, index, False, ARCH) for index in (0, 1, 2, 3)]
    rounded = weights.to(tl.bfloat16)
    sums = [dot(tl.trans(blocks[index]), rounded, state[0][index] * old[None, :]) for index in (0, 1, 2, 3)]
    return sums, highest, tl.fma(state[2], old, tl.sum(weights, axis=0))


@kernel(aligned=ALIGNED)
def _attention_kernel(
    q_latent, q_row_stride, q_head_stride, q_rope, rope_row_stride, rope_head_stride, heads,
    keys, key_page_stride, key_slot_stride, values, value_page_stride, value_slot_stride, pool_pages,
    indices, indices_stride, k, block_table, table_stride, table_rows, table_width, requests,
    scale, value_scale, out, partials, segments, parts, span, counters,
    PAGE_SIZE: tl.constexpr, SCALED: tl.constexpr, KEY_TILE: tl.constexpr, HEAD_TILE: tl.constexpr,
    WINDOWS: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Each of a row's `parts` takes `span` indices. They are no constants, so all run the same instructions."""
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    row, part, first_head = program_share(heads, parts, HEAD_TILE)
    head, dims = first_head + tl.arange(0, HEAD_TILE), tl.arange(0, BLOCK)
    # Padding repeats the last head.
    read = tl.minimum(head, heads - 1).to(tl.int64)[None, :]
    first = q_latent + row * q_row_stride + read * q_head_stride + dims[:, None]
    queries = [tl.load(first + index * BLOCK) for index in (0, 1, 2, 3)]
    rope = tl.load(q_rope + row * rope_row_stride + read * rope_head_stride + tl.arange(0, ROPE_DIM)[:, None])

    listed, ends = indices + row * indices_stride, tl.zeros((WINDOW,), tl.int32)
    for window in tl.static_range(WINDOWS):
        scanned = window * WINDOW + tl.arange(0, WINDOW)
        ends = tl.where(tl.load(listed + scanned, mask=scanned < k, other=-1) >= 0, scanned + 1, ends)
    end = tl.max(ends)
    # A part stores its empty segments too.
    stop = tl.where(parts == 1, end, tl.minimum((part + 1) * span, k))
    paging = Paging(block_table, table_stride, table_rows, table_width, requests, pool_pages)

    total = nothing(HEAD_TILE)
    missing = tl.zeros((KEY_TILE,), tl.int32)
    for segment in device_range(part * span, stop, SEGMENT):
        state = nothing(HEAD_TILE)
        for start in device_range(segment, tl.minimum(segment + SEGMENT, end), KEY_TILE, num_stages=1):
            places = start + tl.arange(0, KEY_TILE)
            token = tl.where(places < end, load_unstaged(listed + tl.minimum(places, k - 1), ARCH), -1)
            page, in_page, present = locate(paging, row, token, PAGE_SIZE, ARCH)
            missing += ((token >= 0) & ~present).to(tl.int32)
            state = _attend_tile(
                state, queries, rope, Latents(keys, key_page_stride, key_slot_stride),
                Latents(values, value_page_stride, value_slot_stride), page, in_page, present, scale,
                SCALED, OFFSET, ARCH,
            )  # fmt: skip
        if parts == 1:
            total = merge(total, state, tl.float32)
        else:
            starts = partial_starts(partials, row * segments + segment // SEGMENT, head, heads)
            store_blocks(starts, state[0], head < heads)
            store_weights(starts, state[1], state[2], head < heads)

    if parts == 1:
        store_output(total, row, head, heads, value_scale, out)
    count(counters, BAD_SLOTS, tl.where(first_head == 0, tl.sum(missing), 0))
    count_launch(counters, ATTENTION_LAUNCHES)


def attend(
    q_latent: torch.Tensor, q_rope: torch.Tensor, keys: torch.Tensor, indices: torch.Tensor, scale: float,
    target: Target, *, values: torch.Tensor | None = None, block_table: torch.Tensor | None = None,
    requests: torch.Tensor | None = None, cache_scale: float = 1.0, in_parts: bool | None = None,
) -> torch.Tensor:  # fmt: skip
    """bf16 [rows, heads, 512], from bf16 `q_latent` [rows, heads, 512] and `q_rope` [rows, heads, 64].

    `keys` is bf16 or e4m3 [pages, slots, 576], or scaled uint8 [pages, slots, 656]. `values` is
    [pages, slots, 512]. `indices` [rows, up to 8195] are slots, or with `block_table` [requests, pages]
    positions in request `requests[row]`; all three are int32 or int64. `in_parts` gives a row several
    programs, which changes only the speed. By default, steps that would idle the GPU do that.
    A head's bytes do not depend on how many others there are.
    """
    q_latent, q_rope, indices, device = dense(q_latent), dense(q_rope), dense(indices), keys.device
    block_table, requests = (None if each is None else dense(each) for each in (block_table, requests))
    rows, heads, _ = q_latent.shape
    out = q_latent.new_empty(q_latent.shape)
    if not rows:
        return out
    on_hopper = _suits_hopper(keys, values, target)
    if on_hopper:
        q_latent, q_rope = _aligned(q_latent), _aligned(q_rope)
    tiling = _tiling_for(heads, keys, on_hopper, target)
    programs, k = rows * triton.cdiv(heads, tiling.heads), indices.shape[1]
    segments = triton.cdiv(k, SEGMENT.value)
    partial_count = rows * segments * heads * PARTIAL_WIDTH.value
    span = _span_for(programs, k, in_parts, target) if 4 * partial_count <= MAX_PARTIAL_BYTES else k
    parts = triton.cdiv(k, span)
    shared = {
        "partials": out.new_empty(partial_count if parts > 1 else 4, dtype=torch.float32),
        "segments": segments,
        "heads": heads,
        "value_scale": float(cache_scale),
        "out": out,
        "WINDOWS": triton.cdiv(k, WINDOW.value),
    }
    read_values = keys if values is None else values
    if on_hopper:
        from indexfuse.kernels.attention.hopper import _hopper_attention_kernel

        function, of_values = _hopper_attention_kernel, {}
    else:
        function = _attention_kernel
        of_values = {
            "values": None if values is None else operand_view(values),
            "value_page_stride": read_values.stride(0),
            "value_slot_stride": read_values.stride(1),
        }
    Launch(
        function,
        target,
        programs * parts,
        device,
        q_latent=q_latent,
        q_row_stride=q_latent.stride(0),
        q_head_stride=q_latent.stride(1),
        q_rope=q_rope,
        rope_row_stride=q_rope.stride(0),
        rope_head_stride=q_rope.stride(1),
        keys=operand_view(keys),
        key_page_stride=keys.stride(0),
        key_slot_stride=keys.stride(1),
        pool_pages=len(keys),
        indices=indices,
        indices_stride=indices.stride(0),
        k=k,
        parts=parts,
        span=span,
        block_table=block_table,
        table_stride=0 if block_table is None else block_table.stride(0),
        table_rows=0 if block_table is None else block_table.shape[0],
        table_width=0 if block_table is None else block_table.shape[1],
        requests=requests,
        scale=scale * cache_scale * math.log2(math.e),
        PAGE_SIZE=keys.shape[1],
        SCALED=keys.dtype == torch.uint8,
        KEY_TILE=tiling.keys,
        HEAD_TILE=tiling.heads,
        OFFSET=offset_type(keys, read_values),
        num_warps=tiling.warps,
        **shared,
        **of_values,
    )()
    if parts > 1:
        merged = tiling.heads if INTERPRETED else 1
        means = tl.bfloat16 if on_hopper else tl.float32
        programs = rows * triton.cdiv(heads, merged)
        Launch(_merge_kernel, target, programs, device, **shared, MEANS=means, HEAD_TILE=merged)()
    return out
