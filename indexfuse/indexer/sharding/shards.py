"""Which rank takes which rows of one step, and the exchanges that follow from that."""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from indexfuse.indexer.sharding.ranks import Ranks

GATHERS, SHARED_ATTENTIONS = "gathers", "shared_attentions"
_ATTRIBUTE = "indexfuse_shards"

# How many of each this process has made.
exchanges = collections.Counter({GATHERS: 0, SHARED_ATTENTIONS: 0})


@dataclass(frozen=True)
class Shards:
    """Rank r takes the query rows from `bounds[r]` to `bounds[r + 1]`. All ranks take those outside."""

    ranks: Ranks
    bounds: tuple[int, ...]
    # Whether each rank gets all indices back, and whether it attends only for its own rows.
    gathers: bool = True
    attends: bool = False

    @property
    def own(self) -> slice:
        return slice(*self.bounds[self.ranks.rank : self.ranks.rank + 2])

    @property
    def sizes(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise(self.bounds)]

    def gather(self, indices: torch.Tensor) -> None:
        """Fill in the other ranks' rows of `indices` [rows, k]."""
        shared, sizes = indices[self.bounds[0] : self.bounds[-1]], self.sizes
        rows = shared.contiguous()
        self.ranks.gather(rows, rows.narrow(0, self.own.start - self.bounds[0], sizes[self.ranks.rank]), sizes)
        if rows is not shared:
            shared.copy_(rows)
        # Not those of `verify`, which gathers what a step would not.
        exchanges[GATHERS] += self.gathers

    def attend(
        self, q: torch.Tensor, width: int, attend: Callable[[torch.Tensor, slice], torch.Tensor]
    ) -> torch.Tensor:
        """[rows, heads, width] for this rank's heads of `q` [rows, heads, any]. Bounds must begin at 0.

        `attend` gets every rank's heads for this rank's rows, and those rows. Padding rows give zeros.
        """
        ranks, (rows, heads, _) = self.ranks, q.shape
        live = replace(self, bounds=tuple(min(each, rows) for each in self.bounds))
        sizes, end = live.sizes, live.bounds[-1]
        count = sizes[ranks.rank]
        # One name for every stage, so that only two of them are alive at a time.
        values = ranks.all_to_all(q[:end].contiguous(), sizes, [count] * ranks.size)
        if count:
            values = values.unflatten(0, (ranks.size, count)).transpose(0, 1).flatten(1, 2).contiguous()
            values = attend(values, live.own)
            values = values.unflatten(1, (ranks.size, heads)).transpose(0, 1).flatten(0, 1).contiguous()
        else:
            values = q.new_empty(0, heads, width)
        values = ranks.all_to_all(values, [count] * ranks.size, sizes)
        exchanges[SHARED_ATTENTIONS] += 1
        return values if end == rows else F.pad(values, (0, 0, 0, 0, 0, rows - end))


def attach(metadata: object, shards: Shards | None) -> None:
    """Decided once, when the engine builds a step's metadata, so that no two layers can differ."""
    vars(metadata)[_ATTRIBUTE] = shards


def shards_of(metadata: object) -> Shards | None:
    """A graph would freeze one step's bounds, so captured code takes all rows."""
    shards: Shards | None = getattr(metadata, _ATTRIBUTE, None)
    is_captured = shards and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return None if is_captured else shards
