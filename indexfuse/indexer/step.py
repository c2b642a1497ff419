"""What all layers of one forward share: its query rows, and the launches planned for them."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from indexfuse.indexer.sharding.shards import Shards
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.score.operands import Operands

# Takes the rows, a layer's operands, the output, and the held `scores` and `row_starts`, if there are any.
Plan = Callable[[Rows, Operands, torch.Tensor, torch.Tensor | None, torch.Tensor | None], None]


class Step:
    """`rows` come in order. A query row in none of them is padding, or another rank's.

    Where a layer has queries for other ranks' rows too, `own_rows` picks this rank's out of them.
    With `shards`, all ranks have the same `rows`, and each works on its part.
    `multiprocessors` is set where the engine keeps the others for communication.
    """

    def __init__(
        self, *rows: Rows, own_rows: torch.Tensor | None = None, shards: Shards | None = None,
        multiprocessors: int | None = None,
    ) -> None:  # fmt: skip
        self.rows = [each.dense() for each in rows if len(each)]
        self.own_rows, self.shards, self.multiprocessors = own_rows, shards, multiprocessors
        self.end = self.rows[-1].start + len(self.rows[-1]) if self.rows else 0
        # What this rank takes of `rows`.
        self.parts = self.rows
        if shards:
            spans = ((0, shards.bounds[0]), (shards.own.start, shards.own.stop), (shards.bounds[-1], self.end))
            self.parts = [part for each in self.rows for span in spans if len(part := each.between(*span))]
        # For each of `parts`, by the layout of a layer's tensors. The first layer plans, and the others reuse.
        self.plans: dict[Hashable, list[tuple[Rows, Plan]]] = {}
        written = self.parts if shards and not shards.gathers else self.rows
        ends = [0, *(each.start + len(each) for each in written)]
        starts = [*(each.start for each in written), self.end]
        self.gaps = [slice(end, start) for end, start in zip(ends, starts, strict=True) if end < start]
        self.can_settle = any(each.requests is None and not each.settled for each in self.parts)

    def settle(self) -> None:
        """Once a layer's scorer has waited for the decode rows, those of later layers need not."""
        self.parts = [replace(each, settled=each.requests is None) for each in self.parts]
        self.plans, self.can_settle = {}, False


def shared_step(owner: object, layer: Hashable, translate: Callable[[], Step], which: Hashable = None) -> Step:
    """Translates once a forward. The step is kept on `owner`, and goes with it. `which` tells several apart.

    Engines refill their metadata in place, and run one batch eagerly before they capture it. So
    a layer that comes a second time begins another forward, and gets a new step.
    """
    known, key = vars(owner).setdefault("indexfuse_steps", {}), (id(owner), which)
    if key not in known or layer in known[key][1]:
        known[key] = (translate(), set())
    step: Step = known[key][0]
    known[key][1].add(layer)
    return step
