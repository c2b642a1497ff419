"""Widen the indices of SGLang's own Triton kernels, where a pool's offsets do not fit in int32."""

from typing import Any

from indexfuse.hooks import Call, Patch, PatchContext
from indexfuse.patches.common.conditions import require_any_family
from indexfuse.patches.sglang.targets import ATTENTION_KERNELS, DSA_POOL


def _wide_enough(indices: Any, *pools: Any) -> Any:
    from indexfuse.kernels.common.addressing import fits_int32

    return indices if indices is None or fits_int32(*pools) else indices.long()


def _widen_gather(context: PatchContext) -> None:
    require_any_family(context.host)

    from indexfuse.patches.sglang import releases

    @context.wrap(f"{releases.INDEX_CACHE_MODULE}:_get_k_and_s_triton")
    def widen_pages(call: Call, buf: Any, page_indices: Any) -> Any:
        return call(page_indices=_wide_enough(page_indices, buf))


def _widen_attention(context: PatchContext) -> None:
    from indexfuse.patches.sglang import releases

    def widen_slots(call: Call, k_buffer: Any, v_buffer: Any, kv_indices: Any) -> Any:
        # int64 slots are what SGLang's own Triton backend passes, so they cost it nothing.
        if kv_indices is None or kv_indices.element_size() == 8:
            return call()
        return call(kv_indices=_wide_enough(kv_indices, k_buffer, v_buffer))

    for launcher in releases.NARROW_ATTENTION_LAUNCHERS:
        context.wrap(f"{ATTENTION_KERNELS}.{launcher}")(widen_slots)


GATHER = Patch(
    name="index-gather-offsets",
    engine="sglang",
    target=f"{DSA_POOL}.get_index_k_scale_buffer",
    releases=">=0.5.20,<=0.5.23",
    tested=">=0.5.20,<=0.5.23",
    why="The index-key gather multiplies an int32 page by 8448. Past 2 GiB a layer, it reads other memory.",
    until="SGLang 1.0.1, which widens the page, is the oldest release in use.",
    apply=_widen_gather,
)
TRITON_ATTENTION = Patch(
    name="triton-attention-offsets",
    engine="sglang",
    target=f"{ATTENTION_KERNELS}.decode_attention:decode_attention_fwd",
    releases=">=0.5.20",
    tested=">=0.5.20,<=1.0.1",
    why="Triton decode attention, and extend attention before 1.0.1, multiply a slot by its stride in the "
    "slot's own type. With int32 slots, they read other memory past 2^31 elements.",
    until="Those kernels widen their slots themselves.",
    apply=_widen_attention,
)
