"""What else vLLM needs to serve DSA models before Hopper, where it has no DeepGEMM and no sparse backend.

Triton has no FP8 type on an A100, and refuses a kernel that so much as mentions it. So the indexer's
half of vLLM's two front kernels is ours here, even in the steps that keep vLLM's projections.
"""

import threading
from typing import Any

import torch
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.dsa_layer import DSALayer
from indexfuse.indexer.mode import Mode
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.prepare import FEW_TOKENS
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.common.warm_up import nowhere
from indexfuse.patches.vllm.dsa.attention import accept, declare_kernels
from indexfuse.patches.vllm.dsa.front import destination_of
from indexfuse.patches.vllm.start import before_capture
from indexfuse.patches.vllm.steps import pages_of
from indexfuse.patches.vllm.targets import (
    DSA_ATTENTION,
    DSA_MODULE,
    FLASH_ATTENTION,
    FLASH_ATTENTION_MODULE,
    MLA_BACKENDS,
    SCORING_MODULE,
    SEQUENCE_PACKER,
)


def _attend_sparsely(call: Call, self: Any) -> None:
    call()
    # Dense prefills need FlashAttention, and vLLM offers ShardQ only from Hopper on.
    self.supports_dense_mha_prefill = self.use_shardq = False


def _encode_vllms_projections(context: PatchContext, layers: Layers[DSALayer]) -> None:
    # Micro-batches run the same layers in two threads.
    pending = threading.local()

    @context.wrap(f"{DSA_ATTENTION}.forward")
    def note_the_layer(call: Call, self: Any) -> Any:
        pending.attention = self
        try:
            return call()
        finally:
            pending.attention = pending.key = None

    @context.wrap(f"{DSA_MODULE}:fused_norm_rope")
    def set_keys_aside(call: Call, has_indexer: bool, index_k: torch.Tensor) -> Any:
        pending.key = index_k
        return call(has_indexer=False)

    for_fp8_attention = ("ql_nope", "q_scale", "quantize_mqa")
    known_to_the_layer = (
        "index_q_cos_sin_cache",
        "index_rope_interleave",
        "index_weights_softmax_scale",
        "index_weights_head_scale",
    )

    @context.replace(f"{DSA_MODULE}:fused_q", ignores=[*for_fp8_attention, *known_to_the_layer])
    def encode(
        call: Call, positions: torch.Tensor, q_pe: torch.Tensor, q_pe_cos_sin_cache: torch.Tensor,
        index_q: torch.Tensor, index_weights: torch.Tensor, has_indexer: bool,
    ) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:  # fmt: skip
        # With a bf16 cache, this rotation is all that the kernel does for MLA.
        q_rope = reference.rope(q_pe, q_pe_cos_sin_cache[positions, None], interleaved=True)
        if not has_indexer:
            return None, None, q_rope
        destination = destination_of(pending.attention, positions)
        return *layers[pending.attention].encode(index_q, pending.key, index_weights, destination), q_rope

    def warm_up(attention: Any, rows_per_request: range) -> None:
        """vLLM's projections come in bf16, which makes other variants than our front's."""
        layer, cache = layers[attention], pages_of(attention.indexer.k_cache.kv_cache)
        for tokens in (1, FEW_TOKENS + 1):
            both = cache.new_zeros(tokens, HEAD_DIM + layer.spec.heads, dtype=torch.bfloat16)
            q = both.new_zeros(tokens, layer.spec.heads, HEAD_DIM)
            layer.encode(q, both[:, :HEAD_DIM], both[:, HEAD_DIM:], nowhere(tokens, cache))

    before_capture(context, DeepseekV32Attention, warm_up)


def declare(context: PatchContext, mode: Mode, layers: Layers[DSALayer]) -> None:
    # This backend's metadata and cache layout need nothing of FlashAttention.
    context.wrap(f"{FLASH_ATTENTION}Backend.supports_compute_capability")(accept)
    context.wrap(f"{FLASH_ATTENTION_MODULE}:flash_attn_supports_mla")(accept)
    context.wrap(f"{FLASH_ATTENTION}Impl.__init__")(_attend_sparsely)
    declare_kernels(context, mode)

    # The indexer's op refuses to be built without DeepGEMM. Its metadata calls DeepGEMM wherever it imports.
    context.wrap(f"{SCORING_MODULE}:has_deep_gemm")(accept)
    context.wrap(f"{MLA_BACKENDS}.indexer:has_deep_gemm")(lambda call: False)
    # This would compile an FP8 kernel that only stock's scorer uses.
    context.wrap(f"{SEQUENCE_PACKER}.register_warmup")(lambda call: None)
    _encode_vllms_projections(context, layers)
