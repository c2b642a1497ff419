"""vLLM's patches, and where the plugin meets its start-up."""

from indexfuse.patches.vllm import capture_bounds, compressor_boundary, dsa_indexer, qsa_indexer, v4_indexer
from indexfuse.patches.vllm.engine import ENGINE

PATCHES = (
    dsa_indexer.PATCH,
    v4_indexer.PATCH,
    qsa_indexer.PATCH,
    capture_bounds.PATCH,
    compressor_boundary.PATCH,
)

__all__ = ["ENGINE", "PATCHES"]
