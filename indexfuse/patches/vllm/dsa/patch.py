"""Replace the DSA indexer's front, scoring and selection in vLLM."""

from indexfuse.hooks import Patch, PatchContext
from indexfuse.hooks.seams import resolve
from indexfuse.indexer.config import Family
from indexfuse.patches.common.choice import is_portable
from indexfuse.patches.common.conditions import require_indexer
from indexfuse.patches.vllm.engine import TESTED

MODULE = "vllm.models.deepseek_v32.attention"
ATTENTION = f"{MODULE}:DeepseekV32Attention"


def _apply(context: PatchContext) -> None:
    require_indexer(context.host, Family.DSA)

    from indexfuse.patches.vllm import selection_alone as host_scores
    from indexfuse.patches.vllm.dsa import choice as dsa_plan
    from indexfuse.patches.vllm.dsa import front as dsa_front
    from indexfuse.patches.vllm.dsa import selection as dsa_selection
    from indexfuse.patches.vllm.dsa import warm_up as dsa_warm_up

    if plan := dsa_plan.make_plan(context):
        dsa_front.declare(context, plan)
        dsa_selection.declare(context, plan)
        dsa_warm_up.declare(context, plan)
        if is_portable(context):
            from indexfuse.patches.vllm.dsa import portable as dsa_portable

            dsa_portable.declare(context)
    else:
        host_scores.declare(context, resolve(ATTENTION))


PATCH = Patch(
    name="dsa-indexer",
    engine="vllm",
    target=ATTENTION,
    tested=TESTED,
    why="Stock top-k returns its winners in thread order, so greedy answers do not repeat. "
    "Stock also reserves scores for every decode row at the full context length.",
    until="vLLM's top-k is exact and ordered, and its decode scores are capped on Hopper.",
    apply=_apply,
)
