"""Sequences that follow each other in one tensor, as trainers hold them, laid out on pages."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from indexfuse.indexer.checks import INTEGERS, check_tensor

# With V3.2's sizes, a chunk's queries and their FP8 copy take 192 MiB.
CHUNK_TOKENS = 8192


class Chunk(NamedTuple):
    tokens: slice
    positions: torch.Tensor
    requests: torch.Tensor
    # Only as wide as this chunk needs, which lets the scorer plan for its real lengths.
    block_table: torch.Tensor


def _read_bounds(cu_seqlens: object, tokens: int) -> torch.Tensor:
    device = cu_seqlens.device if isinstance(cu_seqlens, torch.Tensor) else torch.device("cpu")
    bounds = check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), INTEGERS, device).cpu().long()
    if not len(bounds) or bounds[0] != 0:
        raise ValueError("cu_seqlens must start with 0, and then give each sequence's end.")
    if (falls := (bounds.diff() < 0).nonzero()).numel():
        before, after = bounds[falls[0, 0] :][:2].tolist()
        raise ValueError(f"cu_seqlens falls from {before} to {after}. It needs running totals, not lengths.")
    if bounds[-1] > tokens:
        raise ValueError(f"cu_seqlens ends at {int(bounds[-1])}, but hidden has {tokens} tokens.")
    return bounds


class PackedSequences:
    """It reads `cu_seqlens` once. Tokens past its end are padding."""

    def __init__(self, cu_seqlens: object, tokens: int, tokens_per_page: int, device: torch.device) -> None:
        self._tokens_per_page, self._device = tokens_per_page, device
        self._bounds = _read_bounds(cu_seqlens, tokens)
        self._lengths = self._bounds.diff()
        self._page_counts = -(-self._lengths // tokens_per_page)
        self.count, self.end = len(self._lengths), int(self._bounds[-1])
        self.longest = int(self._lengths.max()) if self.count else 0
        self.pages = int(self._page_counts.sum())

    def chunks(self) -> Iterator[Chunk]:
        requests = torch.repeat_interleave(self._lengths)
        positions = torch.arange(self.end, device="cpu") - self._bounds[requests]
        counts = self._page_counts.to(self._device, torch.int32)[:, None]
        columns = torch.arange(self._width_for(self.longest), dtype=torch.int32, device=self._device)
        table = torch.where(columns < counts, counts.cumsum(0, dtype=torch.int32) - counts + columns, -1)
        on_device = torch.stack([positions, requests]).to(self._device, torch.int32)
        for start, end in itertools.pairwise([*range(0, self.end, CHUNK_TOKENS), self.end]):
            width = self._width_for(int(positions[start:end].max()) + 1)
            yield Chunk(slice(start, end), on_device[0, start:end], on_device[1, start:end], table[:, :width])

    def _width_for(self, tokens: int) -> int:
        return -(-tokens // self._tokens_per_page)
