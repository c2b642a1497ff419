"""What `indexfuse verify` copies out of a DSA layer."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.harness.probe import Batch, LayerTap
from indexfuse.patches.vllm.steps import pages_of
from indexfuse.patches.vllm.targets import DSA_ATTENTION, DSA_MODULE


def watch(context: PatchContext, tap: LayerTap) -> None:
    @context.wrap(f"{DSA_ATTENTION}.forward")
    def copy_inputs_and_indices(
        call: Call, self: Any, positions: torch.Tensor, hidden_states: torch.Tensor
    ) -> Any:
        if self.indexer is None:
            return call()
        tap.keep_from(self.layer_name, self, hidden=hidden_states, positions=positions)
        output = call()
        tap.keep_from(self.layer_name, indices=self.topk_indices_buffer[: len(positions)])
        return output

    @context.wrap(f"{DSA_MODULE}:sparse_attn_indexer")
    def copy_queries(
        call: Call,
        hidden_states: torch.Tensor,
        k_cache_prefix: str,
        q_quant: torch.Tensor,
        weights: torch.Tensor,
    ) -> Any:
        tap.keep_from(k_cache_prefix, q_latent=hidden_states, q_fp8=q_quant, weights=weights)
        return call()


def describe(batch: Batch, layer: int, attention: Any, copies: Copies) -> LayerStep:
    live, k_cache = batch.live(copies), attention.indexer.k_cache
    dense = releases.skips_scoring(
        batch.metadata.get(attention._dense_mha_metadata_layer_name), CUDAGraphMode.NONE
    )

    def recompute() -> torch.Tensor | None:
        with batch.eagerly(len(copies.tensors["hidden"]), attention.topk_indices_buffer) as picked:
            attention(copies.tensors["positions"], copies.tensors["hidden"])
        return None if dense else picked

    return LayerStep(
        layer=layer,
        hidden=live["hidden"],
        q_latent=live["q_latent"],
        positions=live["positions"],
        requests=batch.requests,
        block_table=batch.block_table(k_cache),
        cache=pages_of(k_cache.kv_cache),
        queries=(live["q_fp8"], live["weights"]),
        picked=None if dense else live["indices"],
        recompute=recompute if copies.replayed else None,
    )
