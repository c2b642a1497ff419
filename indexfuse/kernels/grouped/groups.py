"""What V4 and QSA share: each key is pooled from a window of tokens that ends a group of four.

A window can begin before the step does. Its earlier tokens come from a ring that each request
keeps, indexed by position. A key that lacks a token, or a row of the RoPE table, is stored as NaN.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.counters import BAD_POSITIONS, BAD_SLOTS, count_each
from indexfuse.kernels.common.launch import INTERPRETED
from indexfuse.kernels.front.transforms import in_table

GROUP_SIZE = tl.constexpr(layout.GROUP_SIZE)
# A ring entry's position in its request, then its three RoPE coordinates.
TAGS = tl.constexpr(4)
# A norm is summed in an order that depends on the tile, so on a GPU the tile never changes.
TOKENS_PER_PROGRAM = 8
# The interpreter pays by the program.
INTERPRETED_TILES = (128, 2048)


@dataclass(frozen=True)
class GroupState:
    """Each request's latest tokens: `rows` [requests, ring, width] and int32 `tags` [requests, ring, 4].

    int32 `origins` [requests, ring, 2] has each entry's position and page, which tell requests apart.
    For a token that has no page yet, it has -2 minus the page before. It is apart from the tags, so that
    entries which a caller restores may go with other pages.
    """

    rows: torch.Tensor
    tags: torch.Tensor
    origins: torch.Tensor

    @classmethod
    def empty(
        cls, requests: int, ring: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> "GroupState":
        return cls(
            torch.zeros(requests, ring, width, dtype=dtype, device=device),
            torch.full((requests, ring, TAGS.value), -1, dtype=torch.int32, device=device),
            torch.full((requests, ring, 2), -1, dtype=torch.int32, device=device),
        )

    def forget(self, requests: int | torch.Tensor) -> None:
        """Empty these rows, for other requests."""
        self.tags[requests] = -1
        self.origins[requests] = -1

    def moved(self, requests: int | torch.Tensor) -> None:
        """These rows keep their requests, whose keys were copied to other pages."""
        self.origins[requests] = -1


class TokenInputs(NamedTuple):
    """The `Tokens`' pointers and strides, as a kernel's helpers pass them on."""

    rows: Any
    rows_stride: Any
    tokens: Any
    positions: Any
    requests: Any
    coordinates: Any
    state_rows: Any
    state_tags: Any
    state_requests: Any
    ring: Any


@dataclass(frozen=True)
class Tokens:
    """A step's tokens. A request's are consecutive, with consecutive positions. Request -1 is padding.

    `rows` [tokens, width] has the state's dtype. `positions` and `requests` [tokens] and `block_table`
    [requests, pages] are int32 or int64. Every last dimension is contiguous.
    """

    rows: torch.Tensor
    positions: torch.Tensor
    requests: torch.Tensor
    # Contiguous int64 [3, tokens]: the rows of the RoPE table for each MRoPE axis.
    coordinates: torch.Tensor
    state: GroupState
    block_table: torch.Tensor
    page_keys: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def tile(self) -> int:
        return INTERPRETED_TILES[len(self) > INTERPRETED_TILES[1]] if INTERPRETED else TOKENS_PER_PROGRAM

    @property
    def programs(self) -> int:
        return int(triton.cdiv(len(self), self.tile))

    def is_live(self) -> torch.Tensor:
        return (self.requests >= 0) & (self.requests < len(self.block_table)) & (self.positions >= 0)

    def visible_tokens(self) -> torch.Tensor:
        return torch.where(self.is_live(), self.positions + 1, 0)

    def ring_arguments(self) -> dict[str, Any]:
        """The fields of `TokenInputs`, the block table, and the tile."""
        return {
            "TILE": self.tile,
            "rows": self.rows,
            "rows_stride": self.rows.stride(0),
            "tokens": len(self),
            "positions": self.positions,
            "requests": self.requests,
            "coordinates": self.coordinates,
            "state_rows": self.state.rows,
            "state_tags": self.state.tags,
            "state_requests": len(self.state.rows),
            "ring": self.state.rows.shape[1],
            "block_table": self.block_table,
            "table_stride": self.block_table.stride(0),
            "table_width": self.block_table.shape[1],
        }

    def arguments(self, cos_sin: torch.Tensor, cache: torch.Tensor) -> dict[str, Any]:
        """What both families' kernels take."""
        return {
            **self.ring_arguments(),
            "cos_sin": cos_sin,
            "cos_sin_stride": cos_sin.stride(0),
            "max_positions": len(cos_sin),
            "cache": cache,
            "page_stride": cache.stride(0),
            "pool_pages": len(cache),
        }

    def offset_type(self, *others: torch.Tensor) -> tl.dtype:
        return offset_type(self.rows, self.coordinates, self.state.rows, self.block_table, *others)


@triton.jit
def program_tokens(inputs, TILE: tl.constexpr, OFFSET: tl.constexpr):
    """This program's tokens with their positions and requests, and which of them are no padding."""
    token = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(OFFSET)
    position = tl.load(inputs.positions + token, mask=token < inputs.tokens, other=-1)
    request = tl.load(inputs.requests + token, mask=token < inputs.tokens, other=-1)
    live = (position >= 0) & (request >= 0) & (request < inputs.state_requests)
    return token, position, tl.where(live, request, 0).to(OFFSET), live


@triton.jit
def _locate(inputs, token, position, request, wanted, BACK: tl.constexpr):
    """Whether the token BACK places earlier is in this step or in the ring, and its cell there."""
    # The mask keeps every load inside the rows that this step has.
    has_row = wanted & (token >= BACK)
    in_step = has_row & (tl.load(inputs.requests + token - BACK, mask=has_row, other=-1) == request)
    in_step &= tl.load(inputs.positions + token - BACK, mask=has_row, other=-1) == position - BACK
    cell = request * inputs.ring + (tl.maximum(position - BACK, 0) % inputs.ring).to(request.dtype)
    in_ring = wanted & ~in_step
    in_ring &= tl.load(inputs.state_tags + cell * TAGS, mask=in_ring, other=-1) == position - BACK
    return in_step, in_ring, cell


@triton.jit
def find_member(
    inputs, token, position, request, ends_group, counters, BACK: tl.constexpr, WIDTH: tl.constexpr
):
    """The row of the token BACK places before a group's end, whether there is one, and whether it is lost."""
    wanted = ends_group & (position >= BACK)
    in_step, in_ring, cell = _locate(inputs, token, position, request, wanted, BACK)
    lost = wanted & ~in_step & ~in_ring
    count_each(counters, BAD_POSITIONS, lost)
    fresh, kept = inputs.rows + (token - BACK) * inputs.rows_stride, inputs.state_rows + cell * WIDTH
    # Chosen as integers: Triton's AMD back end aborts on a choice between pointers to two tensors.
    row = tl.where(in_step, fresh.to(tl.int64), kept.to(tl.int64)).to(fresh.dtype)
    return row[:, None], (in_step | in_ring)[:, None], lost


@triton.jit
def is_whole(members):
    lost = members[0][2]
    for back in tl.static_range(1, len(members)):
        lost |= members[back][2]
    return ~lost


@triton.jit
def first_coordinate(inputs, token, position, request, ends_group, AXIS: tl.constexpr):
    """One RoPE coordinate of a group's first token."""
    BACK: tl.constexpr = GROUP_SIZE - 1
    in_step, in_ring, cell = _locate(inputs, token, position, request, ends_group, BACK)
    fresh = tl.load(inputs.coordinates + AXIS * inputs.tokens + token - BACK, mask=in_step, other=0)
    return fresh + tl.load(inputs.state_tags + cell * TAGS + 1 + AXIS, mask=in_ring, other=0)


@triton.jit
def count_bad_coordinates(inputs, token, live, max_positions, counters):
    outside = token < 0
    for axis in tl.static_range(3):
        coordinate = tl.load(inputs.coordinates + axis * inputs.tokens + token, mask=live, other=0)
        outside |= ~in_table(coordinate, max_positions)
    count_each(counters, BAD_POSITIONS, outside)


@triton.jit
def page_of(position, request, mask, block_table, table_stride, table_width, page_keys):
    """The page of a token's group, or -1."""
    column = position // GROUP_SIZE // page_keys
    return tl.load(block_table + request * table_stride + column, mask=mask & (column < table_width), other=-1)


@triton.jit
def find_page(
    position, request, ends_group, block_table, table_stride, table_width, pool_pages, page_keys, counters
):
    """Where each group's key belongs: its page, its place there, and whether to store it."""
    page = page_of(position, request, ends_group, block_table, table_stride, table_width, page_keys)
    in_pool = (page >= 0) & (page < pool_pages)
    count_each(counters, BAD_SLOTS, ends_group & ~in_pool)
    return page.to(request.dtype), (position // GROUP_SIZE % page_keys).to(tl.int32), in_pool
