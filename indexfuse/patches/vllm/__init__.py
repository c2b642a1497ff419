"""vLLM's patches, and where the plugin meets its start-up."""

from indexfuse.patches.common.fault_log import fault_log_patch
from indexfuse.patches.vllm import qsa_indexer, v4_indexer
from indexfuse.patches.vllm.dsa import invariant as invariant_attention
from indexfuse.patches.vllm.dsa import patch as dsa_indexer
from indexfuse.patches.vllm.engine import ENGINE, TESTED, WORKER
from indexfuse.patches.vllm.fixes import capture_bounds, compressor_boundary

PATCHES = (
    dsa_indexer.PATCH,
    v4_indexer.PATCH,
    qsa_indexer.PATCH,
    invariant_attention.PATCH,
    capture_bounds.PATCH,
    compressor_boundary.PATCH,
    fault_log_patch(ENGINE, f"{WORKER}.compile_or_warm_up_model", f"{WORKER}.execute_model", TESTED),
)

__all__ = ["ENGINE", "PATCHES"]
