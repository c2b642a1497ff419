"""Scoring and selection, driven by SGLang's own attention metadata."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.runtime_context import get_parallel

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import pages_for
from indexfuse.kernels.select.gathered import topk_fastest
from indexfuse.patches.common.warm_up import unused_queries
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.dsa.choice import Plan
from indexfuse.patches.sglang.dsa.front import cache_of, front_of
from indexfuse.patches.sglang.dsa.patch import INDEXER

METADATA = "sglang.srt.layers.attention.dsa.dsa_indexer_metadata:DSAIndexerMetadata"
_METADATA_NAMES = (
    "force_unfused_topk",
    "get_dsa_extend_len_cpu",
    "get_indexer_seq_len_cpu",
    "get_page_table_64",
    "get_seqlens_expanded",
    "get_seqlens_int32",
    "get_token_to_batch_idx",
)


@dataclass(frozen=True)
class StepRows:
    """The query rows that this rank must select for, as `topk_paged` takes them."""

    span: slice
    block_table: torch.Tensor
    lengths: torch.Tensor
    requests: torch.Tensor | None
    rows_per_request: int
    slot_table: torch.Tensor | None
    offsets: torch.Tensor | None


def step_rows(forward_batch: Any, metadata: Any) -> StepRows:
    attention, mode = metadata.attn_metadata, forward_batch.forward_mode
    rows = sum(metadata.get_dsa_extend_len_cpu())
    span, requests, drafts, columns = slice(0, rows), None, 1, slice(None)
    if mode.is_extend_without_speculative():
        if (bounds := releases.field(attention, "shard_q_bounds")) is not None:
            rank = get_parallel().attn_tp_rank
            span = slice(*bounds[rank : rank + 2])
        requests = metadata.get_token_to_batch_idx()[span]
        columns = slice(pages_for(max(metadata.get_indexer_seq_len_cpu().tolist(), default=0)))
    elif mode.is_target_verify() and rows:
        # The table repeats a request's row for each draft token. One copy lets them share reads.
        drafts = rows // len(metadata.get_seqlens_int32())

    mapped = envs.SGLANG_DSA_FUSE_TOPK.get() and not metadata.force_unfused_topk
    to_slots = metadata.topk_transform_method == TopkTransformMethod.PAGED
    return StepRows(
        span=span,
        block_table=metadata.get_page_table_64()[::drafts, columns],
        lengths=metadata.get_seqlens_expanded()[span],
        requests=requests,
        rows_per_request=drafts,
        slot_table=attention.real_page_table[::drafts, columns] if mapped and to_slots else None,
        offsets=attention.topk_indices_offset[span] if mapped and not to_slots else None,
    )


def select(
    plan: Plan,
    k: int,
    q_fp8: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    rows: StepRows,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rows outside the span are padding or another rank's: -1, or as they were in `out`."""
    if out is None:
        out = torch.empty(len(q_fp8), k, dtype=torch.int32, device=cache.device)
        if rows.span != slice(0, len(out)):
            out.fill_(-1)
    topk_fastest(
        plan.host_scorer,
        q_fp8[rows.span],
        weights[rows.span].flatten(1),
        cache,
        rows.block_table,
        rows.lengths,
        k,
        requests=rows.requests,
        out=out[rows.span],
        rows_per_request=rows.rows_per_request,
        slot_table=rows.slot_table,
        offsets=rows.offsets,
        scratch_bytes=plan.scratch_bytes,
        after_prepare=plan.fused and rows.requests is None,
    )
    return out


def declare(context: PatchContext, plan: Plan) -> None:
    context.require(*(f"{METADATA}.{name}" for name in _METADATA_NAMES))

    @context.replace(f"{INDEXER}._get_topk_paged")
    @context.replace(f"{INDEXER}._get_topk_ragged", ignores=["x", "enable_dual_stream"])
    def score_and_select(
        call: Call,
        self: Any,
        forward_batch: Any,
        layer_id: int,
        q_fp8: torch.Tensor,
        weights: torch.Tensor,
        metadata: Any,
        topk_result: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows = step_rows(forward_batch, metadata)
        return select(plan, self.index_topk, q_fp8, weights, cache_of(layer_id), rows, topk_result)

    @context.replace(f"{INDEXER}._forward_cuda_k_only", ignores=["act_quant"])
    def write_keys_and_select_all(
        call: Call,
        self: Any,
        x: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        layer_id: int,
        metadata: Any,
        return_indices: bool,
        num_tokens: int | None,
        topk_result: torch.Tensor | None,
    ) -> torch.Tensor | None:
        if plan.fused:
            slots = forward_batch.out_cache_loc[: len(x[:num_tokens])]
            front_of(plan, self).write_keys(x, positions, slots, cache_of(layer_id))
        else:
            call(return_indices=False)
        if not return_indices:
            return None
        queries = unused_queries(len(metadata.get_seqlens_expanded()), self.n_heads, cache_of(layer_id))
        rows = step_rows(forward_batch, metadata)
        indices = select(plan, self.index_topk, *queries, cache_of(layer_id), rows, topk_result)
        return indices if topk_result is None else None
