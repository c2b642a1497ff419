"""Keep DeepSeek-V4's ratio-128 cache store in vLLM's CUDA graphs."""

from indexfuse.hooks import Call, Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_family
from indexfuse.patches.vllm.targets import V4_ENDS_A_GROUP


def _apply(context: PatchContext) -> None:
    require_family(context.host, Family.V4)

    @context.replace(V4_ENDS_A_GROUP, ignores=["metadata"])
    def unknown(call: Call) -> None:
        """None is vLLM's own "cannot tell": the kernel is launched, and tests each token on the device."""


PATCH = Patch(
    name="v4-compressor-boundary",
    engine="vllm",
    target=V4_ENDS_A_GROUP,
    releases=">=0.30,<0.33",
    tested=">=0.30,<=0.32.0",
    why="The host skips the ratio-128 store when no request ends a 128-token group. A graph captured on "
    "such a batch lacks the store, and its replays lose cache entries without an error.",
    until="vLLM 0.33, which does not skip the store during capture, is the oldest release in use.",
    apply=_apply,
)
