"""The inputs that scoring and paged selection share: query rows and the pages that each can see."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from indexfuse.indexer.checks import (
    INTEGERS,
    PLAIN_KEYS,
    check_cache,
    check_heads,
    check_input,
    check_integer,
    check_keys,
    check_plain_cache,
    kernel_device,
)
from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import offset_type

# What the scoring kernels load or store in vectors.
ALIGNED = ("q_fp8", "q_row_stride", "q_head_stride", "cache", "page_stride", "scores")
MIN_COLUMNS = 16
# QSA's. Rows with so few share a tile's columns, where padding would waste three quarters of them.
FEW_HEADS = 4


class ScoringInputs(NamedTuple):
    """A scoring kernel's pointers and strides, as its helpers pass them on."""

    q_fp8: Any
    q_row_stride: Any
    q_head_stride: Any
    weights: Any
    weights_stride: Any
    cache: Any
    page_stride: Any
    pool_pages: Any
    block_table: Any
    table_stride: Any
    # None for pages of 64 keys with their scales. A constant, or dividing by it would fill the scoring loop.
    page_keys: Any


@dataclass(frozen=True)
class PagedRows:
    """Row r sees the first `lengths[r]` keys of one row of `block_table`.

    That table row is `requests[r]`, or `r // rows_per_request` without `requests`.
    """

    q_fp8: torch.Tensor
    weights: torch.Tensor
    cache: torch.Tensor
    block_table: torch.Tensor
    lengths: torch.Tensor
    requests: torch.Tensor | None
    rows_per_request: int
    # Set on a chunk: how many rows of the whole call come before it.
    first_row: int = 0

    @classmethod
    def checked(
        cls,
        q_fp8: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        block_table: torch.Tensor,
        lengths: torch.Tensor,
        requests: torch.Tensor | None,
        rows_per_request: int,
    ) -> "PagedRows":
        device = kernel_device("q_fp8", q_fp8)
        q_shape = ("rows", "heads", layout.HEAD_DIM)
        is_plain = isinstance(cache, torch.Tensor) and cache.ndim == 3 and cache.dtype in PLAIN_KEYS
        (check_plain_cache if is_plain else check_cache)(cache, device)
        q_fp8 = check_input(
            "q_fp8", q_fp8, q_shape, (cache.dtype if is_plain else torch.float8_e4m3fn,), device
        )
        rows, heads, _ = q_fp8.shape
        check_heads("q_fp8", heads)
        weights = check_input("weights", weights, (rows, heads), (torch.float32,), device)
        block_table = check_input("block_table", block_table, ("requests", "pages"), INTEGERS, device)
        check_keys("block_table", block_table.shape[1] * layout.keys_per_page(cache.shape))
        lengths = check_input("lengths", lengths, (rows,), INTEGERS, device)
        check_integer("rows_per_request", rows_per_request, 1, layout.MAX_KEYS)
        if requests is not None:
            requests = check_input("requests", requests, (rows,), INTEGERS, device)
            if rows_per_request != 1:
                raise ValueError("Pass requests or rows_per_request, not both.")
        elif len(block_table) * rows_per_request < rows:
            raise ValueError(
                f"block_table has {len(block_table)} rows, too few for {rows} query rows. "
                "Pass requests if query rows share a row of the table."
            )
        return cls(q_fp8, weights, cache, block_table, lengths, requests, rows_per_request)

    def __len__(self) -> int:
        return len(self.q_fp8)

    @property
    def device(self) -> torch.device:
        return self.q_fp8.device

    @property
    def heads(self) -> int:
        return self.q_fp8.shape[1]

    @property
    def capacity(self) -> int:
        return (
            self.block_table.shape[1] * layout.keys_per_page(self.cache.shape) if len(self.block_table) else 0
        )

    @property
    def is_plain(self) -> bool:
        return self.cache.ndim == 3

    def chunk(self, rows: slice) -> "PagedRows":
        if rows.start == 0 and rows.stop >= len(self):
            return self
        return replace(
            self,
            q_fp8=self.q_fp8[rows],
            weights=self.weights[rows],
            lengths=self.lengths[rows],
            requests=None if self.requests is None else self.requests[rows],
            first_row=rows.start,
        )

    def row_arguments(self) -> dict[str, Any]:
        """The arguments of `visible_keys` and `request_of`."""
        return {
            "lengths": self.lengths,
            "capacity": self.capacity,
            "requests": self.requests,
            "first_row": self.first_row,
            "rows_per_request": self.rows_per_request,
            "table_rows": len(self.block_table),
        }

    @property
    def has_few_heads(self) -> bool:
        return self.is_plain and self.heads <= FEW_HEADS

    def padded_heads(self, group_rows: int) -> int:
        """Tiles have power-of-two sides, and `tl.dot` needs at least 16 columns."""
        if self.has_few_heads and group_rows * FEW_HEADS >= MIN_COLUMNS:
            return FEW_HEADS
        return max(MIN_COLUMNS, int(triton.next_power_of_2(self.heads)))

    def scoring_arguments(self, group_rows: int) -> dict[str, Any]:
        """The arguments of `score_pages`."""
        return {
            "q_fp8": operand_view(self.q_fp8),
            "q_row_stride": self.q_fp8.stride(0),
            "q_head_stride": self.q_fp8.stride(1),
            "weights": self.weights,
            "weights_stride": self.weights.stride(0),
            "cache": operand_view(self.cache),
            "page_stride": self.cache.stride(0),
            "pool_pages": len(self.cache),
            "block_table": self.block_table,
            "table_stride": self.block_table.stride(0),
            "PAGE_KEYS": self.cache.shape[1] if self.is_plain else None,
            "HEADS": self.heads,
            "PADDED_HEADS": self.padded_heads(group_rows),
            "OFFSET": offset_type(self.q_fp8, self.weights, self.cache, self.block_table),
        }


def operand_view(tensor: torch.Tensor) -> torch.Tensor:
    """FP8 travels as bytes, because Triton refuses the type on older GPUs."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


@triton.jit
def visible_keys(lengths, rows, mask, capacity):
    return tl.minimum(tl.maximum(tl.load(lengths + rows, mask=mask, other=0), 0), capacity).to(tl.int32)


@triton.jit
def request_of(rows, mask, requests, first_row, rows_per_request, table_rows):
    """Each query row's row in the block table, or -1 if the table has no such row."""
    if requests is None:
        request = (first_row + rows) // rows_per_request
    else:
        request = tl.load(requests + rows, mask=mask, other=-1)
    return tl.where((request >= 0) & (request < table_rows), request, -1).to(tl.int32)
