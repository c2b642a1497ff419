"""The only code that knows an engine's internals. Importing a patch imports neither it nor torch."""

from indexfuse.hooks import Capture, Patch, hookimpl
from indexfuse.patches import sglang, vllm
from indexfuse.patches.vllm.fixes import capture_bounds

ENGINES = {engine.name: engine for engine in (sglang.ENGINE, vllm.ENGINE)}


@hookimpl
def indexfuse_patches(engine: str) -> list[Patch]:
    return [patch for patch in (*sglang.PATCHES, *vllm.PATCHES) if patch.engine == engine]


@hookimpl
def indexfuse_capture_bounds(capture: Capture) -> dict[str, int] | None:
    return capture_bounds.built_in_bounds(capture) if capture.engine == vllm.ENGINE.name else None
