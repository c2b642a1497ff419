"""Scoring and selection, driven by SGLang's own attention metadata."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.mode import Front
from indexfuse.indexer.sharding.shards import shards_of
from indexfuse.indexer.step import Step, shared_step
from indexfuse.kernels.common.layout import pages_for
from indexfuse.kernels.common.rows import Rows
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.sglang.dsa.front import cache_of, destination_of
from indexfuse.patches.sglang.start import free_multiprocessors
from indexfuse.patches.sglang.targets import DSA_INDEXER, DSA_METADATA

_METADATA_NAMES = (
    "force_unfused_topk",
    "get_dsa_extend_len_cpu",
    "get_indexer_seq_len_cpu",
    "get_page_table_64",
    "get_seqlens_expanded",
    "get_seqlens_int32",
    "get_token_to_batch_idx",
)


def translate(forward_batch: Any, metadata: Any, fused: bool, receives: bool) -> Step:
    attention, kind = metadata.attn_metadata, forward_batch.forward_mode
    count = sum(metadata.get_dsa_extend_len_cpu())
    requests, drafts, columns = None, 1, slice(None)
    if kind.is_extend_without_speculative():
        requests = metadata.get_token_to_batch_idx()[:count]
        columns = slice(pages_for(max(metadata.get_indexer_seq_len_cpu().tolist(), default=0)))
    elif kind.is_target_verify() and count:
        # The table repeats a request's row for each draft token. One copy lets them share reads.
        drafts = count // len(metadata.get_seqlens_int32())
    mapped = envs.SGLANG_DSA_FUSE_TOPK.get() and not metadata.force_unfused_topk
    to_slots = metadata.topk_transform_method == TopkTransformMethod.PAGED
    rows = Rows(
        block_table=metadata.get_page_table_64()[::drafts, columns],
        lengths=metadata.get_seqlens_expanded()[:count],
        requests=requests,
        rows_per_request=drafts,
        slot_table=attention.real_page_table[::drafts, columns] if mapped and to_slots else None,
        offsets=attention.topk_indices_offset[:count] if mapped and not to_slots else None,
        settled=fused and requests is None,
    )
    # A pipeline's receive holds a multiprocessor.
    return Step(rows, shards=shards_of(attention), multiprocessors=free_multiprocessors(reserved=receives))


def step_of(indexer: Any, layer: Any, batch: Any, metadata: Any) -> Step:
    facts = (layer.mode.front is Front.FUSED, indexer.logits_with_pp_recv)
    # SGLang wraps the one `attn_metadata` anew for each layer.
    return shared_step(metadata.attn_metadata, layer, lambda: translate(batch, metadata, *facts))


def declare(context: PatchContext, layers: Layers[Any]) -> None:
    context.require(*(f"{DSA_METADATA}.{name}" for name in _METADATA_NAMES))

    @context.replace(f"{DSA_INDEXER}._get_topk_paged")
    @context.replace(f"{DSA_INDEXER}._get_topk_ragged", ignores=["x", "enable_dual_stream"])
    def score_and_select(
        call: Call, self: Any, forward_batch: Any, layer_id: int, q_fp8: torch.Tensor, weights: torch.Tensor,
        metadata: Any, topk_result: torch.Tensor | None = None,
    ) -> Any:  # fmt: skip
        if (layer := layers[self]) is None:
            return call()
        step, cache = step_of(self, layer, forward_batch, metadata), cache_of(layer_id)
        return layer.select(step, q_fp8, weights.flatten(1), cache, topk_result, fill=topk_result is None)

    @context.replace(f"{DSA_INDEXER}._forward_cuda_k_only", ignores=["act_quant"])
    def write_keys_and_select_all(
        call: Call, self: Any, x: torch.Tensor, positions: torch.Tensor, forward_batch: Any, layer_id: int,
        metadata: Any, return_indices: bool, num_tokens: int | None, topk_result: torch.Tensor | None,
    ) -> Any:  # fmt: skip
        if (layer := layers[self]) is None:
            return call()
        if layer.mode.front is Front.FUSED:
            layer.write_keys(x, destination_of(forward_batch, layer_id, positions, len(x), num_tokens))
        else:
            call(return_indices=False)
        if not return_indices:
            return None
        step, rows = step_of(self, layer, forward_batch, metadata), len(metadata.get_seqlens_expanded())
        indices = layer.select_all(step, rows, cache_of(layer_id), topk_result)
        return indices if topk_result is None else None
