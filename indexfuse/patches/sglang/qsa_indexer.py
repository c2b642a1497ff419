"""Replace QSA's scoring and selection in SGLang. Its two fused front kernels stay."""

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_indexer
from indexfuse.patches.sglang.engine import TESTED

MODULE = "sglang.srt.layers.attention.qsa.qsa_indexer"
INDEXER = f"{MODULE}:QSAIndexer"


def _apply(context: PatchContext) -> None:
    require_indexer(context.host, Family.QSA)

    from indexfuse.patches.sglang import qsa as qsa_selection

    qsa_selection.declare(context)


PATCH = Patch(
    name="qsa-indexer",
    engine="sglang",
    target=INDEXER,
    tested=TESTED,
    why="Stock top-k returns its winners in thread order, so greedy answers do not repeat. "
    "It also loses winners when more than 4096 scores share its threshold bin.",
    until="SGLang's top-k for QSA is exact and ordered.",
    apply=_apply,
)
