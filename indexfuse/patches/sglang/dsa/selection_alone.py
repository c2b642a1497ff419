"""Our selection on SGLang's own DSA scores."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.runtime_context import get_schedule

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.kernels.select.mapping import to_slots
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.patches.common import self_check
from indexfuse.patches.common.conditions import on_rocm, refuse_modes
from indexfuse.patches.common.warm_up import warm_up_selector
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.dsa.patch import INDEXER
from indexfuse.patches.sglang.start import warm_up_indexer, write_keys

TOP_K = "sglang.srt.layers.attention.dsa.dsa_topk_backend:DSATopKBackend.topk_transform"


def _warm_up(runner: Any, indexer: Any) -> None:
    zero = torch.zeros(1, 1, dtype=torch.int32, device=runner.device)
    warm_up_selector(indexer.index_topk, zero.device)
    for requests in (None, zero[0]):
        to_slots(zero, zero, requests=requests)


def _leave_rocm_shortcuts(context: PatchContext) -> None:
    refuse_modes(
        {
            "ROCm before SGLang 1.0": not releases.HAS_ROCM_SHORTCUTS,
            # SGLang has pages of one token where AITER cannot preshuffle the keys.
            f"a page size other than {PAGE_SIZE}": get_schedule().page_size != PAGE_SIZE,
        }
    )
    # On gfx950, these two score and select in one go. Each may decline, and then the usual top-k runs.
    context.wrap(f"{INDEXER}._gfx950_fused_decode")(lambda call: None)
    context.wrap("sglang.srt.layers.attention.dsa.dsa_indexer_hip:filter_topk_usable")(lambda call: False)


def declare(context: PatchContext) -> None:
    if on_rocm():
        _leave_rocm_shortcuts(context)
    sampled = releases.field(envs, "SGLANG_OPT_USE_PREFILL_LITE_TOPK")
    refuse_modes({"SGLANG_OPT_USE_PREFILL_LITE_TOPK": sampled is not None and sampled.get()})

    @context.replace(TOP_K, ignores=["self", "cu_seqlens_q_topk", "packed_extend_topk"])
    def select(
        call: Call,
        logits: torch.Tensor,
        lengths: torch.Tensor,
        topk: int,
        topk_transform_method: Any,
        attn_metadata: Any,
        topk_indices_offset: torch.Tensor,
        row_starts: torch.Tensor | None,
        batch_idx_list: torch.Tensor | None,
        force_unfused_topk: bool,
    ) -> torch.Tensor:
        rows = len(logits)
        picked = select_topk(logits, lengths[:rows], topk, starts=row_starts)
        if force_unfused_topk or not envs.SGLANG_DSA_FUSE_TOPK.get():
            return picked
        if topk_transform_method == TopkTransformMethod.RAGGED:
            return torch.where(picked < 0, picked, picked + topk_indices_offset[:rows, None].int())
        # A prefill's table has a row for each request, and a decode step's one for each query.
        table, requests = attn_metadata.real_page_table, batch_idx_list
        if requests is None and len(table) < rows:
            requests = attn_metadata.token_to_batch_idx[:rows]
        return to_slots(picked, table, requests=None if requests is None else requests.int(), out=picked)

    warm_up_indexer(context, Indexer, _warm_up)
    self_check.declare(context, write_keys, scores=False)
