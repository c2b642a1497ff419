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
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.sglang.dsa.patch import INDEXER
from indexfuse.patches.sglang.harness.probe import LayerTap, Step, positions_of_slots

WATCHED = Indexer


def watch(context: PatchContext, tap: LayerTap) -> None:
    @context.wrap(f"{INDEXER}.forward_cuda")
    def copy_inputs_and_indices(
        call: Call, self: Any, x: torch.Tensor, q_lora: torch.Tensor, positions: torch.Tensor
    ) -> Any:
        tap.keep_from(self, x=x, q_lora=q_lora, positions=positions)
        indices = call()
        tap.keep_from(self, indices=indices)
        return indices

    @context.wrap(f"{INDEXER}._get_topk_paged")
    @context.wrap(f"{INDEXER}._get_topk_ragged")
    def copy_queries(call: Call, self: Any, q_fp8: torch.Tensor, weights: torch.Tensor) -> Any:
        tap.keep_from(self, q_fp8=q_fp8, weights=weights)
        return call()


def describe(step: Step, indexer: Any, copies: Copies) -> LayerStep:
    live, tensors = step.live(copies), copies.tensors

    def recompute() -> torch.Tensor | None:
        # The copies keep the graph's padding, whose keys go to the reserved slot 0.
        batch = copy.copy(step.batch)
        slots = batch.out_cache_loc[: len(step.requests)]
        batch.out_cache_loc = F.pad(slots, (0, len(tensors["x"]) - len(slots)))
        inputs = {name: tensors[name] for name in ("x", "q_lora", "positions")}
        with forward_context(ForwardContext(attn_backend=step.runner.attn_backend)):
            indices = indexer.forward_cuda(
                **inputs, forward_batch=batch, layer_id=indexer.layer_id, return_indices="indices" in tensors
            )
        return _as_positions(step, indexer, indices)

    return LayerStep(
        layer=indexer.layer_id,
        hidden=live["x"],
        q_latent=live["q_lora"],
        positions=live["positions"],
        requests=step.requests,
        block_table=step.block_table(PAGE_SIZE),
        cache=step.runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id),
        queries=(live["q_fp8"], live["weights"].flatten(1)) if "q_fp8" in live else None,
        picked=_as_positions(step, indexer, live.get("indices")),
        recompute=recompute if copies.replayed else None,
    )


def _as_positions(step: Step, indexer: Any, indices: torch.Tensor | None) -> torch.Tensor | None:
    if indices is None:
        return None
    indices = indices[: len(step.requests)].long()
    metadata = step.runner.attn_backend.get_indexer_metadata(indexer.layer_id, step.batch)
    if metadata.force_unfused_topk or not envs.SGLANG_DSA_FUSE_TOPK.get():
        return indices
    if metadata.topk_transform_method == TopkTransformMethod.RAGGED:
        starts = step.batch.seq_lens.cumsum(0) - step.batch.seq_lens
        return torch.where(indices < 0, indices, indices - starts[step.requests, None])
    return positions_of_slots(indices, step.block_table(PAGE_SIZE), step.requests)
