"""Replace QSA's scoring and selection in vLLM. Its one front kernel also serves attention, and stays."""

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_indexer
from indexfuse.patches.vllm.engine import TESTED

OPS = "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer"


def _apply(context: PatchContext) -> None:
    require_indexer(context.host, Family.QSA)

    from indexfuse.patches.vllm import qsa as qsa_selection

    qsa_selection.declare(context)


PATCH = Patch(
    name="qsa-indexer",
    engine="vllm",
    target=f"{OPS}:qsa_select_paged_decode",
    tested=TESTED,
    why="Stock top-k returns its winners in thread order, so greedy answers do not repeat.",
    until="vLLM's top-k is exact and ordered.",
    apply=_apply,
)
