"""What else vLLM needs to serve DSA models before Hopper, where it has no DeepGEMM and no sparse backend.

Triton has no FP8 type on an A100, and refuses a kernel that so much as mentions it. So the indexer's
half of vLLM's two front kernels is ours here, even in the steps that keep vLLM's projections.
"""

import threading
from typing import Any

import torch
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_BYTES
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.prepare import FEW_TOKENS, prepare
from indexfuse.patches.vllm.dsa import attention as dsa_attention
from indexfuse.patches.vllm.dsa.front import encoding_of
from indexfuse.patches.vllm.dsa.invariant import BACKENDS
from indexfuse.patches.vllm.dsa.patch import MODULE
from indexfuse.patches.vllm.start import warm_up_layers
from indexfuse.patches.vllm.steps import pages_of

# Its metadata and its cache layout need nothing of FlashAttention.
BACKEND_MODULE = f"{BACKENDS}.flashattn_mla_sparse"

# The keys, from vLLM's first kernel to its second. Micro-batches run the same layers in two threads.
_pending = threading.local()


def _attend_sparsely(call: Call, self: Any) -> None:
    call()
    # Dense prefills need FlashAttention, and vLLM offers ShardQ only from Hopper on.
    self.supports_dense_mha_prefill = self.use_shardq = False


def _set_keys_aside(
    call: Call,
    has_indexer: bool,
    index_k: torch.Tensor,
    index_k_layer_norm_w: torch.Tensor,
    index_k_layer_norm_bias: torch.Tensor,
    index_k_layer_norm_eps: float,
    indexer_slot_mapping: torch.Tensor | None,
    indexer_k_cache: torch.Tensor | None,
) -> Any:
    if has_indexer:
        if indexer_k_cache is None or indexer_slot_mapping is None:
            # A profiling run writes nothing.
            slots = index_k.new_full((len(index_k),), -1, dtype=torch.int64)
            cache = index_k.new_empty(1, PAGE_BYTES, dtype=torch.uint8)
        else:
            slots, cache = indexer_slot_mapping[: len(index_k)], pages_of(indexer_k_cache)
        norm = {"norm_weight": index_k_layer_norm_w, "norm_bias": index_k_layer_norm_bias}
        _pending.keys = index_k_layer_norm_eps, {"key": index_k, "slots": slots, "cache": cache, **norm}
    return call(has_indexer=False)


def _prepare_queries(
    call: Call,
    positions: torch.Tensor,
    q_pe: torch.Tensor,
    q_pe_cos_sin_cache: torch.Tensor,
    index_q: torch.Tensor,
    index_q_cos_sin_cache: torch.Tensor,
    index_weights: torch.Tensor,
    has_indexer: bool,
    index_rope_interleave: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    # With a bf16 cache, this rotation is all that the kernel does for MLA.
    q_rope = reference.rope(q_pe, q_pe_cos_sin_cache[positions, None], interleaved=True)
    if not has_indexer:
        return None, None, q_rope
    (norm_eps, keys), _pending.keys = _pending.keys, None
    encoding = encoding_of(index_q_cos_sin_cache.shape[1], index_rope_interleave, norm_eps)
    q_fp8, weights = prepare(
        encoding, index_q, gates=index_weights, cos_sin=index_q_cos_sin_cache, positions=positions, **keys
    )
    return q_fp8, weights, q_rope


def _warm_up(layer: Any, steps: range) -> None:
    """vLLM's projections come in bf16, which makes other variants than our front's."""
    indexer = layer.indexer
    cache = pages_of(indexer.k_cache.kv_cache)
    for tokens in (1, FEW_TOKENS + 1):
        skipped = cache.new_full((tokens,), -1, dtype=torch.int64)
        key_and_gates = cache.new_zeros(tokens, HEAD_DIM + indexer.n_head, dtype=torch.bfloat16)
        prepare(
            encoding_of(indexer.rope_dim, layer._index_rope_interleave, indexer.k_norm.eps),
            key_and_gates.new_zeros(tokens, indexer.n_head, HEAD_DIM),
            *key_and_gates.tensor_split([HEAD_DIM], dim=1),
            norm_weight=indexer.k_norm.weight,
            norm_bias=indexer.k_norm.bias,
            cos_sin=layer.indexer_rope_emb.cos_sin_cache,
            positions=skipped,
            slots=skipped,
            cache=cache,
        )


def declare(context: PatchContext) -> None:
    context.wrap(f"{BACKEND_MODULE}:FlashAttnMLASparseBackend.supports_compute_capability")(
        dsa_attention.accept
    )
    context.wrap(f"{BACKEND_MODULE}:flash_attn_supports_mla")(dsa_attention.accept)
    context.wrap(f"{BACKEND_MODULE}:FlashAttnMLASparseImpl.__init__")(_attend_sparsely)
    dsa_attention.declare_kernels(context)

    # The indexer's op refuses to be built without DeepGEMM. Its metadata calls DeepGEMM wherever it imports.
    context.wrap("vllm.model_executor.layers.sparse_attn_indexer:has_deep_gemm")(dsa_attention.accept)
    context.wrap(f"{BACKENDS}.indexer:has_deep_gemm")(lambda call: False)
    # This would compile an FP8 kernel that only stock's scorer uses.
    context.wrap("vllm.v1.attention.ops.common:PackSeqTritonKernel.register_warmup")(lambda call: None)

    context.wrap(f"{MODULE}:fused_norm_rope")(_set_keys_aside)
    for_fp8_attention = ("ql_nope", "q_scale", "quantize_mqa")
    from_the_shapes = ("index_weights_softmax_scale", "index_weights_head_scale")
    context.replace(f"{MODULE}:fused_q", ignores=[*for_fp8_attention, *from_the_shapes])(_prepare_queries)
    warm_up_layers(context, DeepseekV32Attention, _warm_up)
