"""QSA's scoring and selection. SGLang's own code then expands the groups to tokens."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices
from sglang.srt.layers.attention.qsa.metadata import build_qsa_row_ranges, compressed_decode_view
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.step import Step, shared_step
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.warm_up import warm_up
from indexfuse.patches.sglang import releases, start
from indexfuse.patches.sglang.targets import QSA_INDEXER, QSA_METADATA, QSA_MODULE


class PagedKeys(NamedTuple):
    """In the place of the keys that SGLang gathers for a prefill, and of each row's range in them."""

    cache: torch.Tensor
    step: Step


def cache_of(pool: Any, layer_id: int) -> torch.Tensor:
    keys: torch.Tensor = pool.get_qsa_compressed_k_buffer(layer_id)
    return keys.view(-1, pool.qsa_compressed_page_size, keys.shape[-1])


def translate_prefill(metadata: Any, positions: torch.Tensor, requests: torch.Tensor) -> Step:
    lengths = metadata.get_seqlens_int32()
    table, _ = compressed_decode_view(
        compressed_page_size=metadata.token_to_kv_pool.qsa_compressed_page_size,
        compress_ratio=GROUP_SIZE,
        sequence_lengths=lengths,
        token_slot_table=metadata.token_slot_table,
    )
    starts, ends, _ = build_qsa_row_ranges(lengths, positions[: len(requests)], requests, GROUP_SIZE)
    return Step(
        Rows(table, ends - starts, requests.detach().int()), multiprocessors=start.free_multiprocessors()
    )


def setup_of(context: PatchContext) -> Setup:
    return start.shared_setup(context, {})


def _replace_selection(context: PatchContext, layer: LayerIndexer) -> None:
    @context.replace(f"{QSA_MODULE}:qsa_fast_topk")
    def select_ranges(
        call: Call, logits: torch.Tensor, row_starts: torch.Tensor, row_ends: torch.Tensor, topk: int
    ) -> torch.Tensor:
        return layer.select_from_scores(
            ScoreRows(logits, row_ends.int(), row_starts.int(), lengths_are_ends=True), topk
        )

    @context.replace(releases.QSA_DECODE_TOP_K)
    def select(
        call: Call, score: torch.Tensor, lengths: torch.Tensor, topk: int, row_starts: torch.Tensor | None
    ) -> torch.Tensor:
        return layer.select_from_scores(ScoreRows(score, lengths, row_starts), topk)


def _output(indexer: Any, q: torch.Tensor) -> torch.Tensor:
    return q.new_empty(q.shape[0], indexer.block_topk, dtype=torch.int32)


def _tokens(indexer: Any, groups: torch.Tensor, positions: torch.Tensor, lengths: torch.Tensor) -> Any:
    return expand_qsa_block_indices(groups, positions, lengths, GROUP_SIZE, indexer.token_topk)


def _replace_scoring(context: PatchContext, layer: LayerIndexer) -> None:
    # SGLang's structs take no attributes, so a step stays on one of their tensors. It holds detached
    # aliases of those, or neither could be freed.
    @context.replace(f"{QSA_INDEXER}.select_decode_tokens", ignores=["max_model_len"])
    def select_decode(
        call: Call, self: Any, q: torch.Tensor, compressed_cache: torch.Tensor,
        compressed_page_table: torch.Tensor, compressed_lengths: torch.Tensor,
        query_positions: torch.Tensor, sequence_lengths: torch.Tensor,
        defer_expansion: bool = False, rows_per_request: int = 1,
    ) -> Any:  # fmt: skip
        def translate() -> Step:
            # The table has a row for each draft token.
            table = compressed_page_table[rows_per_request - 1 :: rows_per_request]
            return Step(Rows(table.int(), compressed_lengths.detach().int(), rows_per_request=rows_per_request))

        step = shared_step(compressed_lengths, self.layer_id, translate)
        # The queries come padded with heads of zeros.
        groups = layer.select(
            step, q[:, : self.index_n_heads], None, compressed_cache.squeeze(2), _output(self, q)
        )
        return groups if defer_expansion else _tokens(self, groups, query_positions, sequence_lengths)

    @context.replace(f"{QSA_METADATA}.get_prefill_mqa_inputs")
    def leave_keys_in_place(
        call: Call,
        self: Any,
        layer_id: int,
        positions: torch.Tensor,
        query_sequence_ids: torch.Tensor | None = None,
    ) -> tuple[PagedKeys, None, None, torch.Tensor]:
        requests = self.token_to_batch_idx if query_sequence_ids is None else query_sequence_ids
        translate = functools.partial(translate_prefill, self, positions, requests)
        step = shared_step(self.token_to_batch_idx, layer_id, translate, len(requests))
        return PagedKeys(cache_of(self.token_to_kv_pool, layer_id), step), None, None, self.get_seqlens_int32()

    @context.replace(f"{QSA_INDEXER}.select_prefill_tokens", ignores=["row_starts", "row_ends", "max_row_keys"])
    def select_prefill(
        call: Call, self: Any, q: torch.Tensor, compressed_keys: PagedKeys, query_positions: torch.Tensor,
        sequence_lengths_for_rows: torch.Tensor, defer_expansion: bool = False,
    ) -> Any:  # fmt: skip
        groups = layer.select(compressed_keys.step, q, None, compressed_keys.cache, _output(self, q))
        return groups if defer_expansion else _tokens(self, groups, query_positions, sequence_lengths_for_rows)


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode) -> None:
    # It has no weights of its own, so one serves every layer.
    layer = LayerIndexer(spec, mode)

    def warm_up_layer(runner: Any, indexer: Any) -> None:
        own = LayerIndexer(replace(spec, heads=indexer.index_n_heads, top_k=indexer.block_topk), mode)
        warm_up(
            own, lambda: cache_of(runner.token_to_kv_pool, indexer.layer_id), start.tokens_per_decode_request()
        )

    (_replace_scoring if mode.scores else _replace_selection)(context, layer)
    start.before_capture(context, QSAIndexer, warm_up_layer)
