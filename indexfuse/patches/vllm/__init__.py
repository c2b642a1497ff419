"""vLLM's patches, and where the plugin meets its start-up."""

from indexfuse.hooks import Patch
from indexfuse.patches.vllm.engine import ENGINE

PATCHES: tuple[Patch, ...] = ()

__all__ = ["ENGINE", "PATCHES"]
