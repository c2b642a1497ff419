"""The only code that knows an engine's internals. Importing a patch imports neither it nor torch."""

from indexfuse.hooks import Patch, hookimpl
from indexfuse.patches import sglang, vllm

ENGINES = {engine.name: engine for engine in (sglang.ENGINE, vllm.ENGINE)}


@hookimpl
def indexfuse_patches(engine: str) -> list[Patch]:
    return [patch for patch in (*sglang.PATCHES, *vllm.PATCHES) if patch.engine == engine]
