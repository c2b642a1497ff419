"""What a model's config says about its indexer."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from indexfuse.indexer.config import UnsupportedModelError, boolean, number, positive_integer, read_config, text
from indexfuse.indexer.rope import Rope, cos_sin_table
from indexfuse.kernels.checks import check_flags
from indexfuse.kernels.layout import HEAD_DIM, MAX_HEADS, MAX_TOP_K, Encoding

__all__ = ["IndexerSpec", "UnsupportedModelError", "check_spec"]

# Relatives of V3.2 share its config keys but compute something else. Each of these keys marks
# one, unless it is absent, null or has the value given here.
_PLAIN_DSA: dict[str, tuple[object, str]] = {
    "compress_ratios": ([], "compressed keys"),
    "compress_rates": ({}, "compressed keys"),
    "index_kpool": (1, "pooled keys"),
    "index_k_norm_type": ("layer", "another key norm"),
    "index_bf16_head_gate": (False, "bf16 head gates"),
    "indexer_ssmax_scaling": (False, "SSMax scaling"),
    "index_init_tokens": (0, "always-selected first tokens"),
    "index_local_tokens": (0, "always-selected recent tokens"),
}
# No config key gives these away.
_OTHER_MODEL_TYPES = {"deepseek_v4": "compressed keys", "hy_v4": "RoPE on the last dims"}


@dataclass(frozen=True)
class IndexerSpec:
    hidden_size: int
    q_lora_rank: int
    heads: int
    top_k: int
    rope: Rope
    encoding: Encoding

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

        The keywords are the host's conventions for its cache, which a config does not record.
        """
        check_flags(hadamard=hadamard, pow2_query_scales=pow2_query_scales, pow2_key_scales=pow2_key_scales)
        values = read_config(config)
        _refuse_other_indexers(values)
        rope_dim_key = "qk_rope_head_dim" if values.get("index_rope_dim") is None else "index_rope_dim"
        is_glm = values.get("model_type") == "glm_moe_dsa"
        return cls(
            hidden_size=positive_integer(values, "hidden_size"),
            q_lora_rank=positive_integer(values, "q_lora_rank"),
            heads=positive_integer(values, "index_n_heads"),
            top_k=positive_integer(values, "index_topk"),
            rope=Rope.from_config(values),
            encoding=Encoding(
                rope_dim=positive_integer(values, rope_dim_key, 64),
                rope_interleaved=boolean(values, "indexer_rope_interleave", is_glm),
                norm_eps=number(values, "index_k_norm_eps", 1e-6),
                hadamard=hadamard,
                pow2_query_scales=pow2_query_scales,
                pow2_key_scales=pow2_key_scales,
            ),
        )

    def cos_sin(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """The model's RoPE table, as `prepare` takes it. Equal specs share one table."""
        return cos_sin_table(self.rope, self.encoding.rope_dim, torch.empty(0, device=device).device)


def check_spec(spec: object) -> None:
    if not isinstance(spec, IndexerSpec):
        raise TypeError(f"spec must be an IndexerSpec, not {type(spec).__name__}.")


def _refuse_other_indexers(values: Mapping[str, Any]) -> None:
    model_type = text(values, "model_type", "no model_type")
    if values.get("index_topk") is None:
        raise UnsupportedModelError(
            f"config: the model ({model_type}) has no index_topk, "
            "so it has no sparse-attention indexer that indexfuse knows."
        )
    for key, (plain, feature) in _PLAIN_DSA.items():
        if values.get(key) not in (None, plain):
            raise UnsupportedModelError(
                f"config: {key} is {reprlib.repr(values[key])}, not {plain!r}. "
                f"That asks for {feature}, which indexfuse does not compute."
            )
    if model_type in _OTHER_MODEL_TYPES:
        raise UnsupportedModelError(
            f"config: {model_type} uses {_OTHER_MODEL_TYPES[model_type]}, which indexfuse does not compute."
        )
    if positive_integer(values, "index_head_dim", HEAD_DIM) != HEAD_DIM:
        raise UnsupportedModelError(f"config: index_head_dim is {values['index_head_dim']}, not {HEAD_DIM}.")
