"""Keep the atomic sums of SGLang's hyper-connection kernel out of QSA models."""

from indexfuse.hooks import Call, Patch, PatchContext
from indexfuse.patches.sglang.engine import TESTED
from indexfuse.patches.sglang.targets import ATOMIC_MIX


def _apply(context: PatchContext) -> None:
    @context.wrap(ATOMIC_MIX)
    def decline(call: Call) -> bool:
        """SGLang then mixes as it does in its deterministic mode."""
        return False


PATCH = Patch(
    name="qsa-steady-mix",
    engine="sglang",
    target=ATOMIC_MIX,
    tested=TESTED,
    why="In steps of up to 16 tokens, the hc_mix kernel adds with atomics, so answers do not repeat "
    "even with an ordered top-k.",
    until="SGLang's hc_mix sums in a fixed order on every GPU.",
    apply=_apply,
    needs=("qsa-indexer",),
)
