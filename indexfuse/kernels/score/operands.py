"""What one layer brings to scoring: its queries, their heads' weights and its cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.launch import Place
from indexfuse.kernels.common.rows import Rows

# What the scoring kernels load or store in vectors.
ALIGNED = ("q_fp8", "q_row_stride", "q_head_stride", "cache", "page_stride", "scores")
MIN_COLUMNS = 16
# QSA's. Rows with so few share a tile's columns, where padding would waste three quarters of them.
FEW_HEADS = 4
# A bundle's rows times their padded heads. On Hopper, four warps' registers hold the dots of so many.
WARPGROUP_COLUMNS = tl.constexpr(256)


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


class Operands(NamedTuple):
    """e4m3 `queries` [rows, heads, 128], fp32 `weights` [rows, heads] and a uint8 `cache` [pages, 8448].

    QSA's cache is plain: bf16 or e4m3 [pages, keys, 128], with queries of the same dtype. There are
    at most 128 heads, and every last dimension is contiguous.
    """

    queries: torch.Tensor
    weights: torch.Tensor
    cache: torch.Tensor

    @property
    def heads(self) -> int:
        return self.queries.shape[1]

    @property
    def is_plain(self) -> bool:
        return self.cache.ndim == 3

    @property
    def has_few_heads(self) -> bool:
        return self.is_plain and self.heads <= FEW_HEADS

    def padded_heads(self, bundle_rows: int) -> int:
        """Tiles have power-of-two sides, and `tl.dot` needs at least 16 columns."""
        if self.has_few_heads and bundle_rows * FEW_HEADS >= MIN_COLUMNS:
            return FEW_HEADS
        return max(MIN_COLUMNS, int(triton.next_power_of_2(self.heads)))

    def arguments(self, rows: Rows, chunk: slice, bundle_rows: int) -> dict[str, Any]:
        """A kernel's `ScoringInputs`. Each call brings `tensors`."""
        first = rows.start + chunk.start
        return {
            "q_fp8": Place("queries", first * self.queries.stride(0)),
            "weights": Place("weights", first * self.weights.stride(0)),
            "q_row_stride": self.queries.stride(0),
            "q_head_stride": self.queries.stride(1),
            "weights_stride": self.weights.stride(0),
            "page_stride": self.cache.stride(0),
            "pool_pages": len(self.cache),
            "table_stride": rows.block_table.stride(0),
            "PAGE_KEYS": self.cache.shape[1] if self.is_plain else None,
            "HEADS": self.heads,
            "PADDED_HEADS": self.padded_heads(bundle_rows),
            "OFFSET": offset_type(*self, rows.block_table),
        }

    def tensors(self, rows: Rows, **others: torch.Tensor) -> dict[str, Any]:
        return dict(vars(rows), queries=self.queries, weights=self.weights, cache=self.cache, **others)
