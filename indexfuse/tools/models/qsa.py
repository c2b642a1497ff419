"""A small Qwen with QSA, whose layers alternate with linear attention."""

from collections.abc import Mapping
from typing import Any

from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.tools.models.dsa import Shapes

LAYERS = "model.language_model.layers"
_SMALL = {
    "architectures": ["Qwen4ExpForCausalLM"],
    "model_type": "qwen4_exp_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "full_attention_interval": 2,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "output_gate_type": "sigmoid",
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_layer_ids": [],
}


def shrink(full: Mapping[str, Any]) -> dict[str, Any]:
    return {**full, **_SMALL}


def one_rank(config: Mapping[str, Any], layers: int) -> dict[str, Any]:
    return {
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "full_attention_interval": 4,
        "num_key_value_heads": 1,
        **{
            key: config[key] // 8
            for key in ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
        },
    }


def as_multimodal(config: Mapping[str, Any]) -> dict[str, Any]:
    """SGLang has only that class. This form leaves its vision tower out."""
    return {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "language_model_only": True,
        "text_config": {key: value for key, value in config.items() if key != "architectures"},
    }


def shapes(config: Mapping[str, Any], engine: str) -> Shapes:
    if engine != "none":
        yield from _all_shapes(config)
        return
    for layer, kind in enumerate(config["layer_types"]):
        if kind == "full_attention":
            prefix, outputs = f"{LAYERS}.{layer}.self_attn.indexer", (config["indexer_n_heads"] + 1) * HEAD_DIM
            yield f"{prefix}.index_qk_proj.weight", (outputs, config["hidden_size"])
            yield from ((f"{prefix}.{side}_layernorm.weight", (HEAD_DIM,)) for side in "qk")


def _all_shapes(config: Mapping[str, Any]) -> Shapes:
    import torch

    # Both engines depend on it.
    from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig

    with torch.device("meta"):
        model = Qwen4ExpForCausalLM(Qwen4ExpTextConfig(**config))
    for name, parameter in model.named_parameters():
        yield name.replace("model.", "model.language_model.", 1), tuple(parameter.shape)
