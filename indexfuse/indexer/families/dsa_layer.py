"""A DSA layer's indexer: the shared scoring and selection, behind a front over its owner's weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.invariant import Product, can_project, project_invariant, project_together
from indexfuse.kernels.front.prepare import FEW_TOKENS, Encoder, KeyTensors
from indexfuse.kernels.front.project import TOKEN_TILES, Matrix, Projector

# FP8 queries [tokens, heads, 128], and each head's fp32 weight.
Queries = tuple[torch.Tensor, torch.Tensor]


class Weights(NamedTuple):
    # wk's rows, then weights_proj's. Only the latter where `wk` is set.
    key_gates: torch.Tensor
    # The owner's query projection, and its matrix if our own GEMM may stand in for that call.
    wq_b: Callable[[torch.Tensor], torch.Tensor]
    query_matrix: Matrix | None
    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    cos_sin: torch.Tensor
    # The same two for a key projection that the owner keeps apart, such as a quantised one.
    wk: Callable[[torch.Tensor], torch.Tensor] | None = None
    key_matrix: Matrix | None = None

    def formats(self) -> tuple[bool, ...]:
        return self.wk is None, self.key_matrix is None, self.query_matrix is None


class Destination(NamedTuple):
    """Where a step's keys go. Tokens beyond those of `slots` are padding, and give no output."""

    positions: torch.Tensor
    slots: torch.Tensor
    cache: torch.Tensor


def linear_fp32(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`inputs @ weight.T`, unrounded: gates rounded to bf16 would create ties between keys."""
    if inputs.is_cuda and inputs.dtype == weight.dtype != torch.float32 and inputs.shape[0]:
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)
    return inputs.float() @ weight.float().T


class DSALayer(LayerIndexer):
    """Kernels are bound to the weights' shapes. Owners reload and offload the tensors, so each call asks.

    `settled` says that positions and slots are written well before a call, as an engine's are.
    """

    def __init__(
        self,
        spec: IndexerSpec,
        mode: Mode,
        weights: Callable[[], Weights],
        *,
        settled: bool = True,
        side_stream: torch.cuda.Stream | None = None,
    ) -> None:
        super().__init__(spec, mode)
        self.weights, self._settled, self._side_stream = weights, settled, side_stream
        self._encoder, self._projector = Encoder(spec.encoding, mode.target), None
        first = weights()
        self._formats = first.formats()
        if (
            mode.front is Front.FUSED
            and not mode.invariant
            and first.query_matrix
            and (first.key_matrix or not first.wk)
        ):
            # With FP8 weights, an owner that overlaps its two GEMMs wins by 1 µs at 64 tokens.
            overlapped = side_stream is not None and first.query_matrix.scales is not None and not first.wk
            most_tokens = TOKEN_TILES[-2 if overlapped else -1]
            self._projector = Projector(
                first.key_gates, first.query_matrix, mode.target, most_tokens, first.key_matrix
            )

    def prepare(
        self, hidden: torch.Tensor, latent: torch.Tensor, to: Destination, overlap: bool = False
    ) -> Queries:
        """Project, cache the keys, and return the queries. With `overlap`, captured GEMMs share two streams."""
        weights = self.weights()
        if self.mode.front is Front.SPLIT:
            apart = [self._linear(hidden, part) for part in weights.key_gates.tensor_split([HEAD_DIM])]
            return self.encode(self._project_queries(latent, weights), apart[0], apart[1], to)
        # Any copy is made now: the encoder reads these while the kernel before it still runs.
        tensors = _tensors(weights, to)
        if self._projector and self._projector.accepts(hidden, latent) and weights.formats() == self._formats:
            assert weights.query_matrix
            q, both = self._projector(
                hidden, latent, weights.key_gates, weights.query_matrix, weights.key_matrix
            )
            return self._encoder.prepare(q, both, None, tensors, after_project=True)
        if not weights.wk and (matrix := self._own_query_matrix(latent, weights)):
            products = Product(hidden, Matrix(weights.key_gates)), Product(latent, matrix, latent.dtype)
            both, q = project_together(self.mode.target, *products)
            return self._encode(q, both, None, tensors)
        # Outside a graph, a second stream costs more host time than the overlap saves.
        if overlap and self._side_stream is not None and torch.cuda.is_current_stream_capturing():
            main_stream = torch.cuda.current_stream()
            self._side_stream.wait_stream(main_stream)
            # The main stream's work goes first. The other order makes a graph fan out over new streams.
            q = self._project_queries(latent, weights)
            with torch.cuda.stream(self._side_stream):
                key, gates = self._project(hidden, weights)
            main_stream.wait_stream(self._side_stream)
            # SGLang goes on with the side stream at once, and must not get this memory while we read it.
            key.record_stream(main_stream)
            if gates is not None:
                gates.record_stream(main_stream)
        else:
            (key, gates), q = self._project(hidden, weights), self._project_queries(latent, weights)
        return self._encode(q, key, gates, tensors)

    def project(self, hidden: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
        """The key and the gates, by GEMMs that suit any number of tokens."""
        key, gates = self._project(hidden, weights)
        return (key[:, :HEAD_DIM], key[:, HEAD_DIM:]) if gates is None else (key, gates)

    def _project(self, hidden: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, torch.Tensor | None]:
        """In the `Encoder`'s form, which needs no views, at 2 µs of the host's time each."""
        both = self._linear(hidden, weights.key_gates)
        if weights.wk is None:
            return both, None
        if self.mode.invariant and weights.key_matrix and can_project(hidden, weights.key_matrix):
            return project_invariant(hidden, weights.key_matrix, self.mode.target), both
        return weights.wk(hidden), both

    def _own_query_matrix(self, latent: torch.Tensor, weights: Weights) -> Matrix | None:
        matrix = weights.query_matrix
        return matrix if self.mode.invariant and matrix and can_project(latent, matrix) else None

    def _project_queries(self, latent: torch.Tensor, weights: Weights) -> torch.Tensor:
        if matrix := self._own_query_matrix(latent, weights):
            return project_invariant(latent, matrix, self.mode.target, latent.dtype)
        return weights.wq_b(latent)

    def encode(self, q: torch.Tensor, key: torch.Tensor, gates: torch.Tensor, to: Destination) -> Queries:
        """The second half of `prepare`, for an owner that has made the projections."""
        if self.mode.front is not Front.SPLIT:
            return self._encode(q, key, gates, _tensors(self.weights(), to))
        live, tensors = len(to.slots), _tensors(self.weights(), to)
        q = q[:live].reshape(live, gates.shape[1], HEAD_DIM)
        return reference.prepare(self.spec.encoding, q, key[:live], gates[:live], **_for_torch(tensors))

    def _encode(
        self, q: torch.Tensor, key: torch.Tensor, gates: torch.Tensor | None, tensors: KeyTensors
    ) -> Queries:
        after_project = self._settled and tensors.slots.shape[0] <= FEW_TOKENS
        return self._encoder.prepare(
            dense(q), dense(key), None if gates is None else dense(gates), tensors, after_project
        )

    def write_keys(self, hidden: torch.Tensor, to: Destination, key: torch.Tensor | None = None) -> None:
        """For steps in which every row selects all of its keys. An owner may bring `key`, projected."""
        weights = self.weights()
        if key is None:
            key = self._project(hidden[: len(to.slots)], weights)[0]
        if self.mode.front is Front.SPLIT:
            reference.prepare_keys(self.spec.encoding, key[:, :HEAD_DIM], **_for_torch(_tensors(weights, to)))
        else:
            self._encoder.prepare_keys(dense(key), _tensors(weights, to))

    def _linear(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (
            project_invariant(hidden, Matrix(weight), self.mode.target)
            if self.mode.invariant
            else linear_fp32(hidden, weight)
        )


def _tensors(weights: Weights, to: Destination) -> KeyTensors:
    return KeyTensors(
        weights.norm_weight.contiguous(),
        weights.norm_bias.contiguous(),
        weights.cos_sin.contiguous(),
        to.positions.contiguous(),
        to.slots.contiguous(),
        to.cache,
    )


def _for_torch(tensors: KeyTensors) -> dict[str, torch.Tensor]:
    return {**tensors._asdict(), "positions": tensors.positions[: len(tensors.slots)]}
