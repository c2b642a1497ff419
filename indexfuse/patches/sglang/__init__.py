"""SGLang's patches, and where the plugin meets its start-up."""

from indexfuse.patches.sglang import dsa_indexer, qsa_gather_clamp, qsa_indexer, qsa_steady_mix, v4_indexer
from indexfuse.patches.sglang.engine import ENGINE

PATCHES = (dsa_indexer.PATCH, v4_indexer.PATCH, qsa_indexer.PATCH, qsa_steady_mix.PATCH, qsa_gather_clamp.PATCH)

__all__ = ["ENGINE", "PATCHES"]
