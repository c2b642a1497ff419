"""Small models with a real model's indexer and attention sizes, and realistic random weights.

An engine's dummy weights hide errors: with them, even a wrong RoPE layout changes no output.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from indexfuse.indexer.config import Family, expand_home, family_of, read_config
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.weights import BLOCK
from indexfuse.kernels.common.layout import FP8_MAX
from indexfuse.patches.common.harness.driver import CONTEXT_LENGTH
from indexfuse.settings import nearest
from indexfuse.tools.models import dsa as dsa_model
from indexfuse.tools.models import qsa as qsa_model
from indexfuse.tools.models import v4 as v4_model

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("configs").glob("*.json"))}

RANK_LAYERS = 24

_FAMILIES = {Family.DSA: dsa_model, Family.V4: v4_model, Family.QSA: qsa_model}
_SMALL = {
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "attention_bias": False,
}
# The interpreter's time goes into reading the projections' weights. These widths still give their
# kernel more than one step, and leave heads, top-k, RoPE and the context as they are.
_INTERPRETER_WIDTHS = {"hidden_size": 2048, "q_lora_rank": 256}
_DROPPED = (
    *("auto_map", "torch_dtype", "quantization_config", "text_config", "vision_config"),
    *("mlp_layer_types", "layer_types"),
)
# Biases, and QSA's norm gains, which are stored less one.
_CENTRED_ON_ZERO = re.compile(r"(bias|base|sink|A_log)$|language_model(?!.*linear_attn)")
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
_NEVER_QUANTIZED = ("embed_tokens", "lm_head", "weights_proj", "eh_proj", "gate")


def find_config(model: str) -> Path:
    """The config of a built-in model, or of the model at a path."""
    path = BUILT_IN.get(model.lower(), expand_home(model))
    if not path.exists():
        advice = f"Did you mean {nearest(model, BUILT_IN)!r}?"
        # A built-in name would give random weights to someone who meant the real ones.
        advice = "Download a hub model, and name its folder." if "/" in model else advice
        raise ValueError(f"The model {model!r} is neither a path nor one of {', '.join(BUILT_IN)}. {advice}")
    return path


def has_weights(path: Path) -> bool:
    return path.is_dir() and any(path.glob("*.safetensors"))


def small_config(
    source: Path, *, fp8: bool = False, draft_layer: bool = False, expert_ranks: int = 0
) -> dict[str, Any]:
    """With `expert_ranks`, DSA's later layers have experts, which that many ranks can share."""
    family = IndexerSpec.from_config(source).family
    if family is not Family.DSA and (fp8 or draft_layer):
        raise ValueError(f"--fp8 and --drafts shape only DSA's random weights, and this is {family.value}.")
    full = {key: value for key, value in read_config(source).items() if key not in _DROPPED}
    config: dict[str, Any] = _FAMILIES[family].shrink(full) | _SMALL
    if expert_ranks:
        config |= dsa_model.layers_of_experts(full, expert_ranks)
    config["num_nextn_predict_layers"] = int(draft_layer)
    config["max_position_embeddings"] = max(full["max_position_embeddings"], CONTEXT_LENGTH)
    return config | ({"quantization_config": _BLOCK_FP8} if fp8 else {})


def one_rank_config(source: Path, positions: int, *, bf16: bool = False) -> dict[str, Any]:
    """What one rank of eight computes, in enough layers that a decode step is not only the engine's Python."""
    family = IndexerSpec.from_config(source).family
    config = small_config(source, fp8=family is Family.DSA and not bf16)
    own = _FAMILIES[family].one_rank(config, RANK_LAYERS)
    longest = max(config["max_position_embeddings"], positions)
    return {**config, **own, "num_hidden_layers": RANK_LAYERS, "max_position_embeddings": longest}


def with_real_heads(config: Mapping[str, Any], ranks: int = 1) -> dict[str, Any]:
    """As many as each of `ranks` has in the real DSA or V4."""
    family = v4_model if family_of(config) is Family.V4 else dsa_model
    return {**config, **family.heads_of_a_rank(config, ranks)}


def narrowed(config: Mapping[str, Any]) -> dict[str, Any]:
    widths = {key: min(config[key], width) for key, width in _INTERPRETER_WIDTHS.items() if config.get(key)}
    return {**config, **widths}


def tensor_shapes(config: Mapping[str, Any], engine: str) -> dict[str, tuple[int, ...]]:
    """With no engine, the indexers' alone."""
    return dict(_FAMILIES[family_of(config) or Family.DSA].shapes(config, engine))


def write_config(folder: Path, config: Mapping[str, Any], engine: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    is_multimodal = engine == "sglang" and family_of(config) is Family.QSA
    saved = qsa_model.as_multimodal(config) if is_multimodal else config
    (folder / "config.json").write_text(json.dumps(saved, indent=2))


def write_model(folder: Path, config: Mapping[str, Any], engine: str, *, predictable: bool = False) -> None:
    """If it is `predictable`, its draft layer often guesses right."""
    write_config(folder, config, engine)
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    for name, shape in tensor_shapes(config, engine).items():
        values = _draw(name, shape, generator)
        if "quantization_config" in config and len(shape) == 2 and name.split(".")[-2] not in _NEVER_QUANTIZED:
            values, scales = quantize_blocks(values)
            tensors[f"{name}_scale_inv"] = scales.cpu()
        tensors[name] = (values.bfloat16() if values.dtype == torch.float32 else values).cpu()
    if predictable:
        dsa_model.make_predictable(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    # The engines that follow need the memory.
    torch.cuda.empty_cache()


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
        return 0.1 * noise + (0 if _CENTRED_ON_ZERO.search(name) else 1)
    if name.endswith("wk.weight"):
        # The key norm would hide block scales that are all alike, or all forgotten.
        noise[:, : shape[1] // 2] *= 0.25
    return noise if "embed" in name or name.endswith(".ape") else noise / shape[-1] ** 0.5
