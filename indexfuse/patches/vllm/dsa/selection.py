"""DSA's scoring and selection."""

import torch
from vllm.forward_context import get_forward_context

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.dsa.choice import Path, Plan
from indexfuse.patches.vllm.dsa.patch import MODULE
from indexfuse.patches.vllm.steps import Selector, pages_of

# The plan refuses the modes that give these a meaning, or they only tune stock's kernels.
_UNUSED_PARAMETERS = (
    *("q_scale", "k", "quant_block_size", "scale_fmt", "head_dim", "max_model_len", "total_seq_lens"),
    *("skip_k_cache_insert", "use_pcp", "pcp_shard_decode_requests", "use_fp4_cache", "dcp_rank"),
    *("dcp_world_size", "cp_kv_cache_interleave_size", "skip_topk_buffer_clear", "candidate_blocks"),
    *("candidate_block_size", "candidate_write", "topk_backend", "logits_dtype", "dcp_direct_topk_max_rows"),
)


def declare(context: PatchContext, plan: Plan) -> None:
    selector = Selector(plan.scratch_bytes, after_prepare=plan.path is Path.FUSED)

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
            selector.reserve_scratch(hidden_states.device)
        elif not releases.skips_scoring(
            step.attn_metadata.get(dense_mha_metadata_layer_name), step.cudagraph_runtime_mode
        ):
            out = topk_indices_buffer[: len(hidden_states), :topk_tokens]
            selector.select(step.attn_metadata[k_cache_prefix], q_quant, weights, pages_of(kv_cache), out)
        return topk_indices_buffer
