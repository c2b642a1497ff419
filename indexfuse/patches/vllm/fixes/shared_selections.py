"""Stop a server whose micro-batches would attend to each other's selections."""

from indexfuse.hooks import NotNeeded, Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_family
from indexfuse.patches.vllm.engine import TESTED
from indexfuse.patches.vllm.targets import DSA_ATTENTION
from indexfuse.settings import SettingsError


def _apply(context: PatchContext) -> None:
    require_family(context.host, Family.DSA)
    if not context.host.engine_config.parallel_config.use_ubatching:
        raise NotNeeded("there are no micro-batches")
    config = context.host.model_config
    pattern = [*(config.get("indexer_types") or ()), *(config.get("index_topk_pattern") or ())]
    if {"shared", "S"}.isdisjoint(pattern) and (config.get("index_topk_freq") or 1) == 1:
        raise NotNeeded("each layer selects for itself")
    raise SettingsError(
        "This model's layers share selections, and vLLM's micro-batches overwrite each other's, with or "
        "without indexfuse. Answers would be wrong. Drop --enable-dbo and --ubatch-size."
    )


PATCH = Patch(
    name="shared-selections",
    engine="vllm",
    target=DSA_ATTENTION,
    tested=TESTED,
    why="Micro-batches write their selections to the same rows of one buffer. A layer that reuses an earlier "
    "selection, as in GLM-5.2, then reads the other micro-batch's. This stops such a start.",
    until="Each micro-batch has its own rows.",
    apply=_apply,
)
