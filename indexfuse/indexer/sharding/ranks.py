"""One tensor-parallel group, and the collectives that sharing rows needs of it."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class Ranks(abc.ABC):
    """Around either engine's `GroupCoordinator`. All of its ranks must make the same calls."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = group.rank_in_group
        self.size: int = group.world_size

    @abc.abstractmethod
    def can_gather(self) -> bool: ...

    @abc.abstractmethod
    def gather(self, rows: torch.Tensor, own: torch.Tensor, sizes: list[int]) -> None:
        """Fill contiguous `rows` with each rank's share in turn. `own` is this rank's, and a view of it."""

    def all_to_all(self, sent: torch.Tensor, sent_sizes: list[int], received_sizes: list[int]) -> torch.Tensor:
        """The engines' own all-to-all takes only equal shares."""
        received = sent.new_empty(sum(received_sizes), *sent.shape[1:])
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self.group.device_group)
        return received

    def largest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks."""
        shared = torch.tensor(values, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.group.cpu_group)
        return shared.tolist()
