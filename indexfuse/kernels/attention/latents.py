"""The engines' MLA caches, and how attention finds and reads a tile of their tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.primitives import decode_fp8, load_unstaged
from indexfuse.kernels.common.rows import request_of

LATENT_DIM = tl.constexpr(layout.LATENT_DIM)
ROPE_DIM = tl.constexpr(layout.LATENT_ROPE_DIM)
# A latent is handled in four blocks, which is also how the scaled format divides it.
BLOCK = tl.constexpr(layout.LATENT_DIM // 4)
ROPE_BYTE = tl.constexpr(layout.SCALED_ROPE_BYTE)

ALIGNED = (
    *("q_latent", "q_row_stride", "q_head_stride", "q_rope", "rope_row_stride", "rope_head_stride"),
    *("keys", "key_page_stride", "key_slot_stride", "values", "value_page_stride", "value_slot_stride"),
    *("out", "partials"),
)


class Latents(NamedTuple):
    """One cache's pointer and strides, as a kernel's helpers pass them on."""

    base: Any
    page_stride: Any
    slot_stride: Any


class Paging(NamedTuple):
    """Without a block table, tokens are slots."""

    block_table: Any
    table_stride: Any
    table_rows: Any
    table_width: Any
    requests: Any
    pool_pages: Any


@triton.jit
def locate(paging, row, token, PAGE_SIZE: tl.constexpr, ARCH: tl.constexpr):
    """Each token's page, its place there, and whether it is in the pool. A negative token is not."""
    page, in_page, present = tl.maximum(token, 0) // PAGE_SIZE, tl.maximum(token, 0) % PAGE_SIZE, token >= 0
    if paging.block_table is not None:
        request = request_of(row, True, paging.requests, 0, 1, paging.table_rows)
        table_row = paging.block_table + tl.maximum(request, 0).to(tl.int64) * paging.table_stride
        # Triton 3.9's interpreter refuses a mask into which a scalar comparison was spread.
        present &= page < tl.where(request >= 0, paging.table_width, 0)
        page = load_unstaged(table_row + tl.minimum(page, paging.table_width - 1), ARCH)
    return page, in_page, present & (page >= 0) & (page < paging.pool_pages)


@triton.jit
def token_starts(cache, page, in_page, OFFSET: tl.constexpr):
    return (cache.base + page.to(OFFSET) * cache.page_stride + in_page.to(OFFSET) * cache.slot_stride)[:, None]


@triton.jit
def load_block(starts, present, INDEX: tl.constexpr, SCALED: tl.constexpr, ARCH: tl.constexpr):
    """bf16 [tokens, 128]. A token that is not present is never read, and gives zeros."""
    block = tl.load(starts + INDEX * BLOCK + tl.arange(0, BLOCK)[None, :], mask=present[:, None], other=0)
    if block.dtype == tl.uint8:
        block = decode_fp8(block, ARCH).to(tl.float32)
        if SCALED:
            scales = (starts + LATENT_DIM).to(tl.pointer_type(tl.float32))
            block *= tl.load(scales + INDEX, mask=present[:, None], other=0.0)
    return block.to(tl.bfloat16)


@triton.jit
def load_rope(starts, present, SCALED: tl.constexpr, ARCH: tl.constexpr):
    first = (starts + ROPE_BYTE).to(tl.pointer_type(tl.bfloat16)) if SCALED else starts + LATENT_DIM
    rope = tl.load(first + tl.arange(0, ROPE_DIM)[None, :], mask=present[:, None], other=0)
    if rope.dtype == tl.uint8:
        rope = decode_fp8(rope, ARCH).to(tl.float32)
    return rope.to(tl.bfloat16)
