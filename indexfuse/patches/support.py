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
# As a patch's `tested`, it makes every release warn.
NOT_RUN_ON_A_GPU = "<0"


def text_config_of(model: Any) -> dict[str, Any]:
    """From either engine's ModelConfig. A multimodal model names its architecture only at the top."""
    return {**model.hf_text_config.to_dict(), "architectures": model.hf_config.architectures}


def require_family(host: Host, family: Family) -> None:
    if family_of(host.model_config) is not family:
        raise NotNeeded(f"the model has no {family.name} indexer")


def require_indexer(host: Host, family: Family) -> None:
    """Raises unless this is a model of that family that indexfuse can serve on this GPU."""
    require_family(host, family)

    import torch

    from indexfuse.indexer.spec import IndexerSpec
    from indexfuse.kernels.launch import INTERPRETED, target_of

    architecture = (host.model_config.get("architectures") or ["an unnamed architecture"])[0]
    try:
        IndexerSpec.from_config(host.model_config)
    except ValueError as error:
        raise Unsupported(f"{architecture}: {str(error).removeprefix('config: ').rstrip('.')}") from error
    if architecture not in ARCHITECTURES[family]:
        raise Unsupported(f"the indexer of {architecture} is not handled")
    if not INTERPRETED:
        if not torch.cuda.is_available():
            raise Unsupported("there is no GPU")
        if target_of(torch.device("cuda", torch.cuda.current_device())).arch != 90:
            raise Unsupported(f"{torch.cuda.get_device_name()} is not a Hopper GPU")


def scores_too(context: PatchContext) -> bool:
    """V4 and QSA keep the host's front, so their split path keeps its scorer too."""
    split = context.settings.split
    context.note("selection alone: DISABLE_DSA_INDEXER_FUSION is set" if split else "scoring and selection")
    return not split


def require_stock_basis(settings: Settings, stock_hadamard: bool) -> None:
    if settings.hadamard not in (None, stock_hadamard):
        raise Unsupported(f"INDEXFUSE_HADAMARD={int(not stock_hadamard)} cannot reach the engine's key writer")


def refuse_modes(modes: Mapping[str, object]) -> None:
    if active := [name for name, is_on in modes.items() if is_on]:
        raise Unsupported(f"not handled with {', '.join(active)}")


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
