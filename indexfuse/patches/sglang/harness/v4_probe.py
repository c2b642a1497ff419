"""What `indexfuse verify` copies out of a V4 layer."""

from typing import Any
from unittest import mock

import torch
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import GROUP_SIZE, PAGE_SIZE
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.sglang.harness.probe import Batch, LayerTap, positions_of_slots
from indexfuse.patches.sglang.targets import V4_MODULE

WATCHED = C4Indexer


def _selected_slots(backend: Any) -> torch.Tensor:
    slots: torch.Tensor = backend.forward_metadata.core_metadata.c4_sparse_page_indices
    return slots


def watch(context: PatchContext, tap: LayerTap) -> None:
    @context.wrap(f"{V4_MODULE}:C4Indexer.forward")
    def copy_inputs_and_indices(
        call: Call, self: Any, x: torch.Tensor, q_lora: torch.Tensor, attn_backend: Any
    ) -> None:
        call()
        tap.keep_from(self, x=x, q_lora=q_lora, indices=_selected_slots(attn_backend))

    @context.wrap(f"{V4_MODULE}:C4Indexer.compute_q")
    def copy_queries(call: Call, self: Any) -> Any:
        q_fp8, weights = call()
        tap.keep_from(self, q_fp8=q_fp8, weights=weights)
        return q_fp8, weights


def describe(batch: Batch, indexer: Any, copies: Copies) -> LayerStep:
    live, backend, table = (
        batch.live(copies),
        batch.runner.attn_backend,
        batch.block_table(GROUP_SIZE * PAGE_SIZE),
    )

    def as_positions(slots: torch.Tensor) -> torch.Tensor:
        return positions_of_slots(slots[: len(batch.requests)].long(), table, batch.requests)

    def recompute() -> torch.Tensor:
        # A graph builds its metadata inside itself, so the eager run needs its own, with the same scorer.
        replayed = backend.forward_metadata
        backend.init_forward_metadata(batch.inputs)
        backend.forward_metadata.indexer_metadata.use_prefill_cuda_graph = True
        # That metadata has no padding, and other row counts would round the GEMMs differently. The keys
        # stay too, because a step overwrites the state that its first groups were pooled from.
        with mock.patch.object(indexer, "compute_q", return_value=(live["q_fp8"], live["weights"])):
            indexer(live["x"], live["q_lora"], batch.inputs, backend, skip_compressor=True)
        slots, backend.forward_metadata = _selected_slots(backend), replayed
        return as_positions(slots)

    return LayerStep(
        layer=indexer.layer_id,
        hidden=live["x"],
        q_latent=live["q_lora"],
        positions=batch.inputs.positions[: len(batch.requests)],
        requests=batch.requests,
        block_table=table,
        cache=batch.runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id),
        queries=(live["q_fp8"], live["weights"].flatten(1)),
        picked=as_positions(live["indices"]),
        recompute=recompute if copies.replayed else None,
    )
