"""vLLM's patches, and where the plugin meets its start-up."""

from indexfuse.indexer.config import Family
from indexfuse.patches.common.fault_log import fault_log_patch
from indexfuse.patches.common.indexer_patch import UNORDERED, indexer_patch
from indexfuse.patches.vllm.dsa import invariant
from indexfuse.patches.vllm.engine import ENGINE, TESTED
from indexfuse.patches.vllm.fixes import capture_bounds, compressor_boundary
from indexfuse.patches.vllm.targets import DSA_ATTENTION, QSA_OPS, V4_SCORING_OP, WORKER

_WITH_SHARED_SCORER = {
    "engine": ENGINE.name,
    "tested": TESTED,
    "why": f"{UNORDERED} Stock also reserves scores for every decode row at the full context length.",
    "until": "vLLM's top-k is exact and ordered, and its decode scores are capped on Hopper.",
}

PATCHES = (
    indexer_patch(Family.DSA, f"{__name__}.dsa.patch", target=DSA_ATTENTION, **_WITH_SHARED_SCORER),
    indexer_patch(Family.V4, f"{__name__}.v4", target=V4_SCORING_OP, **_WITH_SHARED_SCORER),
    indexer_patch(
        Family.QSA,
        f"{__name__}.qsa",
        engine=ENGINE.name,
        target=f"{QSA_OPS}:qsa_select_paged_decode",
        tested=TESTED,
        why=UNORDERED,
        until="vLLM's top-k is exact and ordered.",
    ),
    invariant.PATCH,
    capture_bounds.PATCH,
    compressor_boundary.PATCH,
    fault_log_patch(ENGINE, f"{WORKER}.compile_or_warm_up_model", f"{WORKER}.execute_model", TESTED),
)

__all__ = ["ENGINE", "PATCHES"]
