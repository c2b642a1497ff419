"""RoPE tables for the modules and the deterministic modes. Otherwise an engine's indexer reads its own."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from indexfuse.indexer.config import UnsupportedModelError, boolean, number, positive_integer, section, text

# Angles are computed in fp32, which holds every position up to here exactly.
MAX_POSITIONS = 2**24
_ROWS_AT_ONCE = 2**16

_PLAIN = ("default", "mrope")
_YARN = ("yarn", "deepseek_yarn")
# For these, an engine's table has one row of cosines and sines for each position.
_ONE_ROW_EACH = (*_PLAIN, *_YARN, "linear", "llama3", "ntk", "proportional", "deepseek_llama_scaling")
_SCALING_KEYS = (
    *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("alpha", "short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
)


@dataclass(frozen=True)
class Rope:
    """Plain RoPE. A `factor` stretches it: with `original_positions` as YaRN does, and otherwise evenly."""

    theta: float
    max_positions: int
    factor: float = 1.0
    original_positions: int = 0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    amplitude: float = 1.0
    truncate: bool = True
    # How much of their own frequency YaRN's fast pairs keep.
    extrapolation: float = 1.0

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> "Rope":
        kind, parameters = _require_kind(values, (*_PLAIN, *_YARN, "linear")), rope_parameters(values)
        theta = number(parameters, "rope_theta", number(values, "rope_theta", 10000.0))
        if theta <= 1:
            raise ValueError(f"config: rope_theta must be above 1, not {theta}.")
        max_positions = positive_integer(values, "max_position_embeddings")
        if max_positions > MAX_POSITIONS:
            raise UnsupportedModelError(
                f"config: max_position_embeddings is {max_positions}; the limit is {MAX_POSITIONS}."
            )
        if kind in _PLAIN:
            _refuse_untyped_scaling(values)
            return cls(theta, max_positions)

        factor = number(parameters, "factor")
        if factor < 1:
            raise ValueError(f"config: factor must be at least 1, not {factor}.")
        original = positive_integer({**values, **parameters}, "original_max_position_embeddings", max_positions)
        # People add scaling and leave max_position_embeddings as it is.
        max_positions = max(max_positions, int(min(original * factor, MAX_POSITIONS)))
        if kind == "linear":
            return cls(theta, max_positions, factor)
        gain = 0.1 * math.log(factor)
        amplitude = (1 + gain * number(parameters, "mscale", 1.0)) / (
            1 + gain * number(parameters, "mscale_all_dim", 0.0)
        )
        return cls(
            theta,
            max_positions,
            factor,
            original,
            number(parameters, "beta_fast", 32.0) or 32.0,
            number(parameters, "beta_slow", 1.0) or 1.0,
            number(parameters, "attention_factor", amplitude * number(parameters, "attn_factor", 1.0)),
            boolean(parameters, "truncate", True),
            number(parameters, "extrapolation_factor", 1.0),
        )

    def frequencies(self, dim: int) -> torch.Tensor:
        pairs = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
        plain: torch.Tensor = 1.0 / (self.theta ** (2 * pairs / dim).double()).float()
        if self.factor == 1 or not self.original_positions:
            return plain / self.factor

        def pair_that_turns(turns: float) -> float:
            return dim / 2 * math.log(self.original_positions / (2 * math.pi * turns), self.theta)

        # Fast pairs keep their frequency, slow ones are stretched, and a ramp joins the two.
        first, last = max(pair_that_turns(self.beta_fast), 0), min(pair_that_turns(self.beta_slow), dim - 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        stretched = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        stretched += (1 - stretched) * (1 - self.extrapolation)
        return plain / self.factor * stretched + plain * (1 - stretched)


def rope_parameters(values: Mapping[str, Any]) -> Mapping[str, Any]:
    # People extend a context by adding rope_scaling to a saved config, so it wins, as in transformers.
    return {**section(values, "rope_parameters"), **section(values, "rope_scaling")}


def _kind(parameters: Mapping[str, Any], default: str) -> str:
    return text(parameters, "rope_type", text(parameters, "type", default))


def _require_kind(values: Mapping[str, Any], kinds: tuple[str, ...]) -> str:
    parameters = rope_parameters(values)
    if any(isinstance(value, Mapping) for value in parameters.values()):
        raise UnsupportedModelError("config: rope_parameters that differ between layers are not supported.")
    if parameters.get("use_fope"):
        raise UnsupportedModelError("config: use_fope asks for Fourier embeddings, which are not supported.")
    kind = _kind(section(values, "rope_scaling"), _kind(section(values, "rope_parameters"), "default"))
    if kind not in kinds:
        raise UnsupportedModelError(f"config: the RoPE type {kind!r} is not supported; {', '.join(kinds)} are.")
    return kind


def _refuse_untyped_scaling(values: Mapping[str, Any]) -> None:
    for name in ("rope_scaling", "rope_parameters"):
        parameters = section(values, name)
        if _kind(parameters, ""):
            return
        if stated := [key for key in _SCALING_KEYS if parameters.get(key, 1) != 1]:
            raise ValueError(f"config: {name} has {stated[0]} but no rope_type, such as yarn or linear.")


def require_readable_table(values: Mapping[str, Any]) -> None:
    """Raises unless the kernels can read the table that an engine builds for this config."""
    _require_kind(values, _ONE_ROW_EACH)
    if isinstance(rope_parameters(values).get("factor"), list | tuple):
        raise UnsupportedModelError("config: a RoPE factor that is a list needs a table for each entry.")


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
        table = angles.new_empty(len(angles), dim)
        # In fp64, so that a trainer's torch gives the same bytes as an engine's.
        for rows, exact in zip(table.split(_ROWS_AT_ONCE), angles.split(_ROWS_AT_ONCE), strict=True):
            rows.copy_(torch.cat([exact.double().cos(), exact.double().sin()], dim=1).mul_(rope.amplitude))
        _tables[rope, dim, device] = table
    return table
