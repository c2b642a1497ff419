"""How much is replaced on this GPU: the selection alone, the whole indexer, or attention as well."""

from collections.abc import Mapping

from indexfuse.hooks import PatchContext, Unsupported
from indexfuse.hooks.patcher import in_range
from indexfuse.indexer.config import Family, family_of
from indexfuse.patches.common.conditions import active_modes, has_usual_latents, on_rocm
from indexfuse.settings import Settings

# In the log line of a DSA patch that brings our attention too.
PORTABLE_NOTE = "portable with our attention"


def _gpu_generation(settings: Settings) -> int:
    """The major compute capability that the patches plan for. Zero on ROCm, which reports 9 as Hopper does."""
    import torch

    from indexfuse.kernels.common.launch import INTERPRETED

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
    from indexfuse.kernels.common.launch import pose_as_ampere

    # Now, because the self-check runs before anything is installed.
    pose_as_ampere(context.settings.portable)
    if why := why_selection_alone(context) or other_reason:
        context.note(f"selection alone: {why}")
    return not why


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
