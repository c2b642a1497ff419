"""What all layers of one forward share: its query rows, and the launches planned for them."""

from collections.abc import Callable, Hashable

import torch

from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.score.operands import Operands

Plan = Callable[[Operands, torch.Tensor], None]


class Step:
    """`parts` come in order. A query row in none of them is padding, or another rank's.

    Where a layer has queries for other ranks' rows too, `own_rows` picks this rank's out of them.
    """

    def __init__(self, *parts: Rows, own_rows: torch.Tensor | None = None) -> None:
        self.parts = [part.dense() for part in parts if len(part)]
        self.own_rows = own_rows
        # By k and the operands' layout. The first layer plans, and the others reuse.
        self.plans: dict[Hashable, list[Plan]] = {}
        ends = [0, *(part.start + len(part) for part in self.parts)]
        self.end = ends[-1]
        self.gaps = [
            slice(end, part.start) for end, part in zip(ends, self.parts, strict=False) if end < part.start
        ]


class Steps:
    """Translates each piece of an engine's metadata once a forward.

    Engines refill their metadata in place, and run one batch eagerly before they capture it. So
    a layer that comes a second time begins another forward, and gets a new step.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[object, Step, set[Hashable]]] = {}

    def get(
        self, metadata: object, layer: Hashable, translate: Callable[[], Step], part: Hashable = None
    ) -> Step:
        """`part` tells apart several steps that are made from one piece of metadata."""
        known = self._known.get((id(metadata), part))
        if known is None or layer in known[2]:
            # Kept here, the metadata cannot pass its id on.
            known = self._known[id(metadata), part] = (metadata, translate(), set())
        known[2].add(layer)
        return known[1]
