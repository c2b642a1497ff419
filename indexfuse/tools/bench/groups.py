"""Checks and times one case of V4 or QSA, from the query projection's output to selected groups."""

import functools
from collections.abc import Callable

import torch

from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, PAGE_SIZE
from indexfuse.patches.common.harness.baseline import Keys, Projected, Scorer
from indexfuse.tools.bench import cells, inputs
from indexfuse.tools.bench.cases import Case

# Some cases are longer than a model, and each layer may get a copy of the table.
ROPE_POSITIONS = 16384


def _step(spec: IndexerSpec, case: Case, baseline: Scorer, cos_sin: torch.Tensor) -> tuple[Keys, Projected]:
    is_qsa = spec.family is Family.QSA
    page_keys = baseline.qsa_page_keys if is_qsa else PAGE_SIZE
    table = inputs.shuffled_table(case.requests, -(-case.keys // page_keys))
    if is_qsa:
        cache = inputs.randn(table.numel(), page_keys, HEAD_DIM).to(
            torch.float8_e4m3fn if case.fp8 else torch.bfloat16
        )
    else:
        cache = inputs.paged_keys(case, table)
    q, gates = inputs.randn(case.rows, spec.heads, HEAD_DIM), inputs.randn(case.rows, spec.heads)
    tokens = torch.arange(1 - case.rows_per_request, 1, device=table.device) + case.keys * GROUP_SIZE
    lengths = (tokens // GROUP_SIZE).int().repeat(case.requests)
    sizes = {"keys": case.keys, "top_k": spec.top_k}
    keys = Keys(cache=cache, block_table=table, lengths=lengths, **sizes, is_prefill=case.is_prefill)
    return keys, Projected(q.bfloat16(), gates.bfloat16(), tokens.repeat(case.requests) % len(cos_sin), cos_sin)


def _our_queries(
    layer: LayerIndexer, keys: Keys, projected: Projected, baseline: Scorer
) -> Callable[[], Queries]:
    encoder, (q, gates, positions, cos_sin) = baseline.query_encoder(layer.mode.target), projected
    if layer.mode.queries and len(q) >= encoder.fewest_tokens:
        return functools.partial(encoder, q, gates, projected.gate_scale, baseline.angles(cos_sin), positions)
    engines = baseline.queries(keys, projected)

    def unpadded() -> Queries:
        q, weights = engines()
        return q[:, : layer.spec.heads], weights

    return unpadded


def _stock(keys: Keys, projected: Projected, baseline: Scorer) -> Callable[[], torch.Tensor]:
    queries, select = baseline.queries(keys, projected), baseline.select(keys)
    return lambda: select(*queries())


def _ours(
    layer: LayerIndexer, keys: Keys, projected: Projected, baseline: Scorer
) -> Callable[[], torch.Tensor]:
    queries, selects_slots = _our_queries(layer, keys, projected, baseline), baseline.selects_slots
    # SGLang's prefill wants the positions as well as the slots.
    wants_both = selects_slots and keys.is_prefill
    step = keys.step(to_slots=selects_slots and not wants_both)

    def run() -> torch.Tensor:
        picked = layer.select(step, *queries(), keys.cache)
        return (
            layer.to_slots(picked, keys.block_table, torch.empty_like(picked), step.rows[0].requests)
            if wants_both
            else picked
        )

    return run


def measure(spec: IndexerSpec, case: Case, baseline: Scorer, bandwidth: float) -> cells.Timing:
    torch.manual_seed(0)
    cos_sin = spec.cos_sin(inputs.DEVICE)[:ROPE_POSITIONS].float()
    steps = [_step(spec, case, baseline, cos_sin)]
    keys, projected = steps[0]
    count = inputs.rotated_count(case, keys.cache.nbytes + projected.q.nbytes)
    steps += [_step(spec, case, baseline, cos_sin) for _ in range(count - 1)]
    layer = LayerIndexer(spec, inputs.mode_of(spec, baseline))
    mine = [_ours(layer, *step, baseline) for step in steps]
    theirs = [_stock(*step, baseline) for step in steps]

    queries = _our_queries(layer, keys, projected, baseline)()
    cells.check_selection(keys, queries, mine[0](), theirs[0](), baseline.selects_slots)
    flops = 2 * int(keys.lengths.sum()) * spec.heads * HEAD_DIM * keys.cache.itemsize
    floor = max(keys.cache.nbytes / bandwidth, flops / cells.FP8_FLOPS_PER_MICROSECOND)
    return cells.time_sides(theirs, mine, [], floor)
