"""Our attention, in the place of the kernels of vLLM's two sparse backends for Hopper."""

from typing import Any

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLAPrefillRoute
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.attention.sparse import sparse_attention
from indexfuse.kernels.common.layout import LATENT_DIM
from indexfuse.patches.common import self_check
from indexfuse.patches.common.warm_up import warm_up_attention
from indexfuse.patches.vllm.dsa.invariant import BACKENDS
from indexfuse.patches.vllm.dsa.patch import MODULE
from indexfuse.patches.vllm.start import warm_up_layers

SPARSE_BACKENDS = ("flashattn_mla_sparse:FlashAttnMLASparse", "flashmla_sparse:FlashMLASparse")
BUILDER = "vllm.model_executor.layers.attention.sparse_mla_attention:SparseMLACommonMetadataBuilder"


def accept(call: Call) -> bool:
    return True


def _stay_sparse(call: Call) -> Any:
    """Stock picks dense attention for the whole batch, by its longest prompt."""
    return SparseMLAPrefillRoute.SPARSE_MQA


def _keep_one_gemm(call: Call, self: Any) -> None:
    """Even in this mode, V3.2's bf16 projection would change its kernel above 16 tokens."""
    call()
    self._use_min_latency_gemm = False


def _attend(
    call: Call, self: Any, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any
) -> tuple[torch.Tensor, None]:
    q_latent, q_rope = q if isinstance(q, tuple) else q.tensor_split([LATENT_DIM], dim=2)
    rows = len(q_latent)
    attended = sparse_attention(
        q_latent,
        q_rope,
        kv_c_and_k_pe_cache,
        self.topk_indices_buffer[attn_metadata.topk_start :][:rows],
        self.scale,
        block_table=attn_metadata.block_table,
        requests=attn_metadata.req_id_per_token[:rows],
    )
    return attended, None


def _warm_up(layer: Any, steps: range) -> None:
    warm_up_attention(layer.num_local_heads, layer.topk_indices_buffer.shape[1], layer.kv_cache, paged=True)


def declare_kernels(context: PatchContext) -> None:
    for backend in SPARSE_BACKENDS:
        context.replace(f"{BACKENDS}.{backend}Impl.forward_mqa", ignores=["layer"])(_attend)
    warm_up_layers(context, DeepseekV32Attention, _warm_up)
    self_check.declare_attention(context)


def declare(context: PatchContext) -> None:
    """For the batch-invariant mode."""
    for backend in (*SPARSE_BACKENDS, "indexer:DeepseekV32Indexer"):
        context.replace(f"{BACKENDS}.{backend}Backend.supports_batch_invariance", ignores=["cls"])(accept)
    context.wrap(f"{BUILDER}._prefill_route")(_stay_sparse)
    context.wrap(f"{MODULE}:DeepSeekV2FusedQkvAProjLinear.__init__")(_keep_one_gemm)
    declare_kernels(context)
