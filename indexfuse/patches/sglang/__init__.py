"""SGLang's patches, and where the plugin meets its start-up."""

from indexfuse.patches.sglang import dsa_indexer, qsa_gather_clamp
from indexfuse.patches.sglang.engine import ENGINE

PATCHES = (dsa_indexer.PATCH, qsa_gather_clamp.PATCH)

__all__ = ["ENGINE", "PATCHES"]
