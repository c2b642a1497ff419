"""Selection in plain torch, which is the kernels' specification."""

import torch

from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.kernels.score.reference import owners_of, pages_at, score_paged


def select_topk(
    scores: torch.Tensor, lengths: torch.Tensor, k: int, *, starts: torch.Tensor | None = None
) -> torch.Tensor:
    indices = torch.full((len(scores), k), -1, dtype=torch.int32, device=scores.device)
    row_starts = [0] * len(scores) if starts is None else starts.tolist()
    for row, (start, length) in enumerate(zip(row_starts, lengths.tolist(), strict=True)):
        if start < 0 or length <= 0:
            continue
        # An ascending sort puts NaN last, so sort the negated scores. It is stable, for the ties.
        losses = 0.0 - scores[row, start : min(start + length, scores.shape[1])].double()
        winners = losses.where(~losses.isnan(), torch.nan).argsort(stable=True)[:k]
        indices[row, : len(winners)] = winners.sort().values
    return indices


def to_slots(
    positions: torch.Tensor, slot_table: torch.Tensor, requests: torch.Tensor | None = None
) -> torch.Tensor:
    """-1 for a position that has no page, or whose slot is beyond int32."""
    slots = torch.empty_like(positions)
    for row, request in enumerate(owners_of(len(positions), requests).tolist()):
        pages = pages_at(slot_table, request, positions[row] // PAGE_SIZE)
        fits = (pages >= 0) & (pages < 2**31 // PAGE_SIZE)
        slots[row] = (pages * PAGE_SIZE + positions[row] % PAGE_SIZE).where(fits, -1)
    return slots


def add_offsets(positions: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """-1 for a sum that is negative or beyond int32."""
    sums = positions.long() + offsets[:, None]
    return sums.where((positions >= 0) & (sums >= 0) & (sums < 2**31), -1).int()


def topk_paged(
    q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor,
    lengths: torch.Tensor, k: int, *, requests: torch.Tensor | None = None, rows_per_request: int = 1,
    slot_table: torch.Tensor | None = None, offsets: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    indices = torch.empty(len(q_fp8), k, dtype=torch.int32, device=cache.device)
    owners = owners_of(len(q_fp8), requests, rows_per_request)
    for row in range(len(q_fp8)):
        one = slice(row, row + 1)
        scores = score_paged(q_fp8[one], weights[one], cache, block_table, lengths[one], requests=owners[one])
        indices[one] = select_topk(scores, lengths[one], k)
    if slot_table is not None:
        return to_slots(indices, slot_table, owners)
    return indices if offsets is None else add_offsets(indices, offsets)
