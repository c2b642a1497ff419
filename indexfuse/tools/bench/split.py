"""The baseline where no engine is installed: our split path, then scoring and selection apart."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from indexfuse.indexer.weights import dequantize_blocks
from indexfuse.kernels.common.layout import HEAD_DIM, Encoding
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.score.paged import score_paged
from indexfuse.kernels.select.gathered import HostScorer
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.patches.common.harness.baseline import Keys, Layer, Queries, Select


def cache_arguments(layer: Layer) -> dict[str, torch.Tensor]:
    return layer.front.cache_arguments(layer.positions, layer.slots, layer.cache)


def row_arguments(layer: Keys) -> dict[str, Any]:
    if layer.is_prefill:
        return {"requests": torch.zeros_like(layer.lengths)}
    return {"rows_per_request": layer.rows_per_request}


class SplitBaseline:
    name = "split path"
    selects_slots = False
    # For QSA.
    page_keys = 16
    side_stream: torch.cuda.Stream | None = None
    host_scorer: HostScorer | None = None

    def encoding(self, plain: Encoding) -> Encoding:
        return plain

    def wq_b(self, queries: Matrix) -> Callable[[torch.Tensor], torch.Tensor]:
        weight = queries.weight if queries.scales is None else dequantize_blocks(queries.weight, queries.scales)
        return functools.partial(F.linear, weight=weight.bfloat16())

    def shared_work(self, layer: Layer) -> Callable[[], object]:
        return lambda: None

    def encode(self, layer: Layer, q: torch.Tensor, both: torch.Tensor) -> Callable[[], Queries]:
        inputs = (q.unflatten(1, (-1, HEAD_DIM)), *both.tensor_split([HEAD_DIM], dim=1))
        return lambda: reference.prepare(layer.front.encoding, *inputs, **cache_arguments(layer))

    def front(self, layer: Layer) -> Callable[[], Queries]:
        return lambda: layer.front.prepare_split(
            layer.hidden, layer.latent, layer.positions, layer.slots, layer.cache
        )

    def select(self, layer: Keys) -> Select:
        options = row_arguments(layer)

        def run(q_fp8: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            scores = weights.new_empty(len(weights), layer.keys)
            score_paged(q_fp8, weights, layer.cache, layer.block_table, layer.lengths, out=scores, **options)
            return select_topk(scores, layer.lengths, layer.top_k)

        return run
