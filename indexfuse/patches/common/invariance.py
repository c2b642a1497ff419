"""When the engines' deterministic modes may serve a DSA model. The conditions are the same in both."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from indexfuse.hooks import NotNeeded, PatchContext, Unsupported
from indexfuse.hooks.patcher import in_range
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import (
    has_usual_blocks,
    has_usual_latents,
    in_use,
    refuse,
    require_family,
)

if TYPE_CHECKING:
    from indexfuse.indexer.mode import Mode

ATTENTION_PATCH = "invariant-attention"
# A seeded sample follows the steps in which its tokens came.
VARYING_DRAFTS = "a number of drafts that follows the batch"
WHY = (
    "The deterministic mode refuses DSA models, whose top-k, attention splits and choice of dense "
    "attention depend on the batch."
)


def require_deterministic_dsa(context: PatchContext) -> None:
    if not context.host.deterministic:
        raise NotNeeded("the engine's deterministic mode is off")
    require_family(context.host, Family.DSA)


def require_lifting(
    context: PatchContext, passed: str, never: Mapping[str, object], *,
    untried: Mapping[str, object], quantization: str | None,
) -> "Mode":  # fmt: skip
    """The worker's mode, if our whole indexer and our attention can serve it. With `never`, they cannot."""
    from indexfuse.indexer.mode import Front

    # Not among the patch's `needs`: without the indexer this mode must stop the start, not run on.
    mode: Mode | None = context.applied.get("dsa-indexer")
    if mode is None:
        raise Unsupported("not handled with dsa-indexer left out")
    refuse(
        {
            "the selection alone": not mode.scores,
            "the portable path": mode.portable,
            "these MLA sizes": not has_usual_latents(context.host.model_config),
            **never,
        }
    )
    # These may well work, but `batch_invariant` has not passed with them.
    untried = {
        "this release": not in_range(context.host.version, passed),
        "the split path": mode.front is Front.SPLIT,
        Front.ENGINE: mode.front is Front.ENGINE,
        **untried,
        f"{quantization} weights": quantization not in (None, "fp8"),
        "FP8 weights without 128 x 128 blocks": quantization == "fp8" and not has_usual_blocks(context.host),
    }
    if (active := in_use(untried)) and not context.settings.assume_invariant:
        raise Unsupported(
            f"not known to be batch-invariant with {active}. If `indexfuse verify --deterministic` "
            "passes with your arguments, set INDEXFUSE_ASSUME_INVARIANT=1"
        )
    return mode
