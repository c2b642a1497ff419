"""Reading a model's config from the forms in which people have it."""

import enum
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 16 << 20


class UnsupportedModelError(ValueError):
    """The config is valid, but its indexer is not one that indexfuse computes."""


class Family(enum.Enum):
    DSA = "DeepSeek-V3.2 or GLM-5.x"
    V4 = "DeepSeek-V4"
    QSA = "Qwen's QSA"


# The models whose indexers we compute. Relatives share their keys, and no key need give one away.
MODEL_TYPES = {
    Family.DSA: ("deepseek_v32", "deepseek_v3", "deepseek_mtp", "glm_moe_dsa"),
    Family.V4: ("deepseek_v4",),
    Family.QSA: ("qwen4_exp", "qwen4_exp_mtp", "qwen4_moe", "qwen4"),
}
_KNOWN_TYPES = {each for types in MODEL_TYPES.values() for each in types}
ARCHITECTURES = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "GlmMoeDsaForCausalLM": "glm_moe_dsa",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "Qwen4ExpForCausalLM": "qwen4_exp",
    "Qwen4ExpForConditionalGeneration": "qwen4_exp",
    "Qwen4MoeForConditionalGeneration": "qwen4_moe",
}


def expand_home(path: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` raises on `~name` if there is no such user. A shell leaves it as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_config(config: object) -> dict[str, Any]:
    """The language model's settings, from a config.json, its folder, a dict or a transformers config."""
    if isinstance(config, str | os.PathLike):
        values = _read_file(expand_home(config))
    elif isinstance(config, Mapping):
        values = dict(config)
    elif hasattr(config, "to_dict"):
        values = config.to_dict()
    else:
        raise TypeError(f"config must be a path, a dict or a transformers config, not {type(config).__name__}.")
    nested = section(values, "text_config")
    # Nulls stay in the result, but never in place of a value.
    return {**(values.get("text_config") or {}), **values, **nested}


def _architecture_of(values: Mapping[str, Any]) -> str:
    names = values.get("architectures") or [""]
    if not isinstance(names, list | tuple) or not isinstance(names[0], str):
        raise ValueError(f"config: architectures must be a list of names, not {names!r}.")
    return names[0]


def model_type_of(values: Mapping[str, Any]) -> str:
    """Engines go by the architecture, so it outranks a known type. With neither, the result is empty."""
    model_type, name = text(values, "model_type", "").removesuffix("_text"), _architecture_of(values)
    is_stranger = model_type and model_type not in _KNOWN_TYPES
    return model_type if is_stranger else ARCHITECTURES.get(name, model_type or name)


def refuse_other_architectures(values: Mapping[str, Any]) -> None:
    """A stranger may borrow a known type. Drafts and wrappers have names with other endings."""
    stem, suffix, rest = (name := _architecture_of(values)).partition("ForCausalLM")
    if suffix and not rest and stem.lower() not in (each.replace("_", "") for each in _KNOWN_TYPES):
        raise UnsupportedModelError(f"config: the indexer of {name} is not handled.")


def family_of(values: Mapping[str, Any]) -> Family | None:
    """Whose keys the config has. Only its spec tells a member from a relative."""
    if values.get("indexer_budget") is not None:
        return Family.QSA
    if model_type_of(values) in MODEL_TYPES[Family.V4]:
        return Family.V4
    return None if values.get("index_topk") is None else Family.DSA


def _read_file(path: Path) -> dict[str, Any]:
    try:
        if path.is_dir():
            path = path / "config.json"
        if not path.is_file():
            raise ValueError(f"config: there is no file {path}.")
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"config: {path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, so it is no config.")
        content = path.read_bytes()
    except OSError as error:
        raise ValueError(f"config: cannot read {path}: {error.strerror}.") from error
    try:
        # Given bytes, json detects UTF-16, UTF-32 and a byte order mark.
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"config: {path} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise ValueError(f"config: {path} must hold a JSON object, not a {type(values).__name__}.")
    return values


def _value(values: Mapping[str, Any], key: str, default: object) -> object:
    """Null counts as absent, because transformers saves unset keys that way."""
    value = default if values.get(key) is None else values[key]
    if value is None:
        raise ValueError(f"config: {key} is missing.")
    return value


def section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Without its nulls, which would hide the values of whatever it is merged over."""
    value = _value(values, key, {})
    if not isinstance(value, Mapping):
        raise ValueError(f"config: {key} must be an object, not {value!r}.")
    return {name: inner for name, inner in value.items() if inner is not None}


def text(values: Mapping[str, Any], key: str, default: str) -> str:
    value = _value(values, key, default)
    if not isinstance(value, str):
        raise ValueError(f"config: {key} must be a string, not {value!r}.")
    return value


def boolean(values: Mapping[str, Any], key: str, default: bool) -> bool:
    value = _value(values, key, default)
    if not isinstance(value, bool):
        raise ValueError(f"config: {key} must be true or false, not {value!r}.")
    return value


def positive_integer(values: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = _value(values, key, default)
    if isinstance(value, bool) or not isinstance(value, int) or value <= 0:
        raise ValueError(f"config: {key} must be a positive integer, not {value!r}.")
    return value


def number(values: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = _value(values, key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise ValueError(f"config: {key} must be a finite number that is not negative, not {value!r}.")
    return float(value)
