"""When the engines' deterministic modes may serve a DSA model. The conditions are the same in both."""

from collections.abc import Mapping

from indexfuse.hooks import NotNeeded, PatchContext, Unsupported
from indexfuse.hooks.patcher import in_range
from indexfuse.indexer.config import Family
from indexfuse.patches.common.choice import is_portable, why_selection_alone
from indexfuse.patches.common.conditions import (
    active_modes,
    has_usual_blocks,
    has_usual_latents,
    refuse_modes,
    require_family,
    require_indexer,
)

ATTENTION_PATCH = "invariant-attention"
WHY = (
    "The deterministic mode refuses DSA models, whose top-k, attention splits and choice of dense "
    "attention depend on the batch."
)


def require_deterministic_dsa(context: PatchContext) -> None:
    if not context.host.deterministic:
        raise NotNeeded("the engine's deterministic mode is off")
    require_family(context.host, Family.DSA)


def require_lifting(
    context: PatchContext,
    passed: str,
    modes: Mapping[str, object],
    *,
    split: object,
    ranks: int,
    speculation: object,
    lora: object,
    quantization: str | None,
) -> None:
    """Raises unless our whole indexer and our attention can serve this worker. `modes` never can be."""
    require_indexer(context.host, Family.DSA)
    refuse_modes(
        {
            "dsa-indexer left out": "dsa-indexer" in context.settings.skip,
            "the selection alone": why_selection_alone(context),
            "the portable path": is_portable(context),
            "these MLA sizes": not has_usual_latents(context.host.model_config),
            **modes,
        }
    )
    # These may well work, but `batch_invariant` has not run with them.
    untried = {
        "this release": not in_range(context.host.version, passed),
        "the split path": split,
        "more than one GPU": ranks > 1,
        "speculation": speculation,
        "LoRA": lora,
        f"{quantization} weights": quantization not in (None, "fp8"),
        "FP8 weights without 128 x 128 blocks": quantization == "fp8" and not has_usual_blocks(context),
    }
    if (active := active_modes(untried)) and not context.settings.assume_invariant:
        raise Unsupported(
            f"not known to be batch-invariant with {active}. If `indexfuse verify --deterministic` "
            "passes with your arguments, set INDEXFUSE_ASSUME_INVARIANT=1"
        )
