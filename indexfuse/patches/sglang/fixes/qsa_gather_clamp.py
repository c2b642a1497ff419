"""Keep QSA's key pooling inside the rows that a forward has."""

import inspect
from typing import Any

from indexfuse.hooks import Call, NotNeeded, Patch, PatchContext
from indexfuse.hooks.seams import resolve
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_family
from indexfuse.patches.sglang.engine import TESTED
from indexfuse.patches.sglang.targets import QSA_COMPRESS


def _apply(context: PatchContext) -> None:
    require_family(context.host, Family.QSA)
    # Only development builds lack the clamp, so no version tells. A false alarm would change no result.
    if any(name.startswith("clamp") for name in inspect.unwrap(resolve(QSA_COMPRESS)).__code__.co_names):
        raise NotNeeded("this build has the clamp")

    from msgspec.structs import replace

    @context.wrap(QSA_COMPRESS)
    def skip_padded_groups(call: Call, self: Any, token_k: Any, metadata: Any) -> Any:
        if metadata.compress_member_rows is None or len(token_k) >= self.compress_ratio:
            return call()
        # Chunks begin on a group, so this one ends none. Its plan is all padding, for the reserved slot.
        return call(metadata=replace(metadata, write_locs=metadata.write_locs[:0]))


PATCH = Patch(
    name="qsa-gather-clamp",
    engine="sglang",
    target=QSA_COMPRESS,
    tested=TESTED,
    why="A padded group gathers rows 0 to 3, even from a prefill of 1 to 3 tokens. "
    "That read past the end is silent on CUDA and fatal on ROCm.",
    until="No build from before SGLang 0.5.20, which clamps those rows, is in use.",
    apply=_apply,
)
