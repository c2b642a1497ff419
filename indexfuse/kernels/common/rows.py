"""Query rows, and the keys that each of them sees."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.launch import Place
from indexfuse.kernels.common.layout import PAGE_SIZE, keys_per_page


@dataclass(frozen=True)
class Rows:
    """Consecutive query rows. Every tensor is int32 or int64, and the same for all layers of a step.

    Row r sees the first `lengths[r]` keys of one row of `block_table` [requests, pages]. That
    row is `requests[r]`, or `r // rows_per_request` without `requests`.
    """

    block_table: torch.Tensor
    lengths: torch.Tensor
    requests: torch.Tensor | None = None
    rows_per_request: int = 1
    # Shaped like `block_table`. With it, position p becomes a slot of page `slot_table[request, p // 64]`.
    slot_table: torch.Tensor | None = None
    # With these, it is returned as `p + offsets[r]`.
    offsets: torch.Tensor | None = None
    # The place of row 0 among the step's queries.
    start: int = 0
    # Whether the tensors were complete before the previous kernel began. The scorer then starts beside it.
    settled: bool = False

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def dense(self) -> "Rows":
        copies: dict[str, Any] = {
            name: dense(value)
            for name, value in vars(self).items()
            if isinstance(value, torch.Tensor) and value.stride(-1) != 1
        }
        return replace(self, **copies, settled=False) if copies else self

    def between(self, start: int, end: int) -> "Rows":
        """Those that are the step's rows from `start` to `end`. Any but all or none needs `requests`."""
        first, last = (min(max(each - self.start, 0), len(self)) for each in (start, end))
        if last - first == len(self):
            return self
        parts: dict[str, Any] = {
            name: value[first:last]
            for name in ("lengths", "requests", "offsets")
            if (value := getattr(self, name)) is not None
        }
        return replace(self, **parts, start=self.start + first)

    def capacity(self, cache: torch.Tensor) -> int:
        """The most keys that a row can see."""
        return self.block_table.shape[1] * keys_per_page(cache.shape) if len(self.block_table) else 0

    def chunks(self, size: int) -> list[slice]:
        return [slice(first, min(first + size, len(self))) for first in range(0, len(self), size)]

    def arguments(self, chunk: slice, capacity: int) -> dict[str, Any]:
        """What `visible_keys` and `request_of` take. Each call brings `vars(rows)`."""
        return {
            "lengths": Place("lengths", chunk.start),
            "capacity": capacity,
            "requests": Place("requests", chunk.start),
            "first_row": chunk.start,
            "row_count": chunk.stop - chunk.start,
            "rows_per_request": self.rows_per_request,
            "table_rows": len(self.block_table),
        }


def slots_at(block_table: torch.Tensor, requests: torch.Tensor | int, positions: torch.Tensor) -> torch.Tensor:
    """int64. Every position must have a page."""
    return block_table[requests, positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE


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
