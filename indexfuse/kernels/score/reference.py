"""Scoring in plain torch, which is the kernels' specification."""

import torch

from indexfuse.kernels.common.layout import keys_per_page
from indexfuse.kernels.front.reference import cache_views


def score(queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """One row's fp64 scores [keys], from queries [heads, 128], weights [heads], keys [keys, 128]."""
    # SGLang's deterministic mode swaps in an mm and a bmm that have no fp64.
    dots = torch.addbmm(keys.new_zeros((), dtype=torch.float64), keys.double()[None], queries.double().T[None])
    return dots.relu() @ weights.double()


def owners_of(rows: int, requests: torch.Tensor | None, rows_per_request: int = 1) -> torch.Tensor:
    return torch.arange(rows) // rows_per_request if requests is None else requests


def pages_at(table: torch.Tensor, request: int, columns: torch.Tensor) -> torch.Tensor:
    """int64 `table[request, columns]`, with -1 wherever the table has no such entry."""
    pages = torch.full_like(columns, -1, dtype=torch.int64)
    if 0 <= request < len(table):
        listed = (columns >= 0) & (columns < table.shape[1])
        pages[listed] = table[request, columns[listed]].long()
    return pages


def read_keys(cache: torch.Tensor, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `length` keys and scales of the request that owns `pages`. Outside the pool, scales are NaN."""
    page_keys = keys_per_page(cache.shape)
    used = pages[: -(-length // page_keys)].to(cache.device, torch.int64)
    in_pool = (used >= 0) & (used < len(cache))
    used = used.where(in_pool, 0)
    if cache.ndim == 3:
        keys = cache.view(torch.uint8)[used].view(cache.dtype).flatten(0, 1)[:length]
        scales = torch.ones(len(keys), device=cache.device)
    else:
        codes, scales = (view[used].flatten(0, 1)[:length] for view in cache_views(cache))
        keys = codes.view(torch.float8_e4m3fn)
    return keys, scales.where(in_pool.repeat_interleave(page_keys)[:length], torch.nan)


def score_paged(
    q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor,
    lengths: torch.Tensor, *, requests: torch.Tensor | None = None, rows_per_request: int = 1,
) -> torch.Tensor:  # fmt: skip
    """Keys score -inf if their page is outside the pool, or their request outside the table."""
    page_keys = keys_per_page(cache.shape)
    capacity = block_table.shape[1] * page_keys if len(block_table) else 0
    scores = torch.full((len(q_fp8), capacity), -torch.inf, dtype=torch.float32, device=cache.device)
    owners = owners_of(len(q_fp8), requests, rows_per_request).tolist()
    for row, (request, length) in enumerate(zip(owners, lengths.clamp(0, capacity).tolist(), strict=True)):
        pages = pages_at(block_table, request, torch.arange(length, device=cache.device) // page_keys)
        keys, scales = read_keys(cache, pages[::page_keys], length)
        exact = score(q_fp8[row], weights[row], keys) * scales
        scores[row, :length] = exact.where((pages >= 0) & (pages < len(cache)), -torch.inf)
    return scores
