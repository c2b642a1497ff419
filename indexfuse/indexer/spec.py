"""What a model's config says about its indexer."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from indexfuse.indexer.checks import check_flags
from indexfuse.indexer.config import (
    MODEL_TYPES,
    Family,
    UnsupportedModelError,
    boolean,
    family_of,
    model_type_of,
    number,
    positive_integer,
    read_config,
    refuse_other_architectures,
    section,
)
from indexfuse.indexer.rope import Rope, cos_sin_table, require_readable_table, rope_parameters
from indexfuse.kernels.common.layout import GROUP_ROPE_DIM, GROUP_SIZE, HEAD_DIM, MAX_HEADS, MAX_TOP_K, Encoding

__all__ = ["Family", "IndexerSpec", "UnsupportedModelError", "check_spec", "engine_spec"]

# Each of these keys changes what V3.2's indexer computes, unless it is absent, null or has this value.
_PLAIN_DSA: dict[str, tuple[object, str]] = {
    "compress_ratios": ([], "compressed keys"),
    "compress_rates": ({}, "compressed keys"),
    "use_compressed_indexer": (False, "compressed keys"),
    "index_kpool": (1, "pooled keys"),
    "index_k_norm_type": ("layer", "another key norm"),
    "index_bf16_head_gate": (False, "bf16 head gates"),
    "indexer_ssmax_scaling": (False, "SSMax scaling"),
    "index_init_tokens": (0, "always-selected first tokens"),
    "index_local_tokens": (0, "always-selected recent tokens"),
}
_NO_ROPE = dict.fromkeys(
    ("rope_scaling", "rope_parameters", "rope_theta", "compress_rope_theta", "partial_rotary_factor")
)


@dataclass(frozen=True)
class IndexerSpec:
    """For V4 and QSA, `top_k` counts groups of four tokens. QSA has no query latent."""

    hidden_size: int
    q_lora_rank: int
    heads: int
    top_k: int
    rope: Rope
    encoding: Encoding
    family: Family = Family.DSA

    def __post_init__(self) -> None:
        if not 1 <= self.heads <= MAX_HEADS:
            raise UnsupportedModelError(f"index_n_heads is {self.heads}; the limit is {MAX_HEADS}.")
        if not 1 <= self.top_k <= MAX_TOP_K:
            raise UnsupportedModelError(f"index_topk is {self.top_k}; the limit is {MAX_TOP_K}.")
        if self.encoding.rope_dim not in (16, 32, 64, 128):
            raise UnsupportedModelError(
                f"The indexer's RoPE covers {self.encoding.rope_dim} dims "
                "(index_rope_dim or qk_rope_head_dim); 16, 32, 64 and 128 are supported."
            )

    @classmethod
    def from_config(
        cls,
        config: object,
        *,
        hadamard: bool = False,
        pow2_query_scales: bool = False,
        pow2_key_scales: bool = False,
    ) -> "IndexerSpec":
        """`config` is a config.json path, its folder, a dict, or a transformers config.

        The keywords are the engine's conventions for its cache, which a config does not record.
        """
        conventions: dict[str, Any] = {
            "hadamard": hadamard,
            "pow2_query_scales": pow2_query_scales,
            "pow2_key_scales": pow2_key_scales,
        }
        check_flags(**conventions)
        values = read_config(config)
        family = _known_family(values)
        if family is Family.QSA and (chosen := [name for name, is_on in conventions.items() if is_on]):
            raise ValueError(f"{chosen[0]} does not apply to QSA, whose cache has no rotation or scales.")
        spec = {Family.DSA: _dsa_spec, Family.V4: _v4_spec, Family.QSA: _qsa_spec}[family](values)
        refuse_other_architectures(values)
        return replace(spec, encoding=replace(spec.encoding, **conventions))

    @property
    def tokens_per_key(self) -> int:
        return 1 if self.family is Family.DSA else GROUP_SIZE

    def cos_sin(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """The model's RoPE table, as `prepare` takes it. Equal specs share one table."""
        return cos_sin_table(self.rope, self.encoding.rope_dim, torch.empty(0, device=device).device)


def check_spec(spec: object, family: Family = Family.DSA) -> None:
    if not isinstance(spec, IndexerSpec):
        raise TypeError(f"spec must be an IndexerSpec, not {type(spec).__name__}.")
    if spec.family is not family:
        raise UnsupportedModelError(f"The spec is for {spec.family.value}, but this needs {family.value}.")


def engine_spec(config: Mapping[str, Any]) -> IndexerSpec:
    """The spec inside an engine, which builds the RoPE table itself. Its `rope` has no positions."""
    values = read_config(config)
    spec = IndexerSpec.from_config({**values, **_NO_ROPE, "max_position_embeddings": 1})
    # We never read QSA's table, and read V4's as the engine's own kernel does: one row for each position.
    if spec.family is Family.DSA:
        require_readable_table(values)
        _refuse_other_rotations(values)
    return replace(spec, rope=replace(spec.rope, max_positions=0))


def _known_family(values: Mapping[str, Any]) -> Family:
    model_type, family = model_type_of(values), family_of(values)
    if family is None:
        raise UnsupportedModelError(
            f"config: the model ({model_type or 'no model_type'}) has no index_topk, "
            "so it has no sparse-attention indexer that indexfuse knows."
        )
    if model_type and model_type not in MODEL_TYPES[family]:
        raise UnsupportedModelError(
            f"config: {values.get('model_type') or model_type} is not a model whose indexer indexfuse knows. "
            f"With these keys, it computes those of {', '.join(MODEL_TYPES[family])}."
        )
    return family


def _dsa_spec(values: Mapping[str, Any]) -> IndexerSpec:
    _refuse_other_indexers(values)
    _refuse_other_rotations(values)
    rope_dim_key = "qk_rope_head_dim" if values.get("index_rope_dim") is None else "index_rope_dim"
    is_glm = model_type_of(values) == "glm_moe_dsa"
    encoding = Encoding(
        rope_dim=positive_integer(values, rope_dim_key, 64),
        rope_interleaved=boolean(values, "indexer_rope_interleave", is_glm),
        norm_eps=number(values, "index_k_norm_eps", 1e-6),
    )
    return _deepseek_spec(values, Rope.from_config(values), encoding, Family.DSA)


def _deepseek_spec(values: Mapping[str, Any], rope: Rope, encoding: Encoding, family: Family) -> IndexerSpec:
    _require(values, "index_head_dim", HEAD_DIM)
    return IndexerSpec(
        hidden_size=positive_integer(values, "hidden_size"),
        q_lora_rank=positive_integer(values, "q_lora_rank"),
        heads=positive_integer(values, "index_n_heads"),
        top_k=positive_integer(values, "index_topk"),
        rope=rope,
        encoding=encoding,
        family=family,
    )


def _v4_spec(values: Mapping[str, Any]) -> IndexerSpec:
    _require(section(values, "compress_rates"), "compressed_sparse_attention", GROUP_SIZE)
    _require(values, "compress_rate_csa", GROUP_SIZE)
    ratios = values.get("compress_ratios")
    if ratios is not None and (not isinstance(ratios, list | tuple) or GROUP_SIZE not in ratios):
        raise UnsupportedModelError(
            f"config: compress_ratios has no layer of ratio {GROUP_SIZE}, so no indexer."
        )
    name = "rope_scaling" if section(values, "rope_scaling") else "rope_parameters"
    # transformers keeps the compressed layers' RoPE apart. A released config has it at the top.
    theta = {"rope_theta": number(values, "compress_rope_theta", 160000.0)}
    compressed = section(section(values, name), "compress")
    if compressed and section(values, name).get("factor") not in (None, compressed.get("factor")):
        raise ValueError(f"config: {name} has a factor beside its sections. Put the scaling into 'compress'.")
    parameters = {**theta, **compressed} if compressed else {**section(values, name), **theta}
    _require(values, "qk_rope_head_dim", GROUP_ROPE_DIM)
    _require_rope_share(values, parameters)
    # Unlike V3.2's, V4's YaRN leaves the amplitude alone.
    rope = Rope.from_config({**values, **_NO_ROPE, name: {"attention_factor": 1.0, **parameters}})
    encoding = Encoding(GROUP_ROPE_DIM, rope_interleaved=True, norm_eps=number(values, "rms_norm_eps", 1e-6))
    return _deepseek_spec(values, rope, encoding, Family.V4)


def _qsa_spec(values: Mapping[str, Any]) -> IndexerSpec:
    _require(values, "indexer_head_dim", HEAD_DIM)
    _require(values, "indexer_kv_heads", 1)
    _require(values, "indexer_compress_ratio", GROUP_SIZE)
    budget = positive_integer(values, "indexer_budget")
    if budget % GROUP_SIZE or budget > MAX_TOP_K * GROUP_SIZE:
        raise UnsupportedModelError(
            f"config: indexer_budget is {budget}, not 1 to {MAX_TOP_K} groups of {GROUP_SIZE}."
        )
    parameters = rope_parameters(values)
    _require_rope_share(values, parameters)
    if not boolean(parameters, "mrope_interleaved", True):
        raise UnsupportedModelError("config: MRoPE with mrope_interleaved set to false is not supported.")
    sections = parameters.get("mrope_section") or [11, 11, 10]
    if not isinstance(sections, list | tuple) or [type(pairs) for pairs in sections] != [int] * 3:
        raise ValueError(f"config: mrope_section must be three integers, not {reprlib.repr(sections)}.")
    return IndexerSpec(
        hidden_size=positive_integer(values, "hidden_size"),
        q_lora_rank=0,
        heads=positive_integer(values, "indexer_n_heads"),
        top_k=budget // GROUP_SIZE,
        rope=Rope.from_config(values),
        encoding=Encoding(
            GROUP_ROPE_DIM,
            norm_eps=number(values, "rms_norm_eps", 1e-6),
            mrope_pairs=(max(sections[1], 0), max(sections[2], 0)),
        ),
        family=Family.QSA,
    )


def _require(values: Mapping[str, Any], key: str, only: int) -> None:
    if positive_integer(values, key, only) != only:
        raise UnsupportedModelError(f"config: {key} is {values[key]}, not {only}.")


def _require_rope_share(values: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
    """The indexer shares the attention's RoPE, whose width is a share of the attention's head."""
    stated = {**values, **parameters}
    if stated.get("partial_rotary_factor") is None:
        return
    dims = int(positive_integer(values, "head_dim") * number(stated, "partial_rotary_factor"))
    if dims != GROUP_ROPE_DIM:
        raise UnsupportedModelError(
            f"config: head_dim and partial_rotary_factor give RoPE {dims} dims, not {GROUP_ROPE_DIM}."
        )


def _refuse_other_rotations(values: Mapping[str, Any]) -> None:
    parameters = rope_parameters(values)
    for key, plain in (("mrope_section", []), ("partial_rotary_factor", 1)):
        if parameters.get(key, plain) != plain:
            raise UnsupportedModelError(f"config: RoPE with {key} is not supported for {Family.DSA.value}.")


def _refuse_other_indexers(values: Mapping[str, Any]) -> None:
    for key, (plain, feature) in _PLAIN_DSA.items():
        if values.get(key) not in (None, plain):
            raise UnsupportedModelError(
                f"config: {key} is {reprlib.repr(values[key])}, not {plain!r}. "
                f"That asks for {feature}, which indexfuse does not compute."
            )
