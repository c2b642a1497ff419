"""The upkeep of each request's ring: stale tokens leave it before the pooling, and new ones enter after."""

import triton
import triton.language as tl

from indexfuse.kernels.common.launch import Launch, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, device_range, release_next_kernel
from indexfuse.kernels.grouped.groups import GROUP_SIZE, TAGS, TokenInputs, Tokens, page_of, program_tokens

CELLS_AT_ONCE = tl.constexpr(32)


@kernel()
def _drop_stale_kernel(
    rows, rows_stride, tokens, positions, requests, coordinates, state_rows, state_tags, state_requests, ring,
    origins, block_table, table_stride, table_width, page_keys,
    TILE: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    inputs = TokenInputs(
        rows, rows_stride, tokens, positions, requests, coordinates, state_rows, state_tags, state_requests,
        ring,
    )  # fmt: skip
    token, position, request, live = program_tokens(inputs, TILE, OFFSET)
    follows = tl.load(requests + token - 1, mask=live & (token > 0), other=-1) == request
    follows &= tl.load(positions + token - 1, mask=live & (token > 0), other=-1) + 1 == position
    is_first = live & ~(follows & (position > 0))
    for start in device_range(0, ring, CELLS_AT_ONCE):
        places = start + tl.arange(0, CELLS_AT_ONCE)[None, :]
        cells, mask = request[:, None] * ring + places, is_first[:, None] & (places < ring)
        kept = tl.load(state_tags + cells * TAGS, mask=mask, other=-1)
        is_known = (kept >= 0) & (tl.load(origins + cells * 2, mask=mask, other=-1) == kept)
        then = tl.load(origins + cells * 2 + 1, mask=is_known, other=-1)
        witness = tl.where(then < -1, kept - GROUP_SIZE * page_keys, kept)
        now = page_of(witness, request[:, None], is_known, block_table, table_stride, table_width, page_keys)
        is_foreign = (then != -1) & (now >= 0) & (tl.where(then < 0, -2 - then, then) != now)
        tl.store(state_tags + cells * TAGS, -1, mask=mask & ((kept >= position[:, None]) | is_foreign))


def drop_stale(inputs: Tokens, target: Target) -> None:
    """Drop the tokens that this step takes back, and those of a request that had other pages."""
    _launch(_drop_stale_kernel, inputs, target)


@triton.jit
def _as_tag(value):
    """Cut to 32 bits, a value could pass for another."""
    return tl.where(value.to(tl.int32) == value, value, -1)


@kernel(aligned=("rows", "rows_stride", "state_rows"))
def _remember_kernel(
    rows, rows_stride, tokens, positions, requests, coordinates, state_rows, state_tags, state_requests, ring,
    origins, block_table, table_stride, table_width, page_keys,
    WIDTH: tl.constexpr, TILE: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    inputs = TokenInputs(
        rows, rows_stride, tokens, positions, requests, coordinates, state_rows, state_tags, state_requests,
        ring,
    )  # fmt: skip
    token, position, request, live = program_tokens(inputs, TILE, OFFSET)
    # Of the tokens that share a cell, only the last may write it.
    has_later = token + ring < tokens
    replaced = tl.load(requests + token + ring, mask=has_later, other=-1) == request
    replaced &= tl.load(positions + token + ring, mask=has_later, other=-1) == position + ring
    kept = live & ~replaced
    cell = request * ring + (position % ring).to(OFFSET)
    columns = tl.arange(0, WIDTH)[None, :]
    values = tl.load(rows + token[:, None] * rows_stride + columns, mask=kept[:, None])
    tl.store(state_rows + cell[:, None] * WIDTH + columns, values, mask=kept[:, None])
    tl.store(state_tags + cell * TAGS, _as_tag(position), mask=kept)
    page = page_of(position, request, kept, block_table, table_stride, table_width, page_keys)
    earlier = position - GROUP_SIZE * page_keys
    lacks_page = kept & (page < 0) & (earlier >= 0)
    before = page_of(earlier, request, lacks_page, block_table, table_stride, table_width, page_keys)
    page = tl.where(page >= 0, page, -2 - tl.maximum(before, -1))
    tl.store(origins + cell * 2, _as_tag(position), mask=kept)
    tl.store(origins + cell * 2 + 1, _as_tag(page), mask=kept)
    for axis in tl.static_range(3):
        coordinate = tl.load(coordinates + axis * tokens + token, mask=kept)
        tl.store(state_tags + cell * TAGS + 1 + axis, _as_tag(coordinate), mask=kept)


def remember(inputs: Tokens, target: Target) -> None:
    """Put the step's tokens in the rings. It follows the pooling, whose reads a long step would overwrite."""
    _launch(_remember_kernel, inputs, target, WIDTH=inputs.rows.shape[1])


def _launch(function: object, inputs: Tokens, target: Target, **constants: int) -> None:
    Launch(
        function,
        target,
        inputs.programs,
        inputs.rows.device,
        **inputs.ring_arguments(),
        origins=inputs.state.origins,
        page_keys=inputs.page_keys,
        OFFSET=inputs.offset_type(),
        **constants,
    )()
