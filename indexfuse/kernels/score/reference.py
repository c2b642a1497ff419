"""Scoring in plain torch, which is the kernels' specification."""

import torch

from indexfuse.kernels.common.layout import keys_per_page
from indexfuse.kernels.front.reference import cache_views


def score(queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """One row's fp64 scores [keys], from queries [heads, 128], weights [heads], keys [keys, 128]."""
    # SGLang's deterministic mode swaps in an mm and a bmm that have no fp64.
    dots = torch.addbmm(keys.new_zeros((), dtype=torch.float64), keys.double()[None], queries.double().T[None])
    return dots.relu() @ weights.double()


def read_keys(cache: torch.Tensor, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `length` keys and scales of the request that owns `pages`."""
    used = pages[: -(-length // keys_per_page(cache.shape))].long()
    if cache.ndim == 3:
        keys = cache.view(torch.uint8)[used].view(cache.dtype).flatten(0, 1)[:length]
        return keys, torch.ones(length, device=cache.device)
    codes, scales = (view[used].flatten(0, 1)[:length] for view in cache_views(cache))
    return codes.view(torch.float8_e4m3fn), scales


def score_paged(
    q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor,
    lengths: torch.Tensor, *, requests: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    capacity = block_table.shape[1] * keys_per_page(cache.shape)
    scores = torch.full((len(q_fp8), capacity), -torch.inf, dtype=torch.float32, device=cache.device)
    owners = range(len(q_fp8)) if requests is None else requests.tolist()
    for row, (request, length) in enumerate(zip(owners, lengths.clamp(0, capacity).tolist(), strict=True)):
        keys, scales = read_keys(cache, block_table[request], length)
        scores[row, :length] = score(q_fp8[row], weights[row], keys) * scales
    return scores
