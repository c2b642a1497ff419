"""vLLM's patches, and where the plugin meets its start-up."""

from indexfuse.hooks import Patch
from indexfuse.patches.vllm import capture_bounds, compressor_boundary
from indexfuse.patches.vllm.engine import ENGINE

PATCHES: tuple[Patch, ...] = (capture_bounds.PATCH, compressor_boundary.PATCH)

__all__ = ["ENGINE", "PATCHES"]
