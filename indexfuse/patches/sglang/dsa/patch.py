"""Replace the DSA indexer's front, scoring and selection in SGLang."""

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.choice import is_portable
from indexfuse.patches.common.conditions import require_indexer
from indexfuse.patches.sglang.engine import TESTED

INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer:Indexer"


def _apply(context: PatchContext) -> None:
    require_indexer(context.host, Family.DSA)

    from indexfuse.patches.sglang.dsa import choice as dsa_plan
    from indexfuse.patches.sglang.dsa import front as dsa_front
    from indexfuse.patches.sglang.dsa import selection as dsa_selection
    from indexfuse.patches.sglang.dsa import selection_alone as dsa_host_scores
    from indexfuse.patches.sglang.dsa import warm_up as dsa_warm_up

    if plan := dsa_plan.make_plan(context):
        dsa_front.declare(context, plan)
        dsa_selection.declare(context, plan)
        dsa_warm_up.declare(context, plan)
        if is_portable(context):
            from indexfuse.patches.sglang.dsa import portable as dsa_portable

            dsa_portable.declare(context)
    else:
        dsa_host_scores.declare(context)


PATCH = Patch(
    name="dsa-indexer",
    engine="sglang",
    target=INDEXER,
    tested=TESTED,
    why="Stock top-k returns its winners in thread order, so greedy answers do not repeat. "
    "Stock also runs DeepSeek-V3.2's query and key paths unfused.",
    until="SGLang's top-k is exact and ordered, and it fuses the indexer for both RoPE layouts.",
    apply=_apply,
)
