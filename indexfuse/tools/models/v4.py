"""A small DeepSeek-V4, with the tensor names of its released checkpoints."""

from collections.abc import Mapping
from typing import Any

from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM
from indexfuse.tools.models.dsa import Shapes

_SMALL: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "num_hidden_layers": 3,
    "compress_ratios": [GROUP_SIZE, 128, GROUP_SIZE],
    "num_hash_layers": 0,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": 2,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}


def shrink(full: Mapping[str, Any]) -> dict[str, Any]:
    return {**full, **_SMALL}


def heads_of_a_rank(config: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    return {key: _SMALL[key] // ranks for key in ("num_attention_heads", "o_groups")}


def one_rank(config: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """All 64 heads stay. FlashMLA takes no fewer, and SGLang pads them only under tensor parallelism."""
    return {"compress_ratios": [GROUP_SIZE, 128] * (layers // 2)}


def shapes(config: Mapping[str, Any], engine: str) -> Shapes:
    if engine != "none":
        yield from (
            (f"{name}.weight", (config["vocab_size"], config["hidden_size"])) for name in ("embed", "head")
        )
        yield "norm.weight", (config["hidden_size"],)
        yield from _mixer(config, "hc_head", config["hc_mult"], scales=1)
    for layer, ratio in enumerate(config["compress_ratios"]):
        own = [*(_indexer(config) if ratio == GROUP_SIZE else ())]
        if engine != "none":
            own += [*_attention(config, ratio), *_experts(config)]
        yield from ((f"layers.{layer}.{name}", shape) for name, shape in own)


def _mixer(config: Mapping[str, Any], prefix: str, outputs: int, scales: int) -> Shapes:
    yield f"{prefix}_fn", (outputs, config["hc_mult"] * config["hidden_size"])
    yield f"{prefix}_base", (outputs,)
    yield f"{prefix}_scale", (scales,)


def _block_input(config: Mapping[str, Any], block: str) -> Shapes:
    yield f"{block}_norm.weight", (config["hidden_size"],)
    yield from _mixer(config, f"hc_{block}", (2 + config["hc_mult"]) * config["hc_mult"], scales=3)


def _compressor(config: Mapping[str, Any], prefix: str, ratio: int, dims: int) -> Shapes:
    # At ratio 4, a token also belongs to the next group's window.
    width = 2 * dims if ratio == GROUP_SIZE else dims
    yield from (
        (f"{prefix}.compressor.{name}.weight", (width, config["hidden_size"])) for name in ("wkv", "wgate")
    )
    yield f"{prefix}.compressor.ape", (ratio, width)
    yield f"{prefix}.compressor.norm.weight", (dims,)


def _indexer(config: Mapping[str, Any]) -> Shapes:
    yield "attn.indexer.wq_b.weight", (config["index_n_heads"] * HEAD_DIM, config["q_lora_rank"])
    yield "attn.indexer.weights_proj.weight", (config["index_n_heads"], config["hidden_size"])
    yield from _compressor(config, "attn.indexer", GROUP_SIZE, HEAD_DIM)


def _attention(config: Mapping[str, Any], ratio: int) -> Shapes:
    hidden, heads, dims = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, mixed = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    yield from _block_input(config, "attn")
    yield "attn.wq_a.weight", (rank, hidden)
    yield "attn.q_norm.weight", (rank,)
    yield "attn.wq_b.weight", (heads * dims, rank)
    yield "attn.wkv.weight", (dims, hidden)
    yield "attn.kv_norm.weight", (dims,)
    yield "attn.attn_sink", (heads,)
    yield "attn.wo_a.weight", (mixed, heads * dims // config["o_groups"])
    yield "attn.wo_b.weight", (hidden, mixed)
    yield from _compressor(config, "attn", ratio, dims)


def _experts(config: Mapping[str, Any]) -> Shapes:
    hidden, width, count = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    yield from _block_input(config, "ffn")
    yield "ffn.gate.weight", (count, hidden)
    yield "ffn.gate.bias", (count,)
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(count))):
        yield from ((f"ffn.{expert}.{name}.weight", (width, hidden)) for name in ("w1", "w3"))
        yield f"ffn.{expert}.w2.weight", (hidden, width)
