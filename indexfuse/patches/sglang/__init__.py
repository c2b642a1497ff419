"""SGLang's patches, and where the plugin meets its start-up."""

from indexfuse.patches.fault_log import fault_log_patch
from indexfuse.patches.sglang import (
    dsa_indexer,
    invariant_attention,
    offset_width,
    qsa_gather_clamp,
    qsa_indexer,
    qsa_steady_mix,
    v4_indexer,
)
from indexfuse.patches.sglang.engine import ENGINE, RUNNER, TESTED

PATCHES = (
    dsa_indexer.PATCH,
    v4_indexer.PATCH,
    qsa_indexer.PATCH,
    qsa_steady_mix.PATCH,
    qsa_gather_clamp.PATCH,
    invariant_attention.ARGUMENTS,
    invariant_attention.ATTENTION,
    offset_width.GATHER,
    offset_width.TRITON_ATTENTION,
    fault_log_patch(ENGINE, f"{RUNNER}.init_cuda_graphs", f"{RUNNER}.forward", TESTED),
)

__all__ = ["ENGINE", "PATCHES"]
