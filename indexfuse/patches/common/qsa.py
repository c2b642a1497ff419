"""QSA's scoring, as both engines hold its inputs."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from indexfuse.kernels.select.paged import topk_paged
from indexfuse.patches.common.warm_up import warm_up_selection


@functools.cache
def _equal_weights(heads: int, device: torch.device) -> torch.Tensor:
    """QSA has no head gates, and a common factor changes no ranking."""
    return torch.ones(1, heads, dtype=torch.float32, device=device)


def topk_groups(q: torch.Tensor, cache: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    """`topk_paged` without weights, for a cache [pages, keys, 1, 128]."""
    weights = _equal_weights(q.shape[1], q.device).expand(len(q), -1)
    return topk_paged(q, weights, cache.squeeze(2), *arguments, **options)


def warm_up_groups(heads: int, k: int, cache: torch.Tensor, rows_per_request: Collection[int]) -> None:
    # Made during a capture, the weights would belong to that graph's memory.
    _equal_weights(heads, cache.device)
    warm_up_selection(
        heads, k, cache.squeeze(2), rows_per_request=rows_per_request, to_slots=False, offsets=False
    )
