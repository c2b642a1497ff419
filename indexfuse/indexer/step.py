"""What all layers of one forward share: its query rows, and the launches planned for them."""

from collections.abc import Callable, Hashable

import torch

from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.score.operands import Operands

# Takes the rows, a layer's operands, the output, and the held `scores` and `row_starts`, if there are any.
Plan = Callable[[Rows, Operands, torch.Tensor, torch.Tensor | None, torch.Tensor | None], None]


class Step:
    """`rows` come in order. A query row in none of them is padding, or another rank's.

    Where a layer has queries for other ranks' rows too, `own_rows` picks this rank's out of them.
    `multiprocessors` is set where the engine keeps the others for communication.
    """

    def __init__(
        self, *rows: Rows, own_rows: torch.Tensor | None = None, multiprocessors: int | None = None
    ) -> None:
        self.rows = [each.dense() for each in rows if len(each)]
        self.own_rows, self.multiprocessors = own_rows, multiprocessors
        # For each of `rows`, by the layout of a layer's tensors. The first layer plans, and the others reuse.
        self.plans: dict[Hashable, list[tuple[Rows, Plan]]] = {}
        ends = [0, *(each.start + len(each) for each in self.rows)]
        self.end = ends[-1]
        self.gaps = [
            slice(end, each.start) for end, each in zip(ends, self.rows, strict=False) if end < each.start
        ]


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
