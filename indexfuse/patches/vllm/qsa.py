"""QSA's scoring and selection. vLLM's one front kernel also serves attention, and stays.

vLLM turns the selected groups into tokens, from 0.36 on inside its attention.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context

# Its own module and this one import each other, which works only from this side.
from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpQSAAttention

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.step import Step, shared_step
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.kernels.select.paged import SMALL_SCRATCH_BYTES
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.warm_up import warm_up
from indexfuse.patches.vllm.start import before_capture, shared_setup
from indexfuse.patches.vllm.targets import QSA_DECODE, QSA_OPS, QSA_PACKAGE

# The width of `block_indices` is k, and the others only tune stock's kernels.
_UNUSED_PARAMETERS = ("token_topk", "compress_ratio", "topk_backend", "max_query_len", "topk_workspace")


def setup_of(context: PatchContext) -> Setup:
    # vLLM's memory profiling stays, and reserves at least its own prefill budget.
    reserved = max(envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB << 20, SMALL_SCRATCH_BYTES)
    return shared_setup(context, QSA_PACKAGE, {}, reserved_bytes=reserved)


def _replace_scoring(context: PatchContext, layer: LayerIndexer) -> None:
    def select(
        q: torch.Tensor,
        k_cache: torch.Tensor,
        out: torch.Tensor,
        *metadata: torch.Tensor,
        rows: Callable[[], Rows],
    ) -> None:
        # These functions get only slices of the metadata, new ones in each layer, and a layer's cache.
        which = tuple(tensor.data_ptr() for tensor in metadata)
        step = shared_step(get_forward_context(), k_cache.data_ptr(), lambda: Step(rows()), which)
        layer.select(step, q, None, k_cache.squeeze(2), out)

    @context.replace(QSA_DECODE, ignores=_UNUSED_PARAMETERS)
    def select_decode(
        call: Call, q: torch.Tensor, k_cache: torch.Tensor, page_table: torch.Tensor,
        visible_blocks: torch.Tensor, decode_query_len: int, block_indices: torch.Tensor,
    ) -> None:  # fmt: skip
        def rows() -> Rows:
            return Rows(page_table, visible_blocks, rows_per_request=decode_query_len)

        select(q, k_cache, block_indices, page_table, visible_blocks, rows=rows)

    @context.replace(f"{QSA_OPS}:qsa_select_paged_prefill", ignores=_UNUSED_PARAMETERS)
    def select_prefill(
        call: Call, q: torch.Tensor, k_cache: torch.Tensor, page_table: torch.Tensor,
        query_start_loc: torch.Tensor, visible_blocks: torch.Tensor, block_indices: torch.Tensor,
        max_seq_len: int,
    ) -> None:  # fmt: skip
        def rows() -> Rows:
            # The offsets count the decode rows that come first.
            tokens = torch.arange(len(q), dtype=query_start_loc.dtype, device=q.device) + query_start_loc[0]
            requests = torch.searchsorted(query_start_loc[1:], tokens, right=True, out_int32=True)
            return Rows(
                page_table[:, : max_seq_len // GROUP_SIZE // k_cache.shape[1] + 1], visible_blocks, requests
            )

        select(q, k_cache, block_indices, page_table, visible_blocks, rows=rows)


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode) -> None:
    # It has no weights of its own, so one serves every layer.
    layer = LayerIndexer(spec, mode)

    def select_alone(
        call: Call, logits: torch.Tensor, visible_blocks: torch.Tensor, block_indices: torch.Tensor
    ) -> None:
        layer.select_from_scores(ScoreRows(logits, visible_blocks), block_indices)

    def warm_up_layer(attention: Any, rows_per_request: range) -> None:
        indexer = attention.indexer
        own = LayerIndexer(
            replace(spec, heads=indexer.index_n_heads, top_k=indexer.token_topk // GROUP_SIZE), mode
        )
        warm_up(own, lambda: indexer.compressed_key_cache.kv_cache.squeeze(2), rows_per_request)

    if mode.scores:
        _replace_scoring(context, layer)
    else:
        context.replace(f"{QSA_OPS}:_topk", ignores=[*_UNUSED_PARAMETERS, "prefill"])(select_alone)
    before_capture(context, Qwen4ExpQSAAttention, warm_up_layer)
