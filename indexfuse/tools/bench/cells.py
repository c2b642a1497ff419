"""Checks and times one case."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from indexfuse.indexer.families.dsa_layer import Queries, linear_fp32
from indexfuse.indexer.functional import score_paged, select_topk
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.counters import read_counters
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_BYTES, PAGE_SIZE
from indexfuse.kernels.select import reference
from indexfuse.patches.common.harness.baseline import Indexer, Keys, Layer
from indexfuse.tools.bench.cases import Case, Scope
from indexfuse.tools.bench.inputs import make_layers, moved_bytes, rotated_count, scores_of
from indexfuse.tools.bench.timing import Calls, median_microseconds, peak_bytes

# The dense peak of an H100 or H200 SXM. bf16 runs at half of it.
FP8_FLOPS_PER_MICROSECOND = 1.979e9
# Different FP8 rounding alone changes a few picks in a hundred.
MIN_SHARED_PICKS = 0.85
MAX_QUERY_ERROR = 0.08


class WrongResultError(RuntimeError):
    """A result was wrong, so its time means nothing."""


@dataclass(frozen=True)
class Timing:
    # The engine's kernels that ran on our side too.
    engine_parts: list[str]
    stock_us: float
    ours_us: float
    floor_us: float
    stock_scratch_mib: float
    ours_scratch_mib: float


def _projections(layer: Layer, linear: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    weights = layer.indexer.weights()
    return weights.wq_b(layer.latent), linear(layer.hidden, weights.key_gates)


def our_front(layer: Layer, case: Case, baseline: Indexer) -> Callable[[], Queries]:
    shared_work = baseline.shared_work(layer)
    if case.scope is Scope.ENCODE:
        q, both = _projections(layer, linear_fp32)

    def run() -> Queries:
        shared_work()
        if case.scope is Scope.ENCODE:
            return layer.indexer.encode(q, both[:, :HEAD_DIM], both[:, HEAD_DIM:], layer.destination)
        # Prefill runs outside graphs, where the patch uses one stream.
        return layer.indexer.prepare(layer.hidden, layer.latent, layer.destination, overlap=not case.is_prefill)

    return run


def ours(layer: Layer, case: Case, baseline: Indexer) -> Callable[[], Any]:
    front, step = our_front(layer, case, baseline), layer.step(to_slots=baseline.selects_slots, settled=True)
    indexer = copy.copy(layer.indexer)
    indexer.mode = replace(indexer.mode, scratch_bytes=case.scratch_mib << 20 or indexer.mode.scratch_bytes)
    return front if case.scope is not Scope.WHOLE else lambda: indexer.select(step, *front(), layer.cache)


def stock(layer: Layer, case: Case, baseline: Indexer) -> Callable[[], Any]:
    if case.scope is Scope.ENCODE:
        return baseline.encode(layer, *_projections(layer, F.linear))
    front = baseline.front(layer)
    if case.scope is Scope.FRONT:
        return front
    select = baseline.select(layer)
    return lambda: select(*front())


def _check_queries(mine: Queries, theirs: Queries) -> None:
    actual, expected = (q_fp8.float() * weights[..., None] for q_fp8, weights in (mine, theirs))
    error = float((actual - expected).norm() / expected.norm())
    if not error < MAX_QUERY_ERROR:
        raise WrongResultError(f"our weighted queries are {error:.0%} away from stock's")


def engine_parts(case: Case, call: Callable[[], Any]) -> list[str]:
    before = read_counters()
    call()
    launches = read_counters().since(before)
    if case.scope is Scope.WHOLE and not launches.score_launches:
        raise WrongResultError("our scorer did not run")
    return ["GEMMs"] if case.scope in (Scope.FRONT, Scope.WHOLE) and not launches.project_launches else []


def check_selection(
    layer: Keys, queries: Queries, mine: torch.Tensor, theirs: torch.Tensor | None, as_slots: bool
) -> None:
    q_fp8, weights = queries
    for row in {0, len(mine) // 2, len(mine) - 1}:
        one, table = slice(row, row + 1), layer.block_table[row // layer.rows_per_request][None]
        length = layer.lengths[one].clone()
        scores = score_paged(q_fp8[one], weights[one], layer.cache, table, length)
        exact = reference.select_topk(scores, length, layer.top_k)[0]
        if as_slots:
            exact = torch.where(exact < 0, -1, table[0, exact // PAGE_SIZE] * PAGE_SIZE + exact % PAGE_SIZE)
        if not torch.equal(mine[row], exact):
            raise WrongResultError(f"row {row} is not the exact top-k of its scores, in order")
        shared = 1.0 if theirs is None else float(torch.isin(exact, theirs[row]).float().mean())
        if shared < MIN_SHARED_PICKS:
            raise WrongResultError(f"row {row} shares only {shared:.0%} of its picks with stock")


def _floor(spec: IndexerSpec, case: Case, bandwidth: float) -> float:
    """Each stage at the memory's or the tensor cores' full speed, whichever binds it."""
    query_elements = spec.heads * HEAD_DIM
    if case.scope is Scope.ENCODE:
        return case.rows * query_elements * 3 / bandwidth
    flops = 2 * case.rows * (query_elements * spec.q_lora_rank + (HEAD_DIM + spec.heads) * spec.hidden_size)
    floor = max(moved_bytes(spec, case) / bandwidth, 2 * flops / FP8_FLOPS_PER_MICROSECOND)
    if case.scope is Scope.WHOLE and case.keys > spec.top_k:
        pairs = case.rows * (case.keys - case.rows_per_request / 2)
        cache_bytes = case.requests * case.keys / PAGE_SIZE * PAGE_BYTES
        floor += max(cache_bytes / bandwidth, 2 * pairs * query_elements / FP8_FLOPS_PER_MICROSECOND)
    return floor


def _selections(case: Case, k: int) -> Calls:
    torch.manual_seed(0)
    draws = [scores_of(case) for _ in range(rotated_count(case, 4 * case.rows * case.keys))]
    lengths = draws[0].new_full((case.rows,), case.keys, dtype=torch.int32)
    if not torch.equal(select_topk(draws[0], lengths, k), reference.select_topk(draws[0], lengths, k)):
        raise WrongResultError("the selection is not the exact top-k, in order")
    return [functools.partial(select_topk, scores, lengths, k) for scores in draws]


def measure(spec: IndexerSpec, case: Case, baseline: Indexer, bandwidth: float) -> Timing:
    if case.scope is Scope.TOP_K and case.against:
        sides = [_selections(each, spec.top_k) for each in (case.against, case)]
        return time_sides(sides[0], sides[1], [], 4 * case.rows * case.keys / bandwidth)
    layers = make_layers(spec, case, baseline)
    mine = [ours(layer, case, baseline) for layer in layers]
    if case.against is None:
        theirs, scale = [stock(layer, case, baseline) for layer in layers], 1.0
    else:
        others = layers if case.scratch_mib else make_layers(spec, case.against, baseline)
        theirs = [ours(layer, case.against, baseline) for layer in others]
        scale = case.keys / case.against.keys
    borrowed = engine_parts(case, mine[0])
    if case.scope is Scope.WHOLE:
        # Stock breaks ties in any order.
        is_comparable = case.against is None and case.scores != "99% zeros"
        queries, stock_picks = our_front(layers[0], case, baseline)(), theirs[0]() if is_comparable else None
        check_selection(layers[0], queries, mine[0](), stock_picks, baseline.selects_slots)
    else:
        _check_queries(mine[0](), theirs[0]())
    return time_sides(theirs, mine, borrowed, _floor(spec, case, bandwidth), scale)


def time_sides(
    theirs: Calls, mine: Calls, borrowed: list[str], floor: float, stock_scale: float = 1.0
) -> Timing:
    stock_us, ours_us = median_microseconds(theirs, mine)
    scratch = [round(peak_bytes(calls[0]) / 2**20, 1) for calls in (theirs, mine)]
    return Timing(borrowed, round(stock_us * stock_scale, 2), round(ours_us, 2), round(floor, 2), *scratch)
