"""What `indexfuse verify` copies out of a QSA layer."""

from typing import Any

import torch
from sglang.srt.layers.attention.qsa.glue import get_qsa_indexer_metadata
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.qsa import qsa_weights
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.sglang.harness.probe import Batch, LayerTap
from indexfuse.patches.sglang.qsa import cache_of
from indexfuse.patches.sglang.targets import QSA_INDEXER

WATCHED = QSAIndexer


def watch(context: PatchContext, tap: LayerTap) -> None:
    @context.wrap(f"{QSA_INDEXER}.forward_cuda")
    def copy_inputs_and_indices(
        call: Call, self: Any, hidden_states: torch.Tensor, positions: torch.Tensor
    ) -> Any:
        indices = call()
        tap.keep_from(self, hidden=hidden_states, rope_positions=positions, indices=indices)
        return indices

    @context.wrap(f"{QSA_INDEXER}.select_decode_tokens")
    @context.wrap(f"{QSA_INDEXER}.select_prefill_tokens")
    def copy_queries(call: Call, self: Any, q: torch.Tensor) -> Any:
        tap.keep_from(self, q=q[:, : self.index_n_heads])
        return call()


def describe(batch: Batch, indexer: Any, copies: Copies) -> LayerStep:
    live, cache = batch.live(copies), cache_of(batch.runner.token_to_kv_pool, indexer.layer_id)

    def recompute() -> torch.Tensor:
        metadata = get_qsa_indexer_metadata(batch.runner.attn_backend, indexer.layer_id, batch.inputs)
        inputs = (copies.tensors["hidden"], copies.tensors["rope_positions"])
        indices: torch.Tensor = indexer.forward_cuda(*inputs, batch.inputs, metadata)
        return indices[: len(batch.requests)]

    return LayerStep(
        layer=indexer.layer_id,
        hidden=live["hidden"],
        q_latent=None,
        positions=batch.inputs.positions[: len(batch.requests)],
        requests=batch.requests,
        block_table=batch.block_table(GROUP_SIZE * cache.shape[1]),
        cache=cache,
        queries=(live["q"], qsa_weights(live["q"])),
        picked=live["indices"],
        recompute=recompute if copies.replayed else None,
    )
