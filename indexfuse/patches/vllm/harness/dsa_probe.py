"""What `indexfuse verify` copies out of a DSA layer."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed import tensor_model_parallel_all_gather

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.common.harness.driver import Copies, LayerStep
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.harness.probe import Batch, LayerTap
from indexfuse.patches.vllm.steps import pages_of
from indexfuse.patches.vllm.targets import DSA_ATTENTION, DSA_MODULE


def _whole(rows: torch.Tensor, tokens: int, is_shard: bool = False) -> torch.Tensor:
    """Large tensor-parallel steps give each rank a padded share. Ranks gather in every step, watched or not."""
    if not is_shard and len(rows) >= tokens:
        return rows
    gathered: torch.Tensor = tensor_model_parallel_all_gather(rows.contiguous().view(torch.uint8), 0)
    return gathered.view(rows.dtype)[:tokens]


def watch(context: PatchContext, tap: LayerTap) -> None:
    step = SimpleNamespace(tokens=0)

    @context.wrap(f"{DSA_ATTENTION}.forward")
    def copy_inputs_and_indices(
        call: Call, self: Any, positions: torch.Tensor, hidden_states: torch.Tensor
    ) -> Any:
        if self.indexer is None:
            return call()
        step.tokens = len(positions)
        hidden = _whole(hidden_states, step.tokens, getattr(self, "sequence_parallel_moe", False))
        share = None if hidden is hidden_states else hidden_states
        tap.keep_from(self.layer_name, self, hidden=hidden, share=share, positions=positions)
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
        q_latent, q_fp8, gates = (_whole(each, step.tokens) for each in (hidden_states, q_quant, weights))
        tap.keep_from(k_cache_prefix, q_latent=q_latent, q_fp8=q_fp8, weights=gates)
        return call()


def _own_rows(prefill: Any, device: torch.device) -> torch.Tensor | None:
    split: Any = getattr(prefill, "shardq_split", None)
    if getattr(split, "sequence_parallel", False):
        return torch.as_tensor(split.local_token_ids, device=device).long()
    rows = None if prefill is None else releases.shard_q_rows(prefill)
    return None if rows is None else rows.long()


def describe(batch: Batch, layer: int, attention: Any, copies: Copies) -> LayerStep:
    live, k_cache = batch.live(copies), attention.indexer.k_cache
    dense = releases.skips_scoring(
        batch.metadata.get(attention._dense_mha_metadata_layer_name), CUDAGraphMode.NONE
    )
    own_rows = _own_rows(batch.metadata[k_cache.prefix].prefill, batch.positions.device)

    def in_place(picked: torch.Tensor) -> torch.Tensor | None:
        """ShardQ packs a rank's selections at the start of the buffer."""
        if dense or own_rows is None:
            return None if dense else picked
        return torch.full_like(picked, -1).index_copy_(0, own_rows, picked[: len(own_rows)])

    def recompute() -> torch.Tensor | None:
        tensors = copies.tensors
        with batch.eagerly(len(tensors["positions"]), attention.topk_indices_buffer) as picked:
            attention(tensors["positions"], tensors.get("share", tensors["hidden"]))
        return in_place(picked)

    return LayerStep(
        layer=layer,
        hidden=live["hidden"],
        q_latent=live["q_latent"],
        positions=live["positions"],
        requests=batch.requests,
        block_table=batch.block_table(k_cache),
        cache=pages_of(k_cache.kv_cache),
        queries=(live["q_fp8"], live["weights"]),
        picked=in_place(live["indices"]),
        own_rows=own_rows,
        recompute=recompute if copies.replayed else None,
    )
