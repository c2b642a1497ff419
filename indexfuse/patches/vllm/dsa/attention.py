"""Our attention, in the place of the kernels of vLLM's two sparse backends for Hopper."""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLAPrefillRoute
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.mode import Mode
from indexfuse.kernels.attention.sparse import attend
from indexfuse.kernels.common.layout import LATENT_DIM
from indexfuse.patches.common import self_check
from indexfuse.patches.common.warm_up import warm_up_attention
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.start import before_capture
from indexfuse.patches.vllm.targets import DSA_MODULE, FLASH_ATTENTION, FLASH_MLA, MLA_BACKENDS, SPARSE_BUILDER


def accept(call: Call) -> bool:
    return True


def _stay_sparse(call: Call) -> Any:
    """Stock picks dense attention for the whole batch, by its longest prompt."""
    return SparseMLAPrefillRoute.SPARSE_MQA


def _keep_one_gemm(call: Call, self: Any) -> None:
    """Even in this mode, V3.2's bf16 projection would change its kernel above 16 tokens."""
    call()
    self._use_min_latency_gemm = False


def _keep_the_checkpoints_scales(call: Call, self: Any, layer: Any) -> None:
    """vLLM would quantise the matrix anew, with powers of two, and no module would have those weights."""
    if getattr(layer, "prefix", "").endswith(".indexer.wq_b"):
        self.use_deep_gemm_e8m0 = False
    call()


def _warm_up(mode: Mode, layer: Any, rows_per_request: range) -> None:
    warm_up_attention(
        layer.num_local_heads, layer.topk_indices_buffer.shape[1], layer.kv_cache, mode.target, paged=True
    )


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
        # ShardQ brings all ranks' heads, which must be summed as a decode step's are.
        attended = attend(
            q_latent, q_rope, kv_c_and_k_pe_cache, indices, self.scale, mode.target, **pages,
            tiled_for=self.num_heads,
        )  # fmt: skip
        return attended, None

    before_capture(context, DeepseekV32Attention, functools.partial(_warm_up, mode))
    self_check.declare_attention(context, mode)


def declare(context: PatchContext, mode: Mode) -> None:
    """For the batch-invariant mode."""
    context.note("in the place of the sparse backend's kernels")
    for backend in (FLASH_ATTENTION, FLASH_MLA, f"{MLA_BACKENDS}.indexer:DeepseekV32Indexer"):
        context.replace(f"{backend}Backend.supports_batch_invariance", ignores=["cls"])(accept)
    context.wrap(f"{SPARSE_BUILDER}._prefill_route")(_stay_sparse)
    context.wrap(f"{DSA_MODULE}:DeepSeekV2FusedQkvAProjLinear.__init__")(_keep_one_gemm)
    context.wrap(f"{releases.BLOCK_FP8_LINEAR}.process_weights_after_loading")(_keep_the_checkpoints_scales)
    declare_kernels(context, mode)
