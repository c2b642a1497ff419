"""Hidden states to FP8 queries and cached keys.

vLLM's own front shares two kernels with MLA. A layer that reuses an earlier selection runs them
without their indexer half, so each layer poses as one until it is about to select.
"""

import threading
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.dsa_front import Front, linear_fp32
from indexfuse.kernels.common.layout import PAGE_BYTES, Encoding
from indexfuse.kernels.front.project_keys import project_keys
from indexfuse.patches.common.linear import matrix_of
from indexfuse.patches.vllm.dsa.choice import Path, Plan
from indexfuse.patches.vllm.dsa.patch import ATTENTION
from indexfuse.patches.vllm.steps import pages_of


def encoding_of(rope_dim: int, interleaved: bool, norm_eps: float, *, hadamard: bool = False) -> Encoding:
    return Encoding(
        rope_dim=rope_dim,
        rope_interleaved=interleaved,
        norm_eps=norm_eps,
        hadamard=hadamard,
        pow2_query_scales=True,
        pow2_key_scales=True,
    )


def front_of(plan: Plan, attention: Any) -> Front:
    indexer = attention.indexer
    return Front(
        encoding=encoding_of(
            indexer.rope_dim, attention._index_rope_interleave, indexer.k_norm.eps, hadamard=plan.hadamard
        ),
        key_gates=indexer.wk_weights_proj.weight,
        wq_b=lambda latent: indexer.wq_b(latent)[0],
        query_matrix=None if plan.invariant else matrix_of(indexer.wq_b),
        norm_weight=indexer.k_norm.weight,
        norm_bias=indexer.k_norm.bias,
        cos_sin=attention.indexer_rope_emb.cos_sin_cache,
        settled_step=True,
        linear=project_keys if plan.invariant else linear_fp32,
    )


def _destination(attention: Any, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """This step's slots and the cache. A profiling run has neither, and writes nothing."""
    step, k_cache = get_forward_context(), attention.indexer.k_cache
    slots = step.slot_mapping.get(k_cache.prefix)
    if step.attn_metadata is None or slots is None:
        return torch.full_like(positions, -1), positions.new_empty(1, PAGE_BYTES, dtype=torch.uint8)
    return slots[: len(positions)], pages_of(k_cache.kv_cache)


def declare(context: PatchContext, plan: Plan) -> None:
    if plan.path is Path.HOST:
        return
    # Micro-batches run the same layers in two threads.
    pending = threading.local()

    @context.wrap(f"{ATTENTION}.forward")
    def leave_out_the_stock_front(
        call: Call, self: Any, positions: torch.Tensor, hidden_states: torch.Tensor
    ) -> Any:
        # Large tensor-parallel steps shard the hidden states, and vLLM's front gathers its projections.
        if self.indexer is None or self.skip_topk or len(hidden_states) != len(positions):
            return call()
        pending.hidden, self.skip_topk = hidden_states, True
        try:
            return call()
        finally:
            pending.hidden, self.skip_topk = None, False

    @context.wrap(f"{ATTENTION}._sparse_indexer_and_attn")
    def run_our_front(
        call: Call,
        self: Any,
        positions: torch.Tensor,
        q_c: torch.Tensor,
        index_q_fp8: Any,
        index_weights_out: Any,
    ) -> Any:
        hidden = getattr(pending, "hidden", None)
        if hidden is None:
            return call()
        self.skip_topk = False
        front = front_of(plan, self)
        prepare = front.prepare if plan.path is Path.FUSED else front.prepare_split
        q_fp8, weights = prepare(hidden, q_c, positions, *_destination(self, positions))
        return call(index_q_fp8=q_fp8, index_weights_out=weights)
