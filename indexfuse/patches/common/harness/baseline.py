"""What `indexfuse bench` needs from an engine: its own kernels, ready to run on one layer's inputs."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from indexfuse.indexer.families.dsa_layer import Destination, DSALayer, Queries
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.step import Step
from indexfuse.kernels.common.launch import Target
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front.project import Matrix
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.v4_queries import QueryEncoder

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

    def step(self, *, to_slots: bool = False, settled: bool = False) -> Step:
        """What a patch would make of the engine's metadata."""
        requests, each = (
            (torch.zeros_like(self.lengths), 1) if self.is_prefill else (None, self.rows_per_request)
        )
        slot_table = self.block_table if to_slots else None
        return Step(
            Rows(
                self.block_table,
                self.lengths,
                requests,
                each,
                slot_table,
                settled=settled and not self.is_prefill,
            )
        )


@dataclass(frozen=True, kw_only=True)
class Layer(Keys):
    """One step of one DSA indexer."""

    indexer: DSALayer
    hidden: torch.Tensor
    latent: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor

    @property
    def destination(self) -> Destination:
        return Destination(self.positions, self.slots, self.cache)


class Projected(NamedTuple):
    """What the projections of V4 or QSA give: bf16 `q` [tokens, heads, 128], and `gates` [tokens, heads]."""

    q: torch.Tensor
    gates: torch.Tensor
    positions: torch.Tensor
    # fp32 cosines, then sines.
    cos_sin: torch.Tensor

    @property
    def gate_scale(self) -> float:
        return float(self.q[0].numel() ** -0.5)


class Scorer(abc.ABC):
    """From the query projection's output on, which is as much as the plugin replaces of V4 and QSA."""

    # Whether the engine's decode selections are physical slots.
    selects_slots = False
    qsa_page_keys = 16

    def setup(self, spec: IndexerSpec) -> Setup:
        """Of a server with default arguments."""
        return Setup()

    def query_encoder(self, target: Target) -> QueryEncoder:
        """What the patch for V4 puts in the place of `queries`."""
        return QueryEncoder(target, hadamard=False)

    def angles(self, cos_sin: torch.Tensor) -> torch.Tensor:
        """V4's table, as the engine keeps it."""
        return cos_sin

    @abc.abstractmethod
    def queries(self, layer: Keys, projected: Projected) -> Callable[[], Queries]:
        """The query kernel of V4 or QSA. QSA's queries may have further heads of zeros."""

    @abc.abstractmethod
    def select(self, layer: Keys) -> Select:
        """Prepares what the engine prepares once for all layers, and returns the timed part."""


class Indexer(Scorer):
    """A whole DSA indexer. Like `select`, each method returns the timed part."""

    # The engine's second stream, if its indexer has one.
    side_stream: torch.cuda.Stream | None = None

    def shared_work(self, layer: Layer) -> Callable[[], object]:
        """What stock's front does besides indexing, and so still runs beside ours."""
        return lambda: None

    @abc.abstractmethod
    def block_fp8_linear(self, queries: Matrix) -> Callable[[torch.Tensor], torch.Tensor]: ...

    @abc.abstractmethod
    def encode(self, layer: Layer, q: torch.Tensor, both: torch.Tensor) -> Callable[[], Queries]:
        """The query and key kernels alone, given bf16 projections."""

    @abc.abstractmethod
    def front(self, layer: Layer) -> Callable[[], Queries]: ...


class Attention(NamedTuple):
    """One step of sparse attention, in the order of `sparse_attention`'s arguments."""

    q_latent: torch.Tensor
    q_rope: torch.Tensor
    latents: torch.Tensor
    slots: torch.Tensor
    scale: float


class Attender(Protocol):
    # Whether it reads the scaled FP8 format, and not bf16.
    scaled: bool

    def attend(self, step: Attention) -> Callable[[], torch.Tensor]:
        """Prepares what the engine prepares once for all layers, and returns the timed part."""
