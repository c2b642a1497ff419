"""V4's scoring and selection.

SGLang scores and selects inside one long method. Only its route for long prefills calls out for
each stage, so every step takes that route, and the scoring is put off until the selection.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.runtime_context import get_exec

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import GROUP_SIZE, pages_for
from indexfuse.kernels.select.gathered import HostScorer, topk_fastest
from indexfuse.kernels.select.mapping import to_slots
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.patches.common import self_check
from indexfuse.patches.common.choice import scores_too
from indexfuse.patches.common.conditions import require_stock_basis
from indexfuse.patches.common.warm_up import warm_up_host_scorer, warm_up_selection, warm_up_selector
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.deep_gemm import host_scorer
from indexfuse.patches.sglang.start import refuse_other_modes, warm_up_indexer, write_keys
from indexfuse.patches.sglang.v4_indexer import BACKEND, MODULE

_SELECTORS = ("paged_v2", "paged", "pytorch_vectorized", "flashinfer_fused", "flashinfer_unfused")
# Pages always hold 64 keys, and the others only tune stock's kernels.
_UNUSED_PARAMETERS = ("page_size", "metadata", "deterministic", "trigger_at_entry")


@dataclass(frozen=True)
class Route:
    """In the place of SGLang's plan, whose first two fields its own code reads."""

    query_rows: int
    rows_per_chunk: None
    block_table: torch.Tensor
    requests: torch.Tensor | None = None
    host_scorer: HostScorer | None = None


@dataclass(frozen=True)
class Unscored:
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


def _eager_route(page_table: torch.Tensor, lengths: torch.Tensor | None, scorer: HostScorer | None) -> Route:
    if lengths is None or len(lengths) > 1:
        return Route(len(page_table), None, page_table, first_equal_rows(page_table))
    table = page_table[:1, : max(pages_for(int(lengths[0]) // GROUP_SIZE), 1)]
    return Route(len(page_table), None, table, table.new_zeros(len(page_table)), scorer)


def declare(context: PatchContext) -> None:
    refuse_other_modes(context, {"an FP4 index cache": get_exec().kernel.enable_deepseek_v4_fp4_indexer})
    require_stock_basis(context.settings, stock_hadamard=True)
    scores = scores_too(context, "" if releases.SCORES_V4_IN_STAGES else "this release scores in one call")
    self_check.declare(context, write_keys, scores=scores)
    scorer = host_scorer(context) if scores else None
    if scores:
        _put_off_scoring(context, scorer)
    _replace_selectors(context)
    warm_up_indexer(context, C4Indexer, functools.partial(_warm_up, scores, scorer))


def _warm_up(scores: bool, scorer: HostScorer | None, runner: Any, indexer: Any) -> None:
    cache = runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
    sizes = (indexer.n_heads, indexer.index_topk, cache)
    if scores:
        for mapped in (True, False):
            warm_up_selection(*sizes, rows_per_request=[1], to_slots=mapped, offsets=False)
            if scorer is not None:
                warm_up_host_scorer(scorer, indexer.index_topk, cache, to_slots=mapped)
    else:
        warm_up_selector(indexer.index_topk, cache.device)
    zero = cache.new_zeros(1, 1, dtype=torch.int32)
    to_slots(zero, zero)


def _put_off_scoring(context: PatchContext, scorer: HostScorer | None) -> None:
    @context.replace(f"{BACKEND}._get_nonpaged_indexer_plan", ignores=["self", "c4_indexer", "c4_seq_lens"])
    def take_the_route(
        call: Call, forward_batch: Any, indexer_metadata: Any, page_table: torch.Tensor, query_rows: int
    ) -> Route:
        if not forward_batch.forward_mode.is_extend_without_speculative():
            return Route(query_rows, None, page_table)
        if indexer_metadata.use_prefill_cuda_graph:
            return Route(query_rows, None, page_table, first_equal_rows(page_table))
        # As stock does with its plan, the layers of an eager step share one.
        if indexer_metadata.nonpaged_plan is None:
            indexer_metadata.nonpaged_plan = _eager_route(page_table, forward_batch.seq_lens_cpu, scorer)
        route: Route = indexer_metadata.nonpaged_plan
        return route

    @context.replace(f"{BACKEND}._gather_nonpaged_index_k", ignores=["plan"])
    def leave_keys_in_place(call: Call, c4_indexer: Any, token_to_kv_pool: Any) -> Any:
        return token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=c4_indexer.layer_id)

    @context.replace(f"{BACKEND}._nonpaged_mqa_logits", ignores=["rows"])
    def keep_inputs(
        call: Call, q_indexer: torch.Tensor, weights: torch.Tensor, kv: torch.Tensor, plan: Route
    ) -> Unscored:
        return Unscored(q_indexer, weights, kv, plan)


def _replace_selectors(context: PatchContext) -> None:
    scratch_bytes = context.settings.scratch_bytes

    def select(
        call: Call,
        scores: torch.Tensor | Unscored,
        seq_lens: torch.Tensor,
        page_tables: torch.Tensor,
        out_page_indices: torch.Tensor,
        out_raw_indices: torch.Tensor | None,
    ) -> None:
        lengths, k = seq_lens.flatten(), out_page_indices.shape[1]
        out = out_page_indices if out_raw_indices is None else out_raw_indices
        if isinstance(scores, Unscored):
            route = scores.route
            slot_table = route.block_table if out is out_page_indices else None
            topk_fastest(
                *(route.host_scorer, scores.q_fp8, scores.weights, scores.cache, route.block_table, lengths, k),
                tokens_per_key=GROUP_SIZE,
                requests=route.requests,
                out=out,
                slot_table=slot_table,
                scratch_bytes=scratch_bytes,
            )
            if slot_table is not None:
                return
        else:
            select_topk(scores, lengths, k, out=out)
        to_slots(out, page_tables, out=out_page_indices)

    for name in _SELECTORS:
        context.replace(f"{MODULE}:topk_transform_{name}", ignores=_UNUSED_PARAMETERS)(select)
