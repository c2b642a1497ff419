"""Scoring and selection, driven by vLLM's own indexer metadata."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.layout import pages_for
from indexfuse.kernels.topk import topk_paged
from indexfuse.patches.vllm.dsa_front import pages_of
from indexfuse.patches.vllm.dsa_indexer import MODULE
from indexfuse.patches.vllm.dsa_plan import Path, Plan

# The plan refuses the modes that give these a meaning, or they only tune stock's kernels.
_UNUSED_PARAMETERS = (
    *("q_scale", "k", "quant_block_size", "scale_fmt", "head_dim", "max_model_len", "total_seq_lens"),
    *("skip_k_cache_insert", "use_pcp", "pcp_shard_decode_requests", "use_fp4_cache", "dcp_rank"),
    *("dcp_world_size", "cp_kv_cache_interleave_size", "skip_topk_buffer_clear", "candidate_blocks"),
    *("candidate_block_size", "candidate_write", "topk_backend", "logits_dtype", "dcp_direct_topk_max_rows"),
)


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of the selection buffer, as `topk_paged` takes them."""

    span: slice
    block_table: torch.Tensor
    lengths: torch.Tensor
    requests: torch.Tensor | None = None
    rows_per_request: int = 1


def decode_rows(decode: Any, tokens: int) -> Rows:
    requests, width = decode.seq_lens.shape
    if not decode.requires_padding and requests * width == tokens:
        return Rows(slice(0, tokens), decode.block_table, decode.seq_lens.view(-1), rows_per_request=width)
    # Requests bring unequal numbers of tokens. Each one's lengths end its row of seq_lens.
    ends = decode.decode_lens.cumsum(0)
    token = torch.arange(tokens, device=ends.device)
    owners = torch.searchsorted(ends, token, right=True, out_int32=True).clamp(max=requests - 1)
    from_end = ends[owners] - token
    lengths = decode.seq_lens[owners, (width - from_end).clamp(0, width - 1)]
    return Rows(slice(0, tokens), decode.block_table, lengths.where(from_end > 0, 0), owners)


def prefill_rows(prefill: Any) -> list[Rows]:
    """vLLM cuts requests up to fit its own score buffer. Those cuts are joined again."""
    groups: list[list[Any]] = []
    for chunk in prefill.chunks:
        if chunk.skip_kv_gather and groups:
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    rows = []
    for group in groups:
        starts = torch.cat([chunk.cu_seqlen_ks for chunk in group])
        lengths = torch.cat([chunk.cu_seqlen_ke for chunk in group]) - starts
        requests = torch.searchsorted(group[0].cu_seq_lens[1:], starts, right=True, out_int32=True)
        table = group[0].block_table[:, : pages_for(group[0].max_seqlen_k)]
        rows.append(Rows(slice(group[0].token_start, group[-1].token_end), table, lengths, requests))
    return rows


class Selector:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # All layers of a step share their prefill metadata.
        self._last_prefill: tuple[Any, list[Rows]] = (None, [])

    def select(
        self, metadata: Any, q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, out: torch.Tensor
    ) -> None:
        parts = [decode_rows(metadata.decode, metadata.num_decode_tokens)] if metadata.num_decodes else []
        if (prefill := metadata.prefill) is not None:
            known, rows = self._last_prefill
            if known is not prefill:
                rows = prefill_rows(prefill)
                self._last_prefill = (prefill, rows)
            parts += rows
            # Under ShardQ the rows are the decode tokens, then this rank's share of the others.
            if (ours := prefill.shardq_gather_indices) is not None and len(ours) != len(q_fp8):
                q_fp8, weights = q_fp8[ours], weights[ours]
        for part in parts:
            topk_paged(
                q_fp8[part.span],
                weights[part.span],
                cache,
                part.block_table,
                part.lengths,
                out.shape[1],
                requests=part.requests,
                out=out[part.span],
                rows_per_request=part.rows_per_request,
                scratch_bytes=self._plan.scratch_bytes,
                after_prepare=self._plan.path is Path.FUSED and part.requests is None,
            )
        out[parts[-1].span.stop if parts else 0 :].fill_(-1)


def declare(context: PatchContext, plan: Plan) -> None:
    selector = Selector(plan)

    @context.replace(f"{MODULE}:sparse_attn_indexer", ignores=_UNUSED_PARAMETERS)
    def score_and_select(
        call: Call,
        hidden_states: torch.Tensor,
        k_cache_prefix: str,
        kv_cache: torch.Tensor,
        q_quant: torch.Tensor,
        weights: torch.Tensor,
        topk_tokens: int,
        topk_indices_buffer: torch.Tensor,
        dense_mha_metadata_layer_name: str,
    ) -> torch.Tensor:
        step = get_forward_context()
        if not isinstance(step.attn_metadata, dict):
            # Memory profiling sees this, and leaves room for it beside the KV cache.
            torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=hidden_states.device)
        elif not should_skip_indexer_scoring(
            step.attn_metadata.get(dense_mha_metadata_layer_name), step.cudagraph_runtime_mode
        ):
            out = topk_indices_buffer[: len(hidden_states), :topk_tokens]
            selector.select(step.attn_metadata[k_cache_prefix], q_quant, weights, pages_of(kv_cache), out)
        return topk_indices_buffer
