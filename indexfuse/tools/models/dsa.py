"""A small DeepSeek-V3.2 or GLM-5.x."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from indexfuse.indexer.config import positive_integer
from indexfuse.indexer.weights import BLOCK
from indexfuse.kernels.common.layout import HEAD_DIM

Shapes = Iterator[tuple[str, tuple[int, ...]]]

LAYERS = 3
# How many share the real models.
RANKS = 8
# About 7 is left once the layers have diluted the embedding. The best of the random logits is near 4.
SUCCESSOR_LOGIT = 12
_SMALL = {
    "num_hidden_layers": LAYERS,
    "first_k_dense_replace": LAYERS + 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "moe_layer_freq": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
# Engines choose their routers' kernels by these.
_ROUTING = ("n_routed_experts", "num_experts_per_tok", "n_group", "topk_group")
_ATTENTION_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_SHARING_KEYS = ("index_topk_freq", "index_topk_pattern", "index_skip_topk_offset")


def shrink(full: Mapping[str, Any]) -> dict[str, Any]:
    shares = "shared" in (full.get("indexer_types") or ()) or any(full.get(key) for key in _SHARING_KEYS)
    kept = {key: value for key, value in full.items() if key not in _SHARING_KEYS}
    return kept | _SMALL | {"indexer_types": ["full", "shared" if shares else "full", "full"]}


def heads_of_a_rank(config: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """Changes to a shrunk config. V3.2 has 128 heads in all, and GLM-5 has 64."""
    return dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2 * config["index_n_heads"] // ranks)


def one_rank(config: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Changes to a shrunk config. GLM-5.2 selects every fourth layer."""
    period = 4 if "shared" in config["indexer_types"] else 1
    return {
        **heads_of_a_rank(config, RANKS),
        "first_k_dense_replace": layers + 1,
        "indexer_types": ["shared" if layer % period else "full" for layer in range(layers)],
    }


def layers_of_experts(full: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """Changes to a shrunk config: narrow experts behind the real router. Each rank gets one FP8 block.

    A last layer's rounding shows only in the tokens that are answered. An earlier one's shows in every key.
    """
    has_router = all(full.get(key) for key in _ROUTING)
    routing = {key: positive_integer(full, key) for key in _ROUTING if has_router}
    return routing | {"first_k_dense_replace": 1, "moe_intermediate_size": BLOCK * ranks}


def make_predictable(tensors: dict[str, torch.Tensor]) -> None:
    """Three tokens in four get a successor that both target and draft choose. The rest get a random one."""
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    vocabulary, hidden = embedding.shape
    tokens = torch.arange(vocabulary - 1)
    tokens = tokens[tokens % 8 < 6]
    head[tokens + 1] += embedding[tokens] * (SUCCESSOR_LOGIT / hidden)
    for name, weight in tensors.items():
        if name.endswith("eh_proj.weight"):
            # Its first inputs are the embedding of the latest token.
            weight.mul_(0.5).diagonal().add_(1)


def shapes(config: Mapping[str, Any], engine: str) -> Shapes:
    hidden = config["hidden_size"]
    if engine != "none":
        yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
        yield "lm_head.weight", (config["vocab_size"], hidden)
        yield "model.norm.weight", (hidden,)
    for layer, kind in enumerate(config["indexer_types"] + ["draft"] * config["num_nextn_predict_layers"]):
        # SGLang always builds the draft layer with experts.
        experts = layer >= config["first_k_dense_replace"] or (kind == "draft" and engine == "sglang")
        own = (
            _indexer_shapes(config, kind) if engine == "none" else _layer_shapes(config, kind, experts=experts)
        )
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in own)


def _indexer_shapes(config: Mapping[str, Any], kind: str) -> Shapes:
    hidden, heads = config["hidden_size"], config["index_n_heads"]
    if kind != "shared":
        yield "self_attn.indexer.wq_b.weight", (heads * HEAD_DIM, config["q_lora_rank"])
        yield "self_attn.indexer.wk.weight", (HEAD_DIM, hidden)
        yield "self_attn.indexer.weights_proj.weight", (heads, hidden)
        yield "self_attn.indexer.k_norm.weight", (HEAD_DIM,)
        yield "self_attn.indexer.k_norm.bias", (HEAD_DIM,)


def _layer_shapes(config: Mapping[str, Any], kind: str, *, experts: bool) -> Shapes:
    hidden, heads, q_rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    kv_rank, plain, rotary, value = (positive_integer(config, key) for key in _ATTENTION_SIZES)
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    yield "self_attn.q_a_proj.weight", (q_rank, hidden)
    yield "self_attn.q_a_layernorm.weight", (q_rank,)
    yield "self_attn.q_b_proj.weight", (heads * (plain + rotary), q_rank)
    yield "self_attn.kv_a_proj_with_mqa.weight", (kv_rank + rotary, hidden)
    yield "self_attn.kv_a_layernorm.weight", (kv_rank,)
    yield "self_attn.kv_b_proj.weight", (heads * (plain + value), kv_rank)
    yield "self_attn.o_proj.weight", (hidden, heads * value)
    yield from _indexer_shapes(config, kind)
    if kind == "draft":
        yield from ((f"{norm}.weight", (hidden,)) for norm in ("enorm", "hnorm", "shared_head.norm"))
        yield "eh_proj.weight", (hidden, 2 * hidden)
    if experts:
        yield "mlp.gate.weight", (config["n_routed_experts"], hidden)
        yield "mlp.gate.e_score_correction_bias", (config["n_routed_experts"],)
        for expert in ("shared_experts", *(f"experts.{index}" for index in range(config["n_routed_experts"]))):
            yield from _mlp_shapes(f"mlp.{expert}", hidden, config["moe_intermediate_size"])
    else:
        yield from _mlp_shapes("mlp", hidden, config["intermediate_size"])


def _mlp_shapes(prefix: str, hidden: int, width: int) -> Shapes:
    yield f"{prefix}.gate_proj.weight", (width, hidden)
    yield f"{prefix}.up_proj.weight", (width, hidden)
    yield f"{prefix}.down_proj.weight", (hidden, width)
