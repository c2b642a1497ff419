"""What `indexfuse verify` copies out of a QSA layer."""

from typing import Any

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.grouped import qsa_weights
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.vllm.harness.probe import LayerTap, Step
from indexfuse.patches.vllm.qsa_indexer import OPS

PACKAGE = "vllm.models.qwen4_exp.nvidia"


def watch(context: PatchContext, tap: LayerTap) -> None:
    queries: list[torch.Tensor] = []

    @context.wrap(f"{PACKAGE}.model:Qwen4ExpQSAAttention.forward")
    def copy_inputs_and_indices(
        call: Call, self: Any, positions: torch.Tensor, hidden_states: torch.Tensor
    ) -> Any:
        tap.keep_from(self.layer_name, self, hidden=hidden_states, rope_positions=positions)
        output = call()
        # The last column counts the others.
        tap.keep_from(self.layer_name, indices=self.topk_indices_buffer[: len(hidden_states), :-1])
        return output

    @context.wrap(f"{PACKAGE}.qsa_indexer:QSAIndexer.forward")
    def copy_queries(call: Call, self: Any) -> Any:
        queries.clear()
        output = call()
        if queries:
            tap.keep_from(self.prefix, q=torch.cat(queries))
        return output

    @context.wrap(f"{OPS}:qsa_select_paged_decode")
    @context.wrap(f"{OPS}:qsa_select_paged_prefill")
    def collect_queries(call: Call, q: torch.Tensor) -> Any:
        queries.append(q)
        return call()


def describe(step: Step, layer: int, attention: Any, copies: Copies) -> LayerStep:
    live, keys = step.live(copies), attention.indexer.compressed_key_cache

    def recompute() -> torch.Tensor:
        with step.eagerly(len(copies.tensors["hidden"]), attention.topk_indices_buffer) as picked:
            attention(copies.tensors["rope_positions"], copies.tensors["hidden"])
        return picked[:, :-1]

    return LayerStep(
        layer=layer,
        hidden=live["hidden"],
        q_latent=None,
        positions=step.positions,
        requests=step.requests,
        block_table=step.block_table(keys),
        cache=keys.kv_cache.squeeze(2),
        queries=(live["q"], qsa_weights(live["q"])),
        picked=live["indices"],
        # A prefill's indexer runs outside its graph, and overwrites state that a second run would need.
        recompute=recompute if copies.replayed and step.kind in ("decode", "drafts") else None,
    )
