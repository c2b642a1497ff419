"""Small models with a real model's indexer and attention sizes, and realistic random weights.

An engine's dummy weights hide errors: with them, even a wrong RoPE layout changes no output.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from indexfuse.indexer.config import expand_home, positive_integer, read_config
from indexfuse.indexer.spec import dsa_spec
from indexfuse.indexer.weights import BLOCK
from indexfuse.kernels.layout import FP8_MAX, HEAD_DIM
from indexfuse.patches.harness import CONTEXT_LENGTH
from indexfuse.settings import nearest

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("configs").glob("*.json"))}

LAYERS = 3
_SMALL = {
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "attention_bias": False,
    "num_hidden_layers": LAYERS,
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
# The interpreter's time goes into reading the projections' weights. These widths still give their
# kernel more than one step, and leave heads, top-k, RoPE and the context as they are.
_INTERPRETER_WIDTHS = {"hidden_size": 2048, "q_lora_rank": 256}
_ATTENTION_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_DROPPED = ("auto_map", "torch_dtype", "quantization_config", "text_config", "mlp_layer_types", "layer_types")
_SHARING_KEYS = ("index_topk_freq", "index_topk_pattern", "index_skip_topk_offset")
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
_NEVER_QUANTIZED = ("embed_tokens", "lm_head", "weights_proj", "eh_proj", "gate")

Shapes = Iterator[tuple[str, tuple[int, ...]]]


def find_config(model: str) -> Path:
    """The config of a built-in model, or of the model at a path."""
    path = BUILT_IN.get(model.lower(), expand_home(model))
    if not path.exists():
        raise ValueError(
            f"The model {model!r} is neither a path nor one of {', '.join(BUILT_IN)}. "
            f"Did you mean {nearest(model, BUILT_IN)!r}?"
        )
    return path


def has_weights(path: Path) -> bool:
    return path.is_dir() and any(path.glob("*.safetensors"))


def small_config(source: Path, *, fp8: bool = False, draft_layer: bool = False) -> dict[str, Any]:
    dsa_spec(source)
    full = read_config(source)
    config = {key: value for key, value in full.items() if key not in (*_DROPPED, *_SHARING_KEYS)} | _SMALL
    config |= {"num_nextn_predict_layers": int(draft_layer), "first_k_dense_replace": LAYERS + 1}
    config["max_position_embeddings"] = max(full["max_position_embeddings"], CONTEXT_LENGTH)
    shares = "shared" in (full.get("indexer_types") or ()) or any(full.get(key) for key in _SHARING_KEYS)
    config["indexer_types"] = ["full", "shared" if shares else "full", "full"]
    return config | ({"quantization_config": _BLOCK_FP8} if fp8 else {})


def narrowed(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **{key: min(config[key], width) for key, width in _INTERPRETER_WIDTHS.items()}}


def attention_sizes(config: Mapping[str, Any]) -> list[int]:
    return [positive_integer(config, key) for key in _ATTENTION_SIZES]


def write_model(
    folder: Path, config: Mapping[str, Any], *, indexers_only: bool = False, expert_draft_layer: bool = False
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    for name, shape in _model_shapes(config, indexers_only, expert_draft_layer):
        values = _draw(name, shape, generator)
        if "quantization_config" in config and len(shape) == 2 and name.split(".")[-2] not in _NEVER_QUANTIZED:
            values, scales = quantize_blocks(values)
            tensors[f"{name}_scale_inv"] = scales.cpu()
        tensors[name] = (values.bfloat16() if values.dtype == torch.float32 else values).cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def quantize_blocks(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax(dim=(1, 3)) / FP8_MAX
    codes = (blocks / scales[:, None, :, None]).reshape(padded.shape)[:rows, :columns]
    return codes.to(torch.float8_e4m3fn).contiguous(), scales


def _draw(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return 0.1 * noise + (0 if name.endswith("bias") else 1)
    if name.endswith("wk.weight"):
        # The key norm would hide block scales that are all alike, or all forgotten.
        noise[:, : shape[1] // 2] *= 0.25
    return noise if "embed_tokens" in name else noise / shape[1] ** 0.5


def _model_shapes(config: Mapping[str, Any], indexers_only: bool, expert_draft_layer: bool) -> Shapes:
    hidden = config["hidden_size"]
    if not indexers_only:
        yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
        yield "lm_head.weight", (config["vocab_size"], hidden)
        yield "model.norm.weight", (hidden,)
    for layer, kind in enumerate(config["indexer_types"] + ["draft"] * config["num_nextn_predict_layers"]):
        experts = kind == "draft" and expert_draft_layer
        shapes = (
            _indexer_shapes(config, kind) if indexers_only else _layer_shapes(config, kind, experts=experts)
        )
        for name, shape in shapes:
            yield f"model.layers.{layer}.{name}", shape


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
    kv_rank, plain, rotary, value = attention_sizes(config)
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
