"""What `indexfuse verify` copies out of a V4 layer."""

from typing import Any

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.vllm.harness.probe import Batch, LayerTap
from indexfuse.patches.vllm.steps import pages_of

MODULE = "vllm.models.deepseek_v4.attention"


def watch(context: PatchContext, tap: LayerTap) -> None:
    @context.wrap(f"{MODULE}:DeepseekV4Indexer.forward")
    def copy_inputs(
        call: Call, self: Any, hidden_states: torch.Tensor, qr: torch.Tensor, indexer_weights: torch.Tensor,
        positions: torch.Tensor,
    ) -> Any:  # fmt: skip
        tap.keep_from(
            self.prefix, hidden=hidden_states, q_latent=qr, gates=indexer_weights, positions=positions
        )
        return call()

    @context.wrap(f"{MODULE}:DeepseekV4Attention._sparse_indexer_and_attn")
    def copy_queries_and_indices(
        call: Call, self: Any, index_q: Any, index_weights: Any, positions: torch.Tensor
    ) -> None:
        call()
        if (indexer := self.indexer) is not None:
            indices = indexer.topk_indices_buffer[: len(positions), : indexer.topk_tokens]
            tap.keep_from(indexer.prefix, self, q_fp8=index_q, weights=index_weights, indices=indices)


def describe(batch: Batch, layer: int, attention: Any, copies: Copies) -> LayerStep:
    live, indexer, tensors = batch.live(copies), attention.indexer, copies.tensors
    scored = "q_fp8" in live
    # A shortcut that a longer step took too was frozen into a graph, and must be judged.
    shortcut = not scored and (int(batch.positions.max()) + 1) // GROUP_SIZE <= indexer.topk_tokens

    def recompute() -> torch.Tensor | None:
        # A step overwrites the state that its first groups were pooled from, so its keys stay as they are.
        inputs = (tensors["hidden"], tensors["q_latent"], None, tensors["gates"], tensors["positions"])
        with batch.eagerly(
            len(tensors["hidden"]), indexer.topk_indices_buffer[:, : indexer.topk_tokens]
        ) as picked:
            q_fp8, _, weights = indexer(*inputs, attention.indexer_rotary_emb, skip_compressor=True)
            if q_fp8 is not None:
                indexer.indexer_op(tensors["hidden"], q_fp8, None, weights)
        return None if shortcut else picked

    return LayerStep(
        layer=layer,
        hidden=live["hidden"],
        q_latent=live["q_latent"],
        positions=batch.positions,
        requests=batch.requests,
        block_table=batch.block_table(indexer.k_cache),
        cache=pages_of(indexer.k_cache.kv_cache),
        queries=(live["q_fp8"], live["weights"]) if scored else None,
        picked=None if shortcut else live["indices"],
        recompute=recompute if copies.replayed else None,
    )
