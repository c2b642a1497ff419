"""SGLang's patches, and where the plugin meets its start-up."""

from indexfuse.patches.common.fault_log import fault_log_patch
from indexfuse.patches.sglang import qsa_indexer, v4_indexer
from indexfuse.patches.sglang.dsa import invariant as invariant_attention
from indexfuse.patches.sglang.dsa import patch as dsa_indexer
from indexfuse.patches.sglang.engine import ENGINE, RUNNER, TESTED
from indexfuse.patches.sglang.fixes import offset_width, qsa_gather_clamp, qsa_steady_mix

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
