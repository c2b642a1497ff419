"""Replace DeepSeek-V4's scoring and selection in SGLang. Its compressor keeps writing the keys."""

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_indexer
from indexfuse.patches.sglang.engine import TESTED

MODULE = "sglang.srt.layers.attention.dsv4.indexer"
BACKEND = f"{MODULE}:C4IndexerBackendMixin"


def _apply(context: PatchContext) -> None:
    require_indexer(context.host, Family.V4)

    from indexfuse.patches.sglang import v4 as v4_selection

    v4_selection.declare(context)


PATCH = Patch(
    name="v4-indexer",
    engine="sglang",
    target=f"{BACKEND}.forward_c4_indexer",
    tested=TESTED,
    why="Stock top-k returns its winners in thread order, so greedy answers do not repeat.",
    until="SGLang's top-k is exact and ordered.",
    apply=_apply,
)
