"""RoPE tables for use without an engine. Inside an engine, the indexer reads the engine's own."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from indexfuse.indexer.config import UnsupportedModelError, boolean, number, positive_integer, section, text

# Angles are computed in fp32, which holds every position up to here exactly.
MAX_POSITIONS = 2**24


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
        current, older = section(values, "rope_parameters"), section(values, "rope_scaling")
        parameters = rope_parameters(values)
        if any(isinstance(value, Mapping) for value in parameters.values()):
            raise UnsupportedModelError("config: rope_parameters that differ between layers are not supported.")
        theta = number(parameters, "rope_theta", number(values, "rope_theta", 10000.0))
        if theta <= 1:
            raise ValueError(f"config: rope_theta must be above 1, not {theta}.")
        max_positions = positive_integer(values, "max_position_embeddings")
        if max_positions > MAX_POSITIONS:
            raise UnsupportedModelError(
                f"config: max_position_embeddings is {max_positions}; the limit is {MAX_POSITIONS}."
            )
        kind = _kind(older, default=_kind(current, default="default"))
        if kind == "default":
            return cls(theta, max_positions)
        if kind not in ("yarn", "deepseek_yarn"):
            raise UnsupportedModelError(
                f"config: the RoPE type {kind!r} is not supported; default and yarn are."
            )
        if not boolean(parameters, "truncate", True):
            raise UnsupportedModelError("config: YaRN with truncate set to false is not supported.")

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


def rope_parameters(values: Mapping[str, Any]) -> Mapping[str, Any]:
    # People extend a context by adding rope_scaling to a saved config, so it wins, as in transformers.
    return {**section(values, "rope_parameters"), **section(values, "rope_scaling")}


def _kind(parameters: Mapping[str, Any], default: str) -> str:
    return text(parameters, "rope_type", text(parameters, "type", default))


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
