"""V4's query kernel, in the place of an engine's."""

from dataclasses import dataclass

import torch

from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.launch import Target
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.kernels.front.prepare import FEW_TOKENS
from indexfuse.kernels.grouped.v4_queries import encode_v4_queries


@dataclass(frozen=True)
class QueryEncoder:
    target: Target
    # The engine's keys decide.
    hadamard: bool
    # Smaller steps keep the engine's kernel.
    fewest_tokens: int = 1

    def __call__(
        self,
        q: torch.Tensor,
        gates: torch.Tensor,
        gate_scale: float,
        angles: torch.Tensor,
        positions: torch.Tensor,
    ) -> Queries:
        inputs = (dense(q), dense(gates), gate_scale, dense(angles), dense(positions))
        return encode_v4_queries(*inputs, self.target, hadamard=self.hadamard)

    def warm_up(self, heads: int, angles: torch.Tensor, position_type: torch.dtype) -> None:
        for tokens in {self.fewest_tokens, FEW_TOKENS + 1}:
            gates = angles.new_zeros(tokens, heads, dtype=torch.bfloat16)
            q, positions = gates.new_zeros(*gates.shape, HEAD_DIM), gates.new_zeros(tokens, dtype=position_type)
            self(q, gates, 1.0, angles, positions)
