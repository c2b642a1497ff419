"""Hidden states to cached keys and FP8 queries, over weights that someone else owns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from indexfuse.kernels.common.layout import HEAD_DIM, Encoding
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.prepare import FEW_TOKENS, prepare, prepare_keys, prepare_splits
from indexfuse.kernels.front.project import TOKEN_TILES, Matrix, can_project, project


def linear_fp32(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`inputs @ weight.T`, unrounded: gates rounded to bf16 would create ties between keys."""
    if inputs.is_cuda and inputs.dtype == weight.dtype != torch.float32 and len(inputs):
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)
    return inputs.float() @ weight.float().T


@dataclass(frozen=True, kw_only=True)
class Front:
    """Rows of `hidden` and `latent` beyond those of `slots` are padding, and give no output."""

    encoding: Encoding
    # wk's rows, then weights_proj's.
    key_gates: torch.Tensor
    # The owner's query projection, and its matrix if our own GEMM may stand in for that call.
    wq_b: Callable[[torch.Tensor], torch.Tensor]
    query_matrix: Matrix | None
    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    cos_sin: torch.Tensor
    # Above this, the owner's GEMMs are faster than ours.
    own_gemm_tokens: int = TOKEN_TILES[-1]
    # Whether positions and slots are written well before the call, as an engine's are.
    settled_step: bool = False
    # For `key_gates`. An owner that must be batch-invariant takes `project_keys`.
    linear: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = linear_fp32

    def prepare(
        self,
        hidden: torch.Tensor,
        latent: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        cache: torch.Tensor,
        side_stream: torch.cuda.Stream | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With `side_stream`, the two GEMMs overlap even where they are not one launch."""
        tensors, live = self.cache_arguments(positions, slots, cache), len(slots)
        matrix = self.query_matrix if len(hidden) <= self.own_gemm_tokens else None
        if matrix is not None and can_project(hidden, latent, self.key_gates, matrix):
            q, key, gates = project(hidden, latent, self.key_gates, matrix)
            return prepare_splits(self.encoding, q[:, :live], key[:, :live], gates[:, :live], **tensors)
        if side_stream is None:
            both = self.linear(hidden, self.key_gates)
            q = self.wq_b(latent)
        else:
            main_stream = torch.cuda.current_stream()
            side_stream.wait_stream(main_stream)
            # The main stream's work goes first. The other order makes a graph fan out over new streams.
            q = self.wq_b(latent)
            with torch.cuda.stream(side_stream):
                both = self.linear(hidden, self.key_gates)
            main_stream.wait_stream(side_stream)
            # SGLang goes on with the side stream at once, and must not get this memory while we read it.
            both.record_stream(main_stream)
        return self.encode(q[:live], both[:live], tensors)

    def encode(
        self, q: torch.Tensor, key_and_gates: torch.Tensor, tensors: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The query and key kernels alone. `tensors` comes from `cache_arguments`."""
        projections = (q.unflatten(1, (-1, HEAD_DIM)), *key_and_gates.tensor_split([HEAD_DIM], dim=1))
        if self.settled_step and len(q) <= FEW_TOKENS and q.is_contiguous():
            return prepare_splits(self.encoding, *(part[None] for part in projections), **tensors)
        return prepare(self.encoding, *projections, **tensors)

    def prepare_split(
        self,
        hidden: torch.Tensor,
        latent: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        cache: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`prepare` as three projections and plain torch."""
        live = len(slots)
        key, gates = (self.linear(hidden, part)[:live] for part in self.key_gates.tensor_split([HEAD_DIM]))
        q = self.wq_b(latent)[:live].unflatten(1, (-1, HEAD_DIM))
        return reference.prepare(self.encoding, q, key, gates, **self.cache_arguments(positions, slots, cache))

    def write_keys(
        self, hidden: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor
    ) -> None:
        key = self.linear(hidden[: len(slots)], self.key_gates)[:, :HEAD_DIM]
        prepare_keys(self.encoding, key, **self.cache_arguments(positions, slots, cache))

    def cache_arguments(
        self, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        # Any copy is made now: no kernel may come between `project` and `prepare_splits`.
        return {
            "norm_weight": self.norm_weight.contiguous(),
            "norm_bias": self.norm_bias.contiguous(),
            "cos_sin": self.cos_sin.contiguous(),
            "positions": positions[: len(slots)].contiguous(),
            "slots": slots.contiguous(),
            "cache": cache,
        }
