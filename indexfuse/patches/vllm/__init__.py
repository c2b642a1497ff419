"""vLLM's patches, and where the plugin meets its start-up."""

from indexfuse.patches.fault_log import fault_log_patch
from indexfuse.patches.vllm import (
    capture_bounds,
    compressor_boundary,
    dsa_indexer,
    invariant_attention,
    qsa_indexer,
    v4_indexer,
)
from indexfuse.patches.vllm.engine import ENGINE, TESTED, WORKER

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
