"""The conditions for replacing an indexer that are the same in both engines."""

from collections.abc import Collection, Mapping
from typing import Any

from indexfuse.hooks import Host, NotNeeded, PatchContext, Unsupported
from indexfuse.hooks.patcher import in_range
from indexfuse.indexer.config import Family, family_of
from indexfuse.settings import Settings, SettingsError

# Other models have these families' config keys too, but never reach the seams.
ARCHITECTURES = {
    Family.DSA: ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM"),
    Family.V4: ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"),
    Family.QSA: ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"),
}
# In the log line of a DSA patch that brings our attention too.
PORTABLE_NOTE = "portable with our attention"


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

    from indexfuse.kernels.counters import counter_storage
    from indexfuse.kernels.launch import INTERPRETED

    if not INTERPRETED and not torch.cuda.is_available():
        raise Unsupported("there is no GPU")
    if on_rocm() and family is not Family.DSA:
        raise Unsupported(f"the engines' ROCm paths for {family.name} are not handled")
    # vLLM's memory profiling captures graphs before any warm-up, and its eager pass may skip our kernels.
    counter_storage(torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device()))


def _gpu_generation(settings: Settings) -> int:
    """The major compute capability that the patches plan for. Zero on ROCm, which reports 9 as Hopper does."""
    import torch

    from indexfuse.kernels.launch import INTERPRETED

    major = 0 if on_rocm() else 9 if INTERPRETED else torch.cuda.get_device_capability()[0]
    if settings.portable and major not in (8, 9):
        # The engines keep other cache layouts there.
        raise Unsupported("INDEXFUSE_PORTABLE needs an Ampere, Ada or Hopper GPU")
    return 8 if settings.portable else major


def is_portable(context: PatchContext) -> bool:
    """Whether the engine has no DSA kernels for this GPU, so that ours must score and attend."""
    return _gpu_generation(context.settings) == 8 and family_of(context.host.model_config) is Family.DSA


def why_selection_alone(context: PatchContext) -> str:
    if context.settings.selection_only:
        return "INDEXFUSE_SELECTION_ONLY is set"
    if _gpu_generation(context.settings) != 9 and not is_portable(context):
        return "not a Hopper GPU"
    if context.settings.split and family_of(context.host.model_config) is not Family.DSA:
        # V4 and QSA keep the host's front anyway, so their split path keeps its scorer too.
        return "DISABLE_DSA_INDEXER_FUSION is set"
    return ""


def scores_too(context: PatchContext, other_reason: str = "") -> bool:
    """False, with a note, where only the selection is replaced. That is enough for answers to repeat."""
    from indexfuse.kernels.launch import pose_as_ampere

    # Now, because the self-check runs before anything is installed.
    pose_as_ampere(context.settings.portable)
    if why := why_selection_alone(context) or other_reason:
        context.note(f"selection alone: {why}")
    return not why


def require_stock_basis(settings: Settings, stock_hadamard: bool) -> None:
    if settings.hadamard not in (None, stock_hadamard):
        raise Unsupported(f"INDEXFUSE_HADAMARD={int(not stock_hadamard)} cannot reach the engine's key writer")


def active_modes(modes: Mapping[str, object]) -> str:
    return ", ".join(name for name, is_on in modes.items() if is_on)


def refuse_modes(modes: Mapping[str, object]) -> None:
    if active := active_modes(modes):
        raise Unsupported(f"not handled with {active}")


def has_usual_latents(config: Mapping[str, Any]) -> bool:
    from indexfuse.kernels.layout import LATENT_DIM, LATENT_ROPE_DIM

    return (config.get("kv_lora_rank"), config.get("qk_rope_head_dim")) == (LATENT_DIM, LATENT_ROPE_DIM)


def require_portable(context: PatchContext, since: str, modes: Mapping[str, object]) -> None:
    """Raises unless our attention can serve this worker, in a release from `since` on."""
    modes = {
        f"a release before {since}": in_range(context.host.version, f"<{since}"),
        "these MLA sizes": not has_usual_latents(context.host.model_config),
        **modes,
    }
    if active := active_modes(modes):
        raise Unsupported(f"the portable path is not handled with {active}")
    context.note(PORTABLE_NOTE)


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
