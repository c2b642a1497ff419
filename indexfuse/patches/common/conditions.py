"""The conditions for replacing an indexer that are the same in both engines."""

from collections.abc import Collection, Mapping
from typing import Any

from indexfuse.hooks import Host, NotNeeded, PatchContext, Unsupported
from indexfuse.indexer.config import Family, family_of
from indexfuse.settings import Settings, SettingsError

# Other models have these families' config keys too, but never reach the seams.
ARCHITECTURES = {
    Family.DSA: ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM"),
    Family.V4: ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"),
    Family.QSA: ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"),
}


def text_config_of(model: Any) -> dict[str, Any]:
    """From either engine's ModelConfig. A multimodal model names its architecture only at the top."""
    return {**model.hf_text_config.to_dict(), "architectures": model.hf_config.architectures}


def require_family(host: Host, family: Family) -> None:
    if family_of(host.model_config) is not family:
        raise NotNeeded(f"the model has no {family.name} indexer")


def check_model(config: Mapping[str, Any]) -> None:
    """Raises unless indexfuse computes this model's indexer."""
    from indexfuse.indexer.spec import IndexerSpec

    architecture = (config.get("architectures") or ["an unnamed architecture"])[0]
    try:
        family = IndexerSpec.from_config(config).family
    except ValueError as error:
        raise Unsupported(f"{architecture}: {str(error).removeprefix('config: ').rstrip('.')}") from error
    if architecture not in ARCHITECTURES[family]:
        raise Unsupported(f"the indexer of {architecture} is not handled")


def on_rocm() -> bool:
    import torch

    return torch.version.hip is not None


def require_indexer(host: Host, family: Family) -> None:
    """Raises unless this is a model of that family that indexfuse can serve on this GPU."""
    require_family(host, family)
    check_model(host.model_config)

    import torch

    from indexfuse.kernels.common.counters import counter_storage
    from indexfuse.kernels.common.launch import INTERPRETED

    if not INTERPRETED and not torch.cuda.is_available():
        raise Unsupported("there is no GPU")
    if on_rocm() and family is not Family.DSA:
        raise Unsupported(f"the engines' ROCm paths for {family.name} are not handled")
    # vLLM's memory profiling captures graphs before any warm-up, and its eager pass may skip our kernels.
    counter_storage(torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device()))


def require_stock_basis(settings: Settings, stock_hadamard: bool) -> None:
    if settings.hadamard not in (None, stock_hadamard):
        raise Unsupported(f"INDEXFUSE_HADAMARD={int(not stock_hadamard)} cannot reach the engine's key writer")


def active_modes(modes: Mapping[str, object]) -> str:
    return ", ".join(name for name, is_on in modes.items() if is_on)


def refuse_modes(modes: Mapping[str, object]) -> None:
    if active := active_modes(modes):
        raise Unsupported(f"not handled with {active}")


def weight_blocks(context: PatchContext) -> list[int]:
    quantization = context.host.model_config.get("quantization_config") or {}
    return list(quantization.get("weight_block_size") or ())


def has_usual_blocks(context: PatchContext) -> bool:
    from indexfuse.indexer.weights import BLOCK

    return weight_blocks(context) == [BLOCK, BLOCK]


def has_usual_latents(config: Mapping[str, Any]) -> bool:
    from indexfuse.kernels.common.layout import LATENT_DIM, LATENT_ROPE_DIM

    return (config.get("kv_lora_rank"), config.get("qk_rope_head_dim")) == (LATENT_DIM, LATENT_ROPE_DIM)


def cache_basis(settings: Settings, stock_hadamard: bool, shared_through: Collection[str]) -> bool:
    """Whether keys are Hadamard-rotated. Pages carry no marker, so shared ones must stay stock's."""
    if settings.hadamard in (None, stock_hadamard):
        return stock_hadamard
    if shared_through:
        raise SettingsError(
            f"INDEXFUSE_HADAMARD={int(not stock_hadamard)} would write index pages that stock engines "
            f"misread, and {' and '.join(shared_through)} shares them. Unset it."
        )
    return not stock_hadamard
