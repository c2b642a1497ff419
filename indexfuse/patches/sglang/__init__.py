"""SGLang's patches, and where the plugin meets its start-up."""

from indexfuse.patches.sglang import dsa_indexer
from indexfuse.patches.sglang.engine import ENGINE

PATCHES = (dsa_indexer.PATCH,)

__all__ = ["ENGINE", "PATCHES"]
