"""Selection in plain torch, which is the kernels' specification."""

import torch

from indexfuse.kernels.score.reference import score_paged


def select_topk(
    scores: torch.Tensor, lengths: torch.Tensor, k: int, *, starts: torch.Tensor | None = None
) -> torch.Tensor:
    indices = torch.full((len(scores), k), -1, dtype=torch.int32, device=scores.device)
    row_starts = [0] * len(scores) if starts is None else starts.tolist()
    for row, (start, length) in enumerate(zip(row_starts, lengths.tolist(), strict=True)):
        # An ascending sort puts NaN last, so sort the negated scores. It is stable, for the ties.
        losses = 0.0 - scores[row, start : start + max(length, 0)].double()
        winners = losses.where(~losses.isnan(), torch.nan).argsort(stable=True)[:k]
        indices[row, : len(winners)] = winners.sort().values
    return indices


def topk_paged(
    q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor,
    lengths: torch.Tensor, k: int, *, requests: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    indices = torch.empty(len(q_fp8), k, dtype=torch.int32, device=cache.device)
    owners = torch.arange(len(q_fp8)) if requests is None else requests
    for row in range(len(q_fp8)):
        one = slice(row, row + 1)
        scores = score_paged(q_fp8[one], weights[one], cache, block_table, lengths[one], requests=owners[one])
        indices[one] = select_topk(scores, lengths[one], k)
    return indices
