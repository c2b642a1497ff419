"""QSA's scoring and selection. SGLang's own code then expands the groups to tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices
from sglang.srt.layers.attention.qsa.metadata import build_qsa_row_ranges, compressed_decode_view
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.patches.common import self_check
from indexfuse.patches.common.choice import scores_too
from indexfuse.patches.common.qsa import topk_groups, warm_up_groups
from indexfuse.patches.common.warm_up import warm_up_selector
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.qsa_indexer import INDEXER, MODULE
from indexfuse.patches.sglang.start import (
    refuse_other_modes,
    tokens_per_decode_request,
    warm_up_indexer,
    write_keys,
)

PREFILL_INPUTS = "sglang.srt.layers.attention.qsa.metadata:QSAIndexerMetadata.get_prefill_mqa_inputs"


@dataclass(frozen=True)
class PagedKeys:
    """In the place of the keys that SGLang gathers for a prefill."""

    cache: torch.Tensor
    block_table: torch.Tensor
    requests: torch.Tensor


def cache_of(pool: Any, layer_id: int) -> torch.Tensor:
    keys: torch.Tensor = pool.get_qsa_compressed_k_buffer(layer_id)
    return keys.view(-1, pool.qsa_compressed_page_size, *keys.shape[1:])


def declare(context: PatchContext) -> None:
    refuse_other_modes(context, {})
    scores = scores_too(context)
    self_check.declare(context, write_keys, scores=scores)
    if scores:
        _replace_scoring(context)
        warm_up_indexer(context, QSAIndexer, _warm_up)
    else:
        _replace_selection(context)
        warm_up_indexer(context, QSAIndexer, _warm_up_selector)


def _warm_up(runner: Any, indexer: Any) -> None:
    cache = cache_of(runner.token_to_kv_pool, indexer.layer_id)
    warm_up_groups(indexer.index_n_heads, indexer.block_topk, cache, tokens_per_decode_request())


def _warm_up_selector(runner: Any, indexer: Any) -> None:
    warm_up_selector(indexer.block_topk, cache_of(runner.token_to_kv_pool, indexer.layer_id).device)


def _replace_selection(context: PatchContext) -> None:
    @context.replace(f"{MODULE}:qsa_fast_topk")
    def select_ranges(
        call: Call, logits: torch.Tensor, row_starts: torch.Tensor, row_ends: torch.Tensor, topk: int
    ) -> torch.Tensor:
        return select_topk(logits, (row_ends - row_starts).int(), topk, starts=row_starts.int())

    @context.replace(releases.QSA_DECODE_TOP_K)
    def select(
        call: Call, score: torch.Tensor, lengths: torch.Tensor, topk: int, row_starts: torch.Tensor | None
    ) -> torch.Tensor:
        return select_topk(score, lengths, topk, starts=row_starts)


def _tokens(indexer: Any, groups: torch.Tensor, positions: torch.Tensor, lengths: torch.Tensor) -> Any:
    return expand_qsa_block_indices(groups, positions, lengths, GROUP_SIZE, indexer.token_topk)


def _replace_scoring(context: PatchContext) -> None:
    scratch_bytes = context.settings.scratch_bytes

    @context.replace(f"{INDEXER}.select_decode_tokens", ignores=["max_model_len"])
    def select_decode(
        call: Call,
        self: Any,
        q: torch.Tensor,
        compressed_cache: torch.Tensor,
        compressed_page_table: torch.Tensor,
        compressed_lengths: torch.Tensor,
        query_positions: torch.Tensor,
        sequence_lengths: torch.Tensor,
        defer_expansion: bool = False,
        rows_per_request: int = 1,
    ) -> Any:
        # The queries come padded with heads of zeros, and the table has a row for each draft token.
        groups = topk_groups(
            q[:, : self.index_n_heads],
            compressed_cache,
            compressed_page_table[rows_per_request - 1 :: rows_per_request].int(),
            compressed_lengths.int(),
            self.block_topk,
            rows_per_request=rows_per_request,
            scratch_bytes=scratch_bytes,
        )
        return groups if defer_expansion else _tokens(self, groups, query_positions, sequence_lengths)

    @context.replace(PREFILL_INPUTS)
    def leave_keys_in_place(
        call: Call,
        self: Any,
        layer_id: int,
        positions: torch.Tensor,
        query_sequence_ids: torch.Tensor | None = None,
    ) -> tuple[PagedKeys, torch.Tensor, torch.Tensor, torch.Tensor]:
        requests = self.token_to_batch_idx if query_sequence_ids is None else query_sequence_ids
        cache, lengths = cache_of(self.token_to_kv_pool, layer_id), self.get_seqlens_int32()
        table, _ = compressed_decode_view(
            compressed_page_size=cache.shape[1],
            compress_ratio=GROUP_SIZE,
            sequence_lengths=lengths,
            token_slot_table=self.token_slot_table,
        )
        starts, ends, _ = build_qsa_row_ranges(lengths, positions[: len(requests)], requests, GROUP_SIZE)
        return PagedKeys(cache, table, requests.int()), starts, ends, lengths

    @context.replace(f"{INDEXER}.select_prefill_tokens", ignores=["max_row_keys"])
    def select_prefill(
        call: Call,
        self: Any,
        q: torch.Tensor,
        compressed_keys: PagedKeys,
        row_starts: torch.Tensor,
        row_ends: torch.Tensor,
        query_positions: torch.Tensor,
        sequence_lengths_for_rows: torch.Tensor,
        defer_expansion: bool = False,
    ) -> Any:
        keys = compressed_keys
        inputs = (q, keys.cache, keys.block_table, row_ends - row_starts, self.block_topk)
        groups = topk_groups(*inputs, requests=keys.requests, scratch_bytes=scratch_bytes)
        return groups if defer_expansion else _tokens(self, groups, query_positions, sequence_lengths_for_rows)
