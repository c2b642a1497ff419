"""QSA's scoring and selection. vLLM then expands the groups to tokens."""

from typing import Any

import torch
from vllm import envs

# Its own module and this one import each other, which works only from this side.
from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpQSAAttention

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.kernels.select.paged import SMALL_SCRATCH_BYTES
from indexfuse.patches.common import self_check
from indexfuse.patches.common.choice import scores_too
from indexfuse.patches.common.qsa import topk_groups, warm_up_groups
from indexfuse.patches.common.warm_up import warm_up_selector
from indexfuse.patches.vllm.qsa_indexer import OPS
from indexfuse.patches.vllm.start import refuse_other_modes, warm_up_layers, write_keys

# The width of `block_indices` is k, and the others only tune stock's kernels.
_UNUSED_PARAMETERS = ("token_topk", "compress_ratio", "topk_backend", "max_query_len", "topk_workspace")


def declare(context: PatchContext) -> None:
    refuse_other_modes(context.host.engine_config, "vllm.models.qwen4_exp.nvidia")
    scores = scores_too(context)
    self_check.declare(context, write_keys, scores=scores)
    if scores:
        _replace_scoring(context)
        warm_up_layers(context, Qwen4ExpQSAAttention, _warm_up)
    else:
        _replace_selection(context)
        warm_up_layers(context, Qwen4ExpQSAAttention, _warm_up_selector)


def _warm_up(layer: Any, steps: range) -> None:
    indexer = layer.indexer
    warm_up_groups(
        indexer.index_n_heads, indexer.token_topk // GROUP_SIZE, indexer.compressed_key_cache.kv_cache, steps
    )


def _warm_up_selector(layer: Any, steps: range) -> None:
    warm_up_selector(layer.indexer.token_topk // GROUP_SIZE, layer.indexer.compressed_key_cache.kv_cache.device)


def _replace_selection(context: PatchContext) -> None:
    @context.replace(f"{OPS}:_topk", ignores=[*_UNUSED_PARAMETERS, "prefill"])
    def select(
        call: Call, logits: torch.Tensor, visible_blocks: torch.Tensor, block_indices: torch.Tensor
    ) -> None:
        select_topk(logits, visible_blocks, block_indices.shape[1], out=block_indices)


def _replace_scoring(context: PatchContext) -> None:
    # vLLM's memory profiling stays, and reserves at least its own prefill budget.
    budget = min(context.settings.scratch_bytes, envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB << 20)
    scratch_bytes = max(budget, SMALL_SCRATCH_BYTES)

    @context.replace(f"{OPS}:qsa_select_paged_decode", ignores=_UNUSED_PARAMETERS)
    def select_decode(
        call: Call,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        page_table: torch.Tensor,
        visible_blocks: torch.Tensor,
        decode_query_len: int,
        block_indices: torch.Tensor,
    ) -> None:
        inputs = (q, k_cache, page_table, visible_blocks, block_indices.shape[1])
        topk_groups(*inputs, rows_per_request=decode_query_len, out=block_indices, scratch_bytes=scratch_bytes)

    @context.replace(f"{OPS}:qsa_select_paged_prefill", ignores=_UNUSED_PARAMETERS)
    def select_prefill(
        call: Call,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        page_table: torch.Tensor,
        query_start_loc: torch.Tensor,
        visible_blocks: torch.Tensor,
        block_indices: torch.Tensor,
        max_seq_len: int,
    ) -> None:
        # The offsets count the decode rows that come first.
        rows = torch.arange(len(q), dtype=query_start_loc.dtype, device=q.device) + query_start_loc[0]
        requests = torch.searchsorted(query_start_loc[1:], rows, right=True, out_int32=True)
        table = page_table[:, : max_seq_len // GROUP_SIZE // k_cache.shape[1] + 1]
        inputs = (q, k_cache, table, visible_blocks, block_indices.shape[1])
        topk_groups(*inputs, requests=requests, out=block_indices, scratch_bytes=scratch_bytes)
