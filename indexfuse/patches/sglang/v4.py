"""V4's queries, scoring and selection. SGLang's compressor keeps writing the keys.

SGLang scores and selects inside one long method. Only its route for long prefills calls out for
each stage, so every step takes that route, and the scoring is put off until the selection.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.runtime_context import get_exec

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.sharding.shards import shards_of
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.step import Step, shared_step
from indexfuse.kernels.common.launch import Target
from indexfuse.kernels.common.layout import GROUP_SIZE, pages_for
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front.prepare import FEW_TOKENS
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.conditions import in_use
from indexfuse.patches.common.v4_queries import QueryEncoder
from indexfuse.patches.common.warm_up import POSITIONS, SLOTS, warm_up
from indexfuse.patches.sglang import releases, start
from indexfuse.patches.sglang.targets import V4_BACKEND, V4_MODULE

_SELECTORS = ("paged_v2", "paged", "pytorch_vectorized", "flashinfer_fused", "flashinfer_unfused")
# Pages always hold 64 keys, and the others only tune stock's kernels.
_UNUSED_PARAMETERS = ("page_size", "metadata", "deterministic", "trigger_at_entry")


class Route(NamedTuple):
    """In the place of SGLang's plan, whose first two fields its own code reads."""

    query_rows: int
    rows_per_chunk: None
    layer_id: int
    batch: Any
    metadata: Any


class Unscored(NamedTuple):
    """In the place of the scores."""

    q_fp8: torch.Tensor
    weights: torch.Tensor
    cache: torch.Tensor
    route: Route


def first_equal_rows(table: torch.Tensor) -> torch.Tensor:
    """The table repeats a request's row for each token. Naming one copy lets them share reads."""
    rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
    rows[1:] *= (table[1:] != table[:-1]).any(dim=1)
    return rows.cummax(0).values


def translate(route: Route, table: torch.Tensor, lengths: torch.Tensor, to_slots: bool) -> Step:
    requests, tokens = None, route.batch.seq_lens_cpu
    if route.batch.forward_mode.is_extend_without_speculative():
        if route.metadata.use_prefill_cuda_graph or tokens is None or len(tokens) > 1:
            requests = first_equal_rows(table)
        else:
            requests, table = (
                table.new_zeros(len(table)),
                table[:1, : max(pages_for(int(tokens[0]) // GROUP_SIZE), 1)],
            )
    rows = Rows(table, lengths, requests, slot_table=table if to_slots else None)
    shards = shards_of(route.metadata)
    # Data-parallel attention can pad a batch with rows that never reach the indexer.
    fits = shards is not None and shards.bounds[-1] <= len(rows)
    return Step(rows, shards=shards if fits else None, multiprocessors=start.free_multiprocessors())


def query_encoder(target: Target) -> QueryEncoder:
    """On an H200, ours is 0.3 µs slower than SGLang's for 64 tokens, and 65 µs faster for 8192."""
    return QueryEncoder(target, hadamard=True, fewest_tokens=FEW_TOKENS + 1)


def setup_of(context: PatchContext) -> Setup:
    scorers = ("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "SGLANG_OPT_USE_TILELANG_INDEXER")
    keeps_its_scorer = {
        "an FP4 index cache": get_exec().kernel.enable_deepseek_v4_fp4_indexer,
        "this release scores in one call": not releases.SCORES_V4_IN_STAGES,
        **{name: start.is_on(name) for name in scorers},
    }
    return start.shared_setup(
        context,
        keeps_its_scorer,
        chosen_top_k=in_use(start.chosen_top_k()),
        without_effect=start.tunes_top_k(),
        stock_hadamard=True,
    )


def _put_off_scoring(context: PatchContext) -> None:
    @context.replace(f"{V4_BACKEND}._get_nonpaged_indexer_plan", ignores=["self", "page_table", "c4_seq_lens"])
    def take_the_route(
        call: Call, c4_indexer: Any, forward_batch: Any, indexer_metadata: Any, query_rows: int
    ) -> Route:
        return Route(query_rows, None, c4_indexer.layer_id, forward_batch, indexer_metadata)

    @context.replace(f"{V4_BACKEND}._gather_nonpaged_index_k", ignores=["plan"])
    def leave_keys_in_place(call: Call, c4_indexer: Any, token_to_kv_pool: Any) -> torch.Tensor:
        return start.index_cache(token_to_kv_pool, c4_indexer)

    @context.replace(f"{V4_BACKEND}._nonpaged_mqa_logits", ignores=["rows"])
    def keep_inputs(
        call: Call, q_indexer: torch.Tensor, weights: torch.Tensor, kv: torch.Tensor, plan: Route
    ) -> Unscored:
        return Unscored(q_indexer, weights, kv, plan)


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode) -> None:
    # It has no weights of its own, so one serves every layer.
    layer, encoder = LayerIndexer(spec, mode), query_encoder(mode.target)

    def encode_queries(
        call: Call, q_input: torch.Tensor, weight: torch.Tensor, weight_scale: float, freqs_cis: torch.Tensor,
        positions: torch.Tensor,
    ) -> Any:  # fmt: skip
        if q_input.shape[0] < encoder.fewest_tokens:
            return call()
        q_fp8, weights = encoder(q_input, weight, weight_scale, freqs_cis, positions)
        return q_fp8, weights.unsqueeze(-1)

    def select(
        call: Call, scores: torch.Tensor | Unscored, seq_lens: torch.Tensor, page_tables: torch.Tensor,
        out_page_indices: torch.Tensor, out_raw_indices: torch.Tensor | None,
    ) -> None:  # fmt: skip
        lengths, out = seq_lens.flatten(), out_page_indices if out_raw_indices is None else out_raw_indices
        to_slots = out_raw_indices is None
        if isinstance(scores, Unscored):
            route = scores.route
            step = shared_step(
                route.metadata,
                route.layer_id,
                lambda: translate(route, page_tables, lengths, to_slots),
                to_slots,
            )
            layer.select(step, scores.q_fp8, scores.weights, scores.cache, out)
        else:
            layer.select_from_scores(
                ScoreRows(scores, lengths, slot_table=page_tables if to_slots else None), out
            )
        if not to_slots:
            layer.to_slots(out, page_tables, out_page_indices)

    def warm_up_layer(runner: Any, indexer: Any) -> None:
        own = LayerIndexer(replace(spec, heads=indexer.n_heads, top_k=indexer.index_topk), mode)
        warm_up(own, lambda: start.index_cache(runner.token_to_kv_pool, indexer), forms=(SLOTS, POSITIONS))
        if mode.scores:
            encoder.warm_up(indexer.n_heads, indexer.freqs_cis, torch.int32)

    if mode.scores:
        context.replace(f"{V4_MODULE}:fused_q_indexer_rope_hadamard_quant")(encode_queries)
        _put_off_scoring(context)
    for name in _SELECTORS:
        context.replace(f"{V4_MODULE}:topk_transform_{name}", ignores=_UNUSED_PARAMETERS)(select)
    start.before_capture(context, C4Indexer, warm_up_layer)
