"""Replace DeepSeek-V4's scoring and selection in vLLM. Its compressor keeps writing the keys."""

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_indexer
from indexfuse.patches.vllm.engine import TESTED

SCORING_OP = "vllm.model_executor.layers.sparse_attn_indexer:SparseAttnIndexer.forward_cuda"


def _apply(context: PatchContext) -> None:
    require_indexer(context.host, Family.V4)

    from indexfuse.patches.vllm import v4 as v4_selection

    v4_selection.declare(context)


PATCH = Patch(
    name="v4-indexer",
    engine="vllm",
    target=SCORING_OP,
    tested=TESTED,
    why="Stock top-k returns its winners in thread order, so greedy answers do not repeat. "
    "Stock also reserves scores for every decode row at the full context length.",
    until="vLLM's top-k is exact and ordered, and its decode scores are capped on Hopper.",
    apply=_apply,
)
