"""Checks and times one case of V4 or QSA, from queries to selected groups."""

import functools
from collections.abc import Callable

import torch

from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.families.qsa import qsa_weights
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, PAGE_SIZE
from indexfuse.kernels.front import reference
from indexfuse.patches.common.harness.baseline import Keys, Scorer
from indexfuse.tools.bench import cells, inputs
from indexfuse.tools.bench.cases import Case


def _step(spec: IndexerSpec, case: Case, baseline: Scorer) -> tuple[Keys, Queries]:
    is_qsa = spec.family is Family.QSA
    page_keys = baseline.qsa_page_keys if is_qsa else PAGE_SIZE
    table = inputs.shuffled_table(case.requests, -(-case.keys // page_keys))
    q = inputs.randn(case.rows, spec.heads, HEAD_DIM)
    if is_qsa:
        dtype = torch.float8_e4m3fn if case.fp8 else torch.bfloat16
        cache, queries = (
            inputs.randn(table.numel(), page_keys, HEAD_DIM).to(dtype),
            (q.to(dtype), qsa_weights(q)),
        )
    else:
        q_fp8, scales = reference.quantize(q, False)
        cache, queries = inputs.paged_keys(case, table), (q_fp8, scales * inputs.randn(*scales.shape))
    tokens = torch.arange(1 - case.rows_per_request, 1, device=table.device) + case.keys * GROUP_SIZE
    lengths = (tokens // GROUP_SIZE).int().repeat(case.requests)
    sizes = {"keys": case.keys, "top_k": spec.top_k}
    return Keys(cache=cache, block_table=table, lengths=lengths, **sizes, is_prefill=case.is_prefill), queries


def _ours(layer: LayerIndexer, keys: Keys, queries: Queries, selects_slots: bool) -> Callable[[], torch.Tensor]:
    # SGLang's prefill wants the positions as well as the slots.
    wants_both = selects_slots and keys.is_prefill
    step = keys.step(to_slots=selects_slots and not wants_both)

    def run() -> torch.Tensor:
        picked = layer.select(step, *queries, keys.cache)
        return (
            layer.to_slots(picked, keys.block_table, torch.empty_like(picked), step.rows[0].requests)
            if wants_both
            else picked
        )

    return run


def measure(spec: IndexerSpec, case: Case, baseline: Scorer, bandwidth: float) -> cells.Timing:
    torch.manual_seed(0)
    steps = [_step(spec, case, baseline)]
    keys, queries = steps[0]
    count = inputs.rotated_count(case, keys.cache.nbytes + queries[0].nbytes)
    steps += [_step(spec, case, baseline) for _ in range(count - 1)]
    layer = LayerIndexer(spec, inputs.mode_of(spec, baseline))
    mine = [_ours(layer, *step, baseline.selects_slots) for step in steps]
    theirs = [functools.partial(baseline.select(each), *its_queries) for each, its_queries in steps]

    cells.check_selection(keys, queries, mine[0](), theirs[0](), baseline.selects_slots)
    flops = 2 * int(keys.lengths.sum()) * spec.heads * HEAD_DIM * keys.cache.itemsize
    floor = max(keys.cache.nbytes / bandwidth, flops / cells.FP8_FLOPS_PER_MICROSECOND)
    return cells.time_sides(theirs, mine, [], floor)
