"""Hidden states to FP8 queries and cached keys.

vLLM's own front shares two kernels with MLA. A layer that reuses an earlier selection runs them
without their indexer half, so each layer poses as one until it is about to select.
"""

import threading
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer
from indexfuse.kernels.common.layout import PAGE_BYTES
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.vllm.steps import pages_of
from indexfuse.patches.vllm.targets import DSA_ATTENTION


def destination_of(attention: Any, positions: torch.Tensor) -> Destination:
    """A profiling run has no slots and no cache, and writes nothing."""
    forward, k_cache = get_forward_context(), attention.indexer.k_cache
    slots = forward.slot_mapping.get(k_cache.prefix)
    if forward.attn_metadata is None or slots is None:
        return Destination(
            positions, torch.full_like(positions, -1), positions.new_empty(1, PAGE_BYTES, dtype=torch.uint8)
        )
    return Destination(positions, slots[: positions.shape[0]], pages_of(k_cache.kv_cache))


def declare(context: PatchContext, layers: Layers[DSALayer]) -> None:
    # Micro-batches run the same layers in two threads.
    pending = threading.local()

    @context.wrap(f"{DSA_ATTENTION}.forward")
    def leave_out_the_stock_front(
        call: Call, self: Any, positions: torch.Tensor, hidden_states: torch.Tensor
    ) -> Any:
        # Large tensor-parallel steps shard the hidden states, and vLLM's front gathers its projections.
        if self.indexer is None or self.skip_topk or len(hidden_states) != len(positions) or not layers[self]:
            return call()
        pending.hidden, self.skip_topk = hidden_states, True
        try:
            return call()
        finally:
            pending.hidden, self.skip_topk = None, False

    @context.wrap(f"{DSA_ATTENTION}._sparse_indexer_and_attn")
    def run_our_front(
        call: Call, self: Any, positions: torch.Tensor, q_c: torch.Tensor, index_q_fp8: Any,
        index_weights_out: Any,
    ) -> Any:  # fmt: skip
        hidden = getattr(pending, "hidden", None)
        if hidden is None:
            return call()
        self.skip_topk = False
        q_fp8, weights = layers[self].prepare(hidden, q_c, destination_of(self, positions))
        return call(index_q_fp8=q_fp8, index_weights_out=weights)
