"""Memory that all of a worker's steps share. From their own pools, its graphs could each take a block."""

from typing import NamedTuple

import torch

from indexfuse.kernels.common.launch import target_of

# In one launch of the scorer.
MAX_SCORED_ROWS = 4096


class Scratch(NamedTuple):
    scores: torch.Tensor
    # One for each row that several programs can share. Kernels find them zero, and leave them so.
    tickets: torch.Tensor
    # Where each row of a launch has its scores, and then its ticket.
    row_starts: torch.Tensor


_held: dict[torch.device, Scratch] = {}


def hold_scratch(device: torch.device, size_in_bytes: int) -> None:
    """Call this before any capture. The first call's size stays, because graphs keep the address."""
    if device not in _held:
        scores = torch.empty(size_in_bytes // 4, dtype=torch.float32, device=device)
        tickets = scores.new_zeros(target_of(device).multiprocessors, dtype=torch.int32)
        _held[device] = Scratch(scores, tickets, tickets.new_empty(2 * MAX_SCORED_ROWS))


def held_scratch(device: torch.device) -> Scratch | None:
    return _held.get(device)
