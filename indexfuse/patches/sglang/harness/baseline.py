"""SGLang's indexer kernels at its best settings: fused for both RoPE layouts, on two streams."""

import functools
from collections.abc import Callable

import deep_gemm
import torch
import torch.nn.functional as F
from sglang.kernels.ops.attention.dsa.indexer_k import fused_k_indexer_norm_rope_store
from sglang.kernels.ops.attention.dsa.indexer_q import fused_q_indexer_rope_first_quant
from sglang.kernels.ops.attention.dsv4 import fused_q_indexer_rope_hadamard_quant
from sglang.kernels.ops.attention.dsv4.topk import (
    plan_topk_v2,
    topk_transform_packed_v2,
    topk_transform_paged_v2,
)
from sglang.kernels.ops.kvcache.dsa_index_k_cache import _get_k_and_s_triton
from sglang.srt.layers.quantization.fp8_utils import deepgemm_w8a8_block_fp8_linear_with_fallback
from sglang.srt.runtime_context import get_context

from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.kernels.common.launch import Target
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_SIZE
from indexfuse.kernels.front.project import Matrix
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.harness.baseline import Indexer, Keys, Layer, Projected, Select
from indexfuse.patches.common.v4_queries import QueryEncoder
from indexfuse.patches.sglang.v4 import query_encoder

# SGLang cuts a prefill by the memory that is free. This gives it 4 GiB.
MAX_SCORES = 1 << 30


class Baseline(Indexer):
    selects_slots = True

    def __init__(self) -> None:
        self._side = self.side_stream = torch.cuda.Stream()
        # Its GEMM wrappers read the server's settings.
        get_context().override_server_args().install()

    def setup(self, spec: IndexerSpec) -> Setup:
        return Setup(stock_hadamard=spec.family is Family.V4 or not spec.encoding.rope_interleaved)

    def block_fp8_linear(self, queries: Matrix) -> Callable[[torch.Tensor], torch.Tensor]:
        return functools.partial(
            deepgemm_w8a8_block_fp8_linear_with_fallback,
            weight=queries.weight,
            block_size=[128, 128],
            weight_scale=queries.scales,
        )

    def encode(self, layer: Layer, q: torch.Tensor, both: torch.Tensor) -> Callable[[], Queries]:
        front, encoding = layer.indexer.weights(), layer.indexer.spec.encoding
        style = {"hadamard": encoding.hadamard, "neox_style": not encoding.rope_interleaved}
        key, gates = both[:, :HEAD_DIM], both[:, HEAD_DIM:]
        q = q.unflatten(1, (-1, HEAD_DIM))

        def run() -> Queries:
            main = torch.cuda.current_stream()
            self._side.wait_stream(main)
            q_fp8, weights = fused_q_indexer_rope_first_quant(
                q, gates, q[0].numel() ** -0.5, front.cos_sin, layer.positions, **style
            )
            with torch.cuda.stream(self._side):
                norm = (front.norm_weight, front.norm_bias, encoding.norm_eps)
                fused_k_indexer_norm_rope_store(
                    key, layer.cache, layer.slots, *norm, front.cos_sin, layer.positions, PAGE_SIZE, **style
                )
            main.wait_stream(self._side)
            return q_fp8, weights.flatten(1)

        return run

    def front(self, layer: Layer) -> Callable[[], Queries]:
        def run() -> Queries:
            main = torch.cuda.current_stream()
            self._side.wait_stream(main)
            both = F.linear(layer.hidden, layer.indexer.weights().key_gates)
            with torch.cuda.stream(self._side):
                q = layer.indexer.weights().wq_b(layer.latent)
            main.wait_stream(self._side)
            return self.encode(layer, q, both)()

        return run

    def query_encoder(self, target: Target) -> QueryEncoder:
        return query_encoder(target)

    def angles(self, cos_sin: torch.Tensor) -> torch.Tensor:
        return torch.complex(*cos_sin.chunk(2, dim=1))

    def queries(self, layer: Keys, projected: Projected) -> Callable[[], Queries]:
        q, gates, positions, cos_sin = projected
        inputs = (q, gates, projected.gate_scale, self.angles(cos_sin), positions.int())

        def run() -> Queries:
            q_fp8, weights = fused_q_indexer_rope_hadamard_quant(*inputs)
            return q_fp8, weights.flatten(1)

        return run

    def select(self, layer: Keys) -> Select:
        return _prefill(layer) if layer.is_prefill else _decode(layer)


def _decode(layer: Keys) -> Select:
    table = layer.block_table.repeat_interleave(layer.rows_per_request, dim=0)
    lengths = layer.lengths[:, None]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    plan = plan_topk_v2(layer.lengths)
    pages = layer.cache.view(len(layer.cache), PAGE_SIZE, 1, -1)

    def run(q_fp8: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        scores = deep_gemm.fp8_paged_mqa_logits(
            q_fp8[:, None],
            pages,
            weights,
            lengths,
            table,
            schedule,
            table.shape[1] * PAGE_SIZE,
            clean_logits=False,
        )
        out = table.new_empty(len(scores), layer.top_k)
        topk_transform_paged_v2(scores, layer.lengths, table, out, PAGE_SIZE, plan)
        return out

    return run


def _prefill(layer: Keys) -> Select:
    zeros, totals = torch.zeros_like(layer.lengths), layer.lengths[-1:].long()
    size = MAX_SCORES // layer.keys
    chunks = [slice(first, first + size) for first in range(0, len(zeros), size)]

    def run(q_fp8: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        keys, scales = _get_k_and_s_triton(
            layer.cache, layer.block_table, totals, layer.keys, layer.keys, PAGE_SIZE, HEAD_DIM
        )
        gathered = (keys.view(torch.float8_e4m3fn), scales.view(torch.float32).squeeze(-1))
        out = zeros.new_empty(len(q_fp8), layer.top_k)
        for rows in chunks:
            starts, ends = zeros[rows], layer.lengths[rows]
            scores = deep_gemm.fp8_mqa_logits(
                q_fp8[rows], gathered, weights[rows], starts, ends, clean_logits=False
            )
            topk_transform_packed_v2(
                scores, ends, layer.block_table, out[rows], PAGE_SIZE, row_starts=starts, row_to_batch=starts
            )
        return out

    return run
