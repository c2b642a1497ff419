"""RoPE tables for use without an engine. Inside an engine, the indexer reads the engine's own."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from indexfuse.indexer.config import number, positive_integer


@dataclass(frozen=True)
class Rope:
    """Plain RoPE, or YaRN if `factor` is above 1."""

    theta: float
    max_positions: int
    factor: float = 1.0
    original_positions: int = 0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    amplitude: float = 1.0

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> "Rope":
        parameters = values.get("rope_parameters") or values.get("rope_scaling") or {}
        if not isinstance(parameters, Mapping):
            raise ValueError(f"config: the RoPE parameters must be an object, not {parameters!r}.")
        theta = number(parameters, "rope_theta", number(values, "rope_theta", 10000.0))
        if theta <= 1:
            raise ValueError(f"config: rope_theta must be above 1, not {theta}.")
        max_positions = positive_integer(values, "max_position_embeddings")
        kind = parameters.get("rope_type") or parameters.get("type") or "default"
        if kind == "default":
            return cls(theta, max_positions)
        if kind not in ("yarn", "deepseek_yarn"):
            raise ValueError(f"config: the RoPE type {kind!r} is not supported; default and yarn are.")

        factor = max(number(parameters, "factor"), 1.0)
        gain = 0.1 * math.log(factor)
        amplitude = (1 + gain * number(parameters, "mscale", 1.0)) / (
            1 + gain * number(parameters, "mscale_all_dim", 0.0)
        )
        return cls(
            theta,
            max_positions,
            factor,
            positive_integer(parameters, "original_max_position_embeddings", max_positions),
            number(parameters, "beta_fast", 32.0) or 32.0,
            number(parameters, "beta_slow", 1.0) or 1.0,
            number(parameters, "attention_factor", amplitude),
        )

    def frequencies(self, dim: int) -> torch.Tensor:
        pairs = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
        plain: torch.Tensor = 1.0 / self.theta ** (2 * pairs / dim)
        if self.factor == 1:
            return plain

        def pair_that_turns(turns: float) -> float:
            return dim / 2 * math.log(self.original_positions / (2 * math.pi * turns), self.theta)

        # Fast pairs keep their frequency, slow ones are stretched, and a ramp joins the two.
        first = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        last = min(math.ceil(pair_that_turns(self.beta_slow)), dim - 1)
        stretched = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        return plain / self.factor * stretched + plain * (1 - stretched)


# A table can take 256 MiB, so all of a model's layers share one for as long as any of them lives.
_tables: weakref.WeakValueDictionary[tuple[Rope, int, torch.device], torch.Tensor] = (
    weakref.WeakValueDictionary()
)


def cos_sin_table(rope: Rope, dim: int, device: torch.device) -> torch.Tensor:
    """fp32 [positions, dim]: each row holds the cosines, then the sines."""
    table = _tables.get((rope, dim, device))
    if table is None:
        positions = torch.arange(rope.max_positions, dtype=torch.float32, device=device)
        angles = torch.outer(positions, rope.frequencies(dim).to(device))
        table = _tables[rope, dim, device] = torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)
    return table
