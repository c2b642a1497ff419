"""Our attention, in the place of the kernels of vLLM's two sparse backends for Hopper."""

import functools
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLAPrefillRoute
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.mode import Mode
from indexfuse.kernels.attention.sparse import attend
from indexfuse.kernels.common.layout import LATENT_DIM
from indexfuse.patches.common import self_check
from indexfuse.patches.common.warm_up import warm_up_attention
from indexfuse.patches.vllm.start import before_capture
from indexfuse.patches.vllm.targets import FLASH_ATTENTION, FLASH_MLA, MLA_BACKENDS, SPARSE_BUILDER


def accept(call: Call) -> bool:
    return True


def _stay_sparse(call: Call) -> Any:
    """Stock picks dense attention for the whole batch, by its longest prompt."""
    return SparseMLAPrefillRoute.SPARSE_MQA


def _warm_up(mode: Mode, layer: Any, rows_per_request: range) -> None:
    # ShardQ brings all ranks' heads.
    ranks = get_tensor_model_parallel_world_size() if layer.use_shardq else 1
    for heads in {layer.num_local_heads, layer.num_local_heads * ranks}:
        warm_up_attention(heads, layer.topk_indices_buffer.shape[1], layer.kv_cache, mode.target, paged=True)


def declare_kernels(context: PatchContext, mode: Mode) -> None:
    @context.replace(f"{FLASH_ATTENTION}Impl.forward_mqa", ignores=["layer"])
    @context.replace(f"{FLASH_MLA}Impl.forward_mqa", ignores=["layer"])
    def attend_to_positions(
        call: Call, self: Any, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any
    ) -> tuple[torch.Tensor, None]:
        q_latent, q_rope = q if isinstance(q, tuple) else q.tensor_split([LATENT_DIM], dim=2)
        rows = len(q_latent)
        indices = self.topk_indices_buffer[attn_metadata.topk_start :][:rows]
        pages = {"block_table": attn_metadata.block_table, "requests": attn_metadata.req_id_per_token[:rows]}
        return attend(q_latent, q_rope, kv_c_and_k_pe_cache, indices, self.scale, mode.target, **pages), None

    before_capture(context, DeepseekV32Attention, functools.partial(_warm_up, mode))
    self_check.declare_attention(context, mode)


def declare(context: PatchContext, mode: Mode) -> None:
    """For the batch-invariant mode."""
    context.note("in the place of the sparse backend's kernels")
    for backend in (FLASH_ATTENTION, FLASH_MLA, f"{MLA_BACKENDS}.indexer:DeepseekV32Indexer"):
        context.replace(f"{backend}Backend.supports_batch_invariance", ignores=["cls"])(accept)
    context.wrap(f"{SPARSE_BUILDER}._prefill_route")(_stay_sparse)
    declare_kernels(context, mode)
