"""What `indexfuse verify` copies out of a QSA layer."""

from typing import Any

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.qsa import qsa_weights
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.vllm.harness.probe import Batch, LayerTap
from indexfuse.patches.vllm.releases import QSA_PICKED_COLUMNS
from indexfuse.patches.vllm.targets import QSA_INDEXER, QSA_OPS, QSA_PACKAGE


def watch(context: PatchContext, tap: LayerTap) -> None:
    queries: list[torch.Tensor] = []

    @context.wrap(f"{QSA_PACKAGE}.model:Qwen4ExpQSAAttention.forward")
    def copy_inputs_and_indices(
        call: Call, self: Any, positions: torch.Tensor, hidden_states: torch.Tensor
    ) -> Any:
        tap.keep_from(self.layer_name, self, hidden=hidden_states, rope_positions=positions)
        output = call()
        tap.keep_from(
            self.layer_name, indices=self.topk_indices_buffer[: len(hidden_states), QSA_PICKED_COLUMNS]
        )
        return output

    @context.wrap(f"{QSA_INDEXER}.forward")
    def copy_queries(call: Call, self: Any) -> Any:
        queries.clear()
        output = call()
        if queries:
            tap.keep_from(self.prefix, q=torch.cat(queries))
        return output

    @context.wrap(f"{QSA_OPS}:qsa_select_paged_decode")
    @context.wrap(f"{QSA_OPS}:qsa_select_paged_prefill")
    def collect_queries(call: Call, q: torch.Tensor) -> Any:
        queries.append(q)
        return call()


def describe(batch: Batch, layer: int, attention: Any, copies: Copies) -> LayerStep:
    live, keys = batch.live(copies), attention.indexer.compressed_key_cache

    def recompute() -> torch.Tensor:
        with batch.eagerly(len(copies.tensors["hidden"]), attention.topk_indices_buffer) as picked:
            attention(copies.tensors["rope_positions"], copies.tensors["hidden"])
        return picked[:, QSA_PICKED_COLUMNS]

    return LayerStep(
        layer=layer,
        hidden=live["hidden"],
        q_latent=None,
        positions=batch.positions,
        requests=batch.requests,
        block_table=batch.block_table(keys),
        cache=keys.kv_cache.squeeze(2),
        queries=(live["q"], qsa_weights(live["q"])),
        picked=live["indices"],
        # A prefill's indexer runs outside its graph, and overwrites state that a second run would need.
        recompute=recompute if copies.replayed and batch.kind in ("decode", "drafts") else None,
    )
