"""The baseline where no engine is installed: our split path, then scoring and selection apart."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from indexfuse.indexer.families.dsa_layer import DSALayer, Queries
from indexfuse.indexer.families.qsa import qsa_weights
from indexfuse.indexer.functional import score_paged, select_topk
from indexfuse.indexer.mode import Front
from indexfuse.indexer.weights import dequantize_blocks
from indexfuse.kernels.common.layout import HEAD_DIM, Encoding
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.grouped.reference import exact_v4
from indexfuse.patches.common.harness.baseline import Indexer, Keys, Layer, Projected, Select


def _on_the_split_path(fused: DSALayer) -> DSALayer:
    return DSALayer(fused.spec, replace(fused.mode, front=Front.SPLIT), fused.weights)


class SplitBaseline(Indexer):
    def block_fp8_linear(self, queries: Matrix) -> Callable[[torch.Tensor], torch.Tensor]:
        assert queries.scales is not None
        return functools.partial(F.linear, weight=dequantize_blocks(queries.weight, queries.scales).bfloat16())

    def encode(self, layer: Layer, q: torch.Tensor, both: torch.Tensor) -> Callable[[], Queries]:
        encode = _on_the_split_path(layer.indexer).encode
        return lambda: encode(q, both[:, :HEAD_DIM], both[:, HEAD_DIM:], layer.destination)

    def front(self, layer: Layer) -> Callable[[], Queries]:
        return functools.partial(
            _on_the_split_path(layer.indexer).prepare, layer.hidden, layer.latent, layer.destination
        )

    def queries(self, layer: Keys, projected: Projected) -> Callable[[], Queries]:
        """V4's RoPE in plain torch, for QSA too: both sides get its queries."""
        q, gates, positions, cos_sin = projected

        def run() -> Queries:
            rotated = exact_v4(Encoding(rope_dim=cos_sin.shape[1]), q, cos_sin[positions, None])
            if layer.cache.ndim == 3:
                return rotated.to(layer.cache.dtype), qsa_weights(q)
            q_fp8, scales = reference.quantize(rotated, False)
            return q_fp8, gates * scales

        return run

    def select(self, layer: Keys) -> Select:
        (rows,) = layer.step().rows

        def run(q_fp8: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            scores = weights.new_empty(len(weights), layer.keys)
            score_paged(
                q_fp8,
                weights,
                layer.cache,
                layer.block_table,
                layer.lengths,
                out=scores,
                requests=rows.requests,
                rows_per_request=rows.rows_per_request,
            )
            return select_topk(scores, layer.lengths, layer.top_k)

        return run
