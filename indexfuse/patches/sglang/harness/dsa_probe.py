"""What `indexfuse verify` copies out of a DSA layer."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.sharding.shards import shards_of
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.sglang.harness.probe import Batch, LayerTap, positions_of_slots
from indexfuse.patches.sglang.targets import DSA_INDEXER

WATCHED = Indexer


def watch(context: PatchContext, tap: LayerTap) -> None:
    @context.wrap(f"{DSA_INDEXER}.forward_cuda")
    def copy_inputs_and_indices(
        call: Call, self: Any, x: torch.Tensor, q_lora: torch.Tensor, positions: torch.Tensor
    ) -> Any:
        tap.keep_from(self, x=x, q_lora=q_lora, positions=positions)
        indices = call()
        tap.keep_from(self, indices=indices)
        return indices

    @context.wrap(f"{DSA_INDEXER}._get_topk_paged")
    @context.wrap(f"{DSA_INDEXER}._get_topk_ragged")
    def copy_queries(call: Call, self: Any, q_fp8: torch.Tensor, weights: torch.Tensor) -> Any:
        tap.keep_from(self, q_fp8=q_fp8, weights=weights)
        return call()


def describe(batch: Batch, indexer: Any, copies: Copies) -> LayerStep:
    live, tensors = batch.live(copies), copies.tensors

    def recompute() -> torch.Tensor | None:
        # The copies keep the graph's padding, whose keys go to the reserved slot 0.
        padded = copy.copy(batch.inputs)
        slots = padded.out_cache_loc[: len(batch.requests)]
        padded.out_cache_loc = F.pad(slots, (0, len(tensors["x"]) - len(slots)))
        if batch.kind == "prefill" and "q_fp8" in tensors and indexer._should_skip_logits_computation(padded):
            # Without these lengths SGLang makes queries for short rows too, as a captured front does.
            padded.seq_lens_cpu = None
        inputs = {name: tensors[name] for name in ("x", "q_lora", "positions")}
        with forward_context(ForwardContext(attn_backend=batch.runner.attn_backend)):
            indices = indexer.forward_cuda(
                **inputs, forward_batch=padded, layer_id=indexer.layer_id, return_indices="indices" in tensors
            )
        return _as_positions(batch, indexer, indices)

    return LayerStep(
        layer=indexer.layer_id,
        hidden=live["x"],
        q_latent=live["q_lora"],
        positions=live["positions"],
        requests=batch.requests,
        block_table=batch.block_table(PAGE_SIZE),
        cache=batch.runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id),
        queries=(live["q_fp8"], live["weights"].flatten(1)) if "q_fp8" in live else None,
        picked=_as_positions(batch, indexer, live.get("indices")),
        recompute=recompute if copies.replayed else None,
    )


def _as_positions(batch: Batch, indexer: Any, indices: torch.Tensor | None) -> torch.Tensor | None:
    if indices is None:
        return None
    if (shards := shards_of(batch.runner.attn_backend.forward_metadata)) and not shards.gathers:
        shards.gather(indices := indices.clone())
    indices = indices[: len(batch.requests)].long()
    metadata = batch.runner.attn_backend.get_indexer_metadata(indexer.layer_id, batch.inputs)
    if metadata.force_unfused_topk or not envs.SGLANG_DSA_FUSE_TOPK.get():
        return indices
    if metadata.topk_transform_method == TopkTransformMethod.RAGGED:
        starts = batch.inputs.seq_lens.cumsum(0) - batch.inputs.seq_lens
        return torch.where(indices < 0, indices, indices - starts[batch.requests, None])
    return positions_of_slots(indices, batch.block_table(PAGE_SIZE), batch.requests)
