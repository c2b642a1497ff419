"""Our selection on SGLang's own DSA scores."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.runtime_context import get_schedule

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.patches.common.conditions import on_rocm, refuse
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.targets import DSA_INDEXER, DSA_ROCM_TOP_K, DSA_TOP_K


def _leave_rocm_shortcuts(context: PatchContext) -> None:
    refuse(
        {
            "ROCm before SGLang 1.0": not releases.HAS_ROCM_SHORTCUTS,
            # SGLang has pages of one token where AITER cannot preshuffle the keys.
            f"a page size other than {PAGE_SIZE}": get_schedule().page_size != PAGE_SIZE,
        }
    )
    # On gfx950, these two score and select in one go. Each may decline, and then the usual top-k runs.
    context.wrap(f"{DSA_INDEXER}._gfx950_fused_decode")(lambda call: None)
    context.wrap(DSA_ROCM_TOP_K)(lambda call: False)


def _as_warmed_up(indices: torch.Tensor) -> torch.Tensor:
    """Even where it has nothing to convert, `int()` goes through torch's dispatcher."""
    return indices if indices.dtype is torch.int32 else indices.int()


def declare(context: PatchContext, layer: LayerIndexer) -> None:
    if on_rocm():
        _leave_rocm_shortcuts(context)

    @context.replace(DSA_TOP_K, ignores=["self", "cu_seqlens_q_topk", "packed_extend_topk"])
    def select(
        call: Call, logits: torch.Tensor, lengths: torch.Tensor, topk: int, topk_transform_method: Any,
        attn_metadata: Any, topk_indices_offset: torch.Tensor, row_starts: torch.Tensor | None,
        batch_idx_list: torch.Tensor | None, force_unfused_topk: bool,
    ) -> torch.Tensor:  # fmt: skip
        slot_table = requests = offsets = None
        if envs.SGLANG_DSA_FUSE_TOPK.get() and not force_unfused_topk:
            if topk_transform_method == TopkTransformMethod.RAGGED:
                offsets = _as_warmed_up(topk_indices_offset)
            else:
                # Only a prefill's metadata has this map. Any other step's table has a row for each query.
                requests = attn_metadata.token_to_batch_idx if batch_idx_list is None else batch_idx_list
                requests = None if requests is None else _as_warmed_up(requests)
                slot_table = attn_metadata.real_page_table
        rows = ScoreRows(logits, lengths, row_starts, False, slot_table, requests, offsets)
        return layer.select_from_scores(rows, topk)
