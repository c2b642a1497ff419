"""What a checkpoint tensor's name says: its layer, its role, and the tensors that it fills."""

import enum
from collections.abc import Collection
from typing import NamedTuple

from indexfuse.indexer.weights import SCALE_SUFFIXES, CheckpointError

Targets = tuple[str, ...]

_COMPRESSOR = ("compressor.wkv.weight", "compressor.wgate.weight")
SGLANG_COMPRESSOR = "compressor.wkv_gate.weight"
# A name with several targets holds their rows in this order.
_OTHER_NAMES: dict[str, Targets] = {
    # The engines'.
    "wk_weights_proj.weight": ("wk.weight", "weights_proj.weight"),
    "compressor.fused_wkv_wgate.weight": _COMPRESSOR,
    SGLANG_COMPRESSOR: _COMPRESSOR,
    # transformers'.
    "q_b_proj.weight": ("wq_b.weight",),
    "scorer.weights_proj.weight": ("weights_proj.weight",),
    "kv_proj.weight": ("compressor.wkv.weight",),
    "gate_proj.weight": ("compressor.wgate.weight",),
    "position_bias": ("compressor.ape",),
    "kv_norm.weight": ("compressor.norm.weight",),
    # Those of our own state_dict.
    "wq_b": ("wq_b.weight",),
    "rows_and_gates": (*_COMPRESSOR, "weights_proj.weight"),
    "ape": ("compressor.ape",),
    "norm": ("compressor.norm.weight",),
    **{name: (f"{name}.weight",) for name in ("index_qk_proj", "q_layernorm", "k_layernorm")},
}
# Tools put these around one and the same layer.
_WRAPPERS = ("", "model", "language_model", "self_attn", "attn", "compressor", "module", "_orig_mod")


class Role(enum.Enum):
    VALUES = enum.auto()
    SCALES = enum.auto()
    ZERO_POINT = enum.auto()
    # How the tool would have rounded the matrix's inputs or outputs. We do not round them.
    ACTIVATIONS = enum.auto()


_ROLES = {
    **dict.fromkeys(SCALE_SUFFIXES, Role.SCALES),
    ".weight_zero_point": Role.ZERO_POINT,
    **{f".{side}_{what}": Role.ACTIVATIONS for side in ("input", "output") for what in ("scale", "zero_point")},
}


class Name(NamedTuple):
    # Empty if the name has no prefix that tells.
    layer: str
    role: Role
    targets: Targets


def parse_name(name: str, known: Collection[str]) -> Name:
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be a string, not {name!r}.")
    prefix, _, local = name.rpartition("indexer.")
    # Quark's own format says weight_quantizer.scale for weight_scale.
    module, _, suffix = local.replace("_quantizer.", "_").rpartition(".")
    role = _ROLES.get(f".{suffix}", Role.VALUES)
    own = local if role is Role.VALUES else f"{module}.weight"
    targets = _OTHER_NAMES.get(own, (own,))
    if not all(target in known for target in targets):
        raise CheckpointError(
            f"{name} is not an indexer tensor in a known format. Expected {', '.join(known)}, "
            f"and {' or '.join(SCALE_SUFFIXES)} beside a quantised matrix."
        )
    return Name(".".join(part for part in prefix.split(".") if part not in _WRAPPERS), role, targets)
