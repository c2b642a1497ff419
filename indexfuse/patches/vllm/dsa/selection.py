"""DSA's scoring and selection."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.kernels.common.layout import HEAD_DIM, MAX_HEADS, MAX_TOP_K
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.steps import pages_of, reserve_scratch, step_of
from indexfuse.patches.vllm.targets import DSA_MODULE

# Stock serves with the arguments that give these a meaning, or they only tune its kernels.
_UNUSED_PARAMETERS = (
    *("q_scale", "k", "quant_block_size", "scale_fmt", "max_model_len", "total_seq_lens"),
    *("skip_k_cache_insert", "use_pcp", "pcp_shard_decode_requests", "use_fp4_cache", "dcp_rank"),
    *("dcp_world_size", "cp_kv_cache_interleave_size", "skip_topk_buffer_clear", "candidate_blocks"),
    *("candidate_block_size", "candidate_write", "topk_backend", "logits_dtype", "dcp_direct_topk_max_rows"),
)


def declare(context: PatchContext, layer: LayerIndexer) -> None:
    @context.replace(f"{DSA_MODULE}:sparse_attn_indexer", ignores=_UNUSED_PARAMETERS)
    def score_and_select(
        call: Call, hidden_states: torch.Tensor, k_cache_prefix: str, kv_cache: torch.Tensor,
        q_quant: torch.Tensor, weights: torch.Tensor, topk_tokens: int,
        head_dim: int, topk_indices_buffer: torch.Tensor,
        dense_mha_metadata_layer_name: str,
    ) -> Any:  # fmt: skip
        # Only a draft model can differ so from the target.
        if head_dim != HEAD_DIM or topk_tokens > MAX_TOP_K or weights.shape[1] > MAX_HEADS:
            return call()
        forward = get_forward_context()
        if not isinstance(forward.attn_metadata, dict):
            reserve_scratch(layer.mode, hidden_states.device)
        elif not releases.skips_scoring(
            forward.attn_metadata.get(dense_mha_metadata_layer_name), forward.cudagraph_runtime_mode
        ):
            out = topk_indices_buffer[: hidden_states.shape[0], :topk_tokens]
            layer.select(step_of(k_cache_prefix, layer.mode), q_quant, weights, pages_of(kv_cache), out)
        return topk_indices_buffer
