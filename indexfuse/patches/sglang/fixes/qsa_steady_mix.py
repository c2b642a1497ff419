"""Keep the atomic sums of SGLang's hyper-connection kernel out of QSA models."""

from indexfuse.hooks import Call, NotNeeded, Patch, PatchContext, Unsupported
from indexfuse.patches.sglang import qsa_indexer
from indexfuse.patches.sglang.engine import TESTED

USES_ATOMICS = "sglang.srt.layers.hyperconnection:fused_hc_mix_supported"


def _apply(context: PatchContext) -> None:
    try:
        qsa_indexer.PATCH.apply(PatchContext(context.host, context.settings))
    except Unsupported as error:
        raise NotNeeded("qsa-indexer cannot apply, so answers vary anyway") from error

    @context.wrap(USES_ATOMICS)
    def decline(call: Call) -> bool:
        """SGLang then mixes as it does in its deterministic mode."""
        return False


PATCH = Patch(
    name="qsa-steady-mix",
    engine="sglang",
    target=USES_ATOMICS,
    tested=TESTED,
    why="In steps of up to 16 tokens, the hc_mix kernel adds with atomics, so answers do not repeat "
    "even with an ordered top-k.",
    until="SGLang's hc_mix sums in a fixed order on every GPU.",
    apply=_apply,
)
