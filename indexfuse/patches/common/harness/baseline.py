"""What `indexfuse bench` needs from an engine: its own kernels, ready to run on one layer's inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from indexfuse.indexer.families.dsa_front import Front
from indexfuse.kernels.common.layout import Encoding
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.select.gathered import HostScorer

Queries = tuple[torch.Tensor, torch.Tensor]
Select = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Keys:
    """What one step's queries are scored against. Every request brings the same number of rows."""

    cache: torch.Tensor
    block_table: torch.Tensor
    lengths: torch.Tensor
    keys: int
    top_k: int
    is_prefill: bool

    @property
    def rows_per_request(self) -> int:
        return len(self.lengths) // len(self.block_table)


@dataclass(frozen=True, kw_only=True)
class Layer(Keys):
    """One step of one DSA indexer."""

    front: Front
    queries: Matrix
    hidden: torch.Tensor
    latent: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor


class Scorer(Protocol):
    """Scoring and selection alone, which is what the plugin replaces of V4 and QSA."""

    name: str
    # Whether the engine's decode selections are physical slots.
    selects_slots: bool
    # The engine's scorer, if the patch borrows it for some prefills.
    host_scorer: HostScorer | None

    def select(self, layer: Keys) -> Select:
        """Prepares what the engine prepares once for all layers, and returns the timed part."""


class QSAScorer(Scorer, Protocol):
    page_keys: int


class Baseline(Scorer, Protocol):
    """Like `select`, each method returns the timed part."""

    # The engine's second stream, if its indexer has one.
    side_stream: torch.cuda.Stream | None

    def encoding(self, plain: Encoding) -> Encoding:
        """A model's encoding with the engine's conventions."""

    def wq_b(self, queries: Matrix) -> Callable[[torch.Tensor], torch.Tensor]: ...

    def shared_work(self, layer: Layer) -> Callable[[], object]:
        """What stock's front does besides indexing, and so still runs beside ours."""

    def encode(self, layer: Layer, q: torch.Tensor, both: torch.Tensor) -> Callable[[], Queries]:
        """The query and key kernels alone, given bf16 projections."""

    def front(self, layer: Layer) -> Callable[[], Queries]: ...


class Attention(NamedTuple):
    """One step of sparse attention, in the order of `sparse_attention`'s arguments."""

    q_latent: torch.Tensor
    q_rope: torch.Tensor
    latents: torch.Tensor
    slots: torch.Tensor
    scale: float


class Attender(Protocol):
    name: str
    # Whether it reads the scaled FP8 format, and not bf16.
    scaled: bool

    def attend(self, step: Attention) -> Callable[[], torch.Tensor]:
        """Prepares what the engine prepares once for all layers, and returns the timed part."""
