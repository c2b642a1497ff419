"""The host's time for one layer of an eager step, which a graph hides."""

import functools
from collections.abc import Callable
from typing import Any

from indexfuse.indexer.families.dsa_layer import linear_fp32
from indexfuse.indexer.functional import topk_paged
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.common.harness.baseline import Indexer, Layer
from indexfuse.tools.bench import cells
from indexfuse.tools.bench.cases import Case
from indexfuse.tools.bench.inputs import make_layers
from indexfuse.tools.bench.timing import host_microseconds, peak_bytes


def _sides(layer: Layer, case: Case, baseline: Indexer) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Stock's call and ours. Unlike in the other suites, ours leaves out work that it shares with MLA."""
    indexer, step = layer.indexer, layer.step(to_slots=baseline.selects_slots, settled=True)
    if not case.public:
        inputs = (layer.hidden, layer.latent, layer.destination)
        return cells.stock(layer, case, baseline), lambda: indexer.select(
            step, *indexer.prepare(*inputs), layer.cache
        )
    q_fp8, weights = indexer.prepare(layer.hidden, layer.latent, layer.destination)
    return (
        functools.partial(baseline.select(layer), q_fp8, weights),
        functools.partial(
            topk_paged, q_fp8, weights, layer.cache, layer.block_table, layer.lengths, layer.top_k
        ),
    )


def _gemms(layer: Layer) -> object:
    weights = layer.indexer.weights()
    return weights.wq_b(layer.latent), linear_fp32(layer.hidden, weights.key_gates)


def measure(spec: IndexerSpec, case: Case, baseline: Indexer, bandwidth: float) -> cells.Timing:
    """The floor is the time of the engine's GEMMs, where our side calls them."""
    layers = make_layers(spec, case, baseline)
    theirs, mine = zip(*(_sides(layer, case, baseline) for layer in layers), strict=True)
    borrowed = [] if case.public else cells.engine_parts(case, mine[0])
    times = host_microseconds(theirs, mine, [functools.partial(_gemms, layer) for layer in layers])
    floor = times[2] if "GEMMs" in borrowed else 0.0
    scratch = [peak_bytes(calls[0]) / 2**20 for calls in (theirs, mine)]
    return cells.Timing(borrowed, *(round(each, 1) for each in (*times[:2], floor, *scratch)))
