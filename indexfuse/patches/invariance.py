"""When the engines' deterministic modes may serve a DSA model. The conditions are the same in both."""

import os
from collections.abc import Mapping

from indexfuse.hooks import NotNeeded, PatchContext, Unsupported
from indexfuse.hooks.patcher import in_range
from indexfuse.indexer.config import Family
from indexfuse.patches.support import (
    PROBE_VARIABLE,
    has_usual_latents,
    is_portable,
    refuse_modes,
    require_family,
    require_indexer,
    why_selection_alone,
)

ATTENTION_PATCH = "invariant-attention"
WHY = (
    "The deterministic mode refuses DSA models, whose top-k, attention splits and choice of dense "
    "attention depend on the batch."
)


def may_lift_refusal(version: str, passed: str, ranks: int = 1) -> bool:
    """Only where `batch_invariant` has passed on a GPU, or in the run of verify that finds out."""
    return PROBE_VARIABLE in os.environ or (ranks == 1 and in_range(version, passed))


def require_deterministic_dsa(context: PatchContext) -> None:
    if not context.host.deterministic:
        raise NotNeeded("the engine's deterministic mode is off")
    require_family(context.host, Family.DSA)


def require_lifting(context: PatchContext, passed: str, ranks: int, modes: Mapping[str, object]) -> None:
    """Raises unless our whole indexer and our attention can serve this worker."""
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
    if not may_lift_refusal(context.host.version, passed, ranks):
        raise Unsupported("this configuration has not passed `indexfuse verify --deterministic` on a GPU")
