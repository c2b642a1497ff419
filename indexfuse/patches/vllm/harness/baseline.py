"""vLLM's indexer kernels. Its two front kernels also serve MLA, here with one rank's 16 heads."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from vllm import _custom_ops as ops
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope, fused_q
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.mla.indexer import dense_logits_rows
from vllm.v1.worker.workspace import init_workspace_manager

from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_SIZE
from indexfuse.kernels.front.project import Matrix
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.harness.baseline import Indexer, Keys, Layer, Projected, Select

MLA_HEADS, MLA_RANK, MLA_ROPE = 16, 512, 64


class _SharedKernels:
    """With `both` and `q` they do the indexer's work too; with None they do MLA's alone."""

    def __init__(self, layer: Layer) -> None:
        self._layer, tokens, new = layer, len(layer.hidden), layer.hidden.new_ones
        self._kv, self._k_rope, self._kv_norm = new(tokens, MLA_RANK), new(tokens, MLA_ROPE), new(MLA_RANK)
        self._q_rope, self._q_plain = new(tokens, MLA_HEADS, MLA_ROPE), new(tokens, MLA_HEADS, MLA_RANK)
        self._latent_norm, self._one = new(layer.latent.shape[1]), new(1, dtype=torch.float32)
        self._mla_cache = new(-(-tokens // PAGE_SIZE), PAGE_SIZE, MLA_RANK + MLA_ROPE)
        self._mla_slots = torch.arange(tokens, device=layer.hidden.device)
        self._indices = layer.lengths.new_empty(tokens, layer.top_k)

    def keys(self, both: torch.Tensor | None) -> Any:
        layer, front = self._layer, self._layer.indexer.weights()
        index_inputs: tuple[Any, ...] = (None, None, None, 1e-6, None)
        if both is not None:
            norm = (front.norm_weight, front.norm_bias, layer.indexer.spec.encoding.norm_eps)
            index_inputs = (both[:, :HEAD_DIM], *norm, front.cos_sin)
        return fused_norm_rope(
            *(layer.positions, layer.latent, self._latent_norm, 1e-6, self._kv, self._kv_norm, 1e-6),
            *(self._k_rope, front.cos_sin, *index_inputs, self._indices),
            slot_mapping=self._mla_slots,
            indexer_slot_mapping=layer.slots,
            indexer_k_cache=None if both is None else layer.cache.view(len(layer.cache), PAGE_SIZE, -1),
            mla_kv_cache=self._mla_cache,
            mla_k_scale=self._one,
            skip_scale=True,
            has_indexer=both is not None,
            index_rope_interleave=layer.indexer.spec.encoding.rope_interleaved,
            kv_c_out=torch.empty_like(self._kv),
            k_pe_out=torch.empty_like(self._k_rope),
        )

    def queries(self, q: torch.Tensor | None, both: torch.Tensor | None) -> Queries:
        layer, front = self._layer, self._layer.indexer.weights()
        heads = len(front.key_gates) - HEAD_DIM
        q_fp8, weights, _ = fused_q(
            *(layer.positions, self._q_rope, front.cos_sin, None if q is None else q.view(-1, heads, HEAD_DIM)),
            *(front.cos_sin, self._q_plain, self._one, None if both is None else both[:, HEAD_DIM:]),
            *(HEAD_DIM**-0.5, heads**-0.5),
            has_indexer=q is not None,
            index_rope_interleave=layer.indexer.spec.encoding.rope_interleaved,
            quantize_mqa=False,
        )
        return q_fp8, weights


def _block_fp8_linear(queries: Matrix, latent: torch.Tensor) -> torch.Tensor:
    quantized = per_token_group_quant_fp8(
        latent, 128, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=False
    )
    out = latent.new_empty(len(latent), len(queries.weight))
    deep_gemm.fp8_gemm_nt(quantized, (queries.weight, queries.scales), out, is_deep_gemm_e8m0_used=False)
    return out


class Baseline(Indexer):
    def __init__(self) -> None:
        init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))

    def setup(self, spec: IndexerSpec) -> Setup:
        return Setup(stock_hadamard=False, pow2_scales=True)

    def block_fp8_linear(self, queries: Matrix) -> Callable[[torch.Tensor], torch.Tensor]:
        return functools.partial(_block_fp8_linear, queries)

    def shared_work(self, layer: Layer) -> Callable[[], object]:
        kernels = _SharedKernels(layer)
        return lambda: (kernels.keys(None), kernels.queries(None, None))

    def encode(self, layer: Layer, q: torch.Tensor, both: torch.Tensor) -> Callable[[], Queries]:
        kernels = _SharedKernels(layer)

        def run() -> Queries:
            kernels.keys(both)
            return kernels.queries(q, both)

        return run

    def front(self, layer: Layer) -> Callable[[], Queries]:
        kernels = _SharedKernels(layer)

        def run() -> Queries:
            both = F.linear(layer.hidden, layer.indexer.weights().key_gates)
            return kernels.queries(layer.indexer.weights().wq_b(kernels.keys(both)), both)

        return run

    def queries(self, layer: Keys, projected: Projected) -> Callable[[], Queries]:
        # This loads V4's kernel compilers, which the other suites do without.
        from vllm.models.deepseek_v4.common.ops import fused_indexer_q_rope_quant

        q, gates, positions, cos_sin = projected
        return functools.partial(
            fused_indexer_q_rope_quant, positions, q, cos_sin, gates, projected.gate_scale, 1.0
        )

    def select(self, layer: Keys) -> Select:
        return _prefill(layer) if layer.is_prefill else _decode(layer)


def _decode(layer: Keys) -> Select:
    native = layer.rows_per_request if deep_gemm.native_next_n_supported(layer.rows_per_request) else 1
    table = layer.block_table.repeat_interleave(layer.rows_per_request // native, dim=0)
    lengths, width = layer.lengths.view(-1, native), table.shape[1] * PAGE_SIZE
    multiprocessors = torch.cuda.get_device_properties(table.device).multi_processor_count
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, multiprocessors)
    pages = layer.cache.view(len(layer.cache), PAGE_SIZE, 1, -1)

    def run(q_fp8: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        queries = (q_fp8.unflatten(0, (-1, native)), None)
        scores = deep_gemm.fp8_fp4_paged_mqa_logits(queries, pages, weights, lengths, table, schedule, width)
        out = table.new_empty(len(scores), layer.top_k)
        get_indexer_topk("auto")(scores, lengths, native, out, layer.top_k, width)
        return out

    return run


def _prefill(layer: Keys) -> Select:
    zeros, bounds = torch.zeros_like(layer.lengths), layer.lengths.new_tensor([0, layer.keys])
    keys = layer.cache.new_empty(layer.keys, HEAD_DIM, dtype=torch.float8_e4m3fn)
    scales = layer.cache.new_empty(layer.keys, 4)
    pages, step = layer.cache.view(len(layer.cache), PAGE_SIZE, -1), dense_logits_rows(layer.keys)

    def run(q_fp8: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        ops.cp_gather_indexer_k_quant_cache(pages, keys, scales, layer.block_table, bounds)
        gathered = (keys, scales.view(torch.float32).squeeze(-1))
        out = zeros.new_empty(len(q_fp8), layer.top_k)
        for rows in (slice(start, start + step) for start in range(0, len(out), step)):
            ends = layer.lengths[rows]
            scores = deep_gemm.fp8_fp4_mqa_logits(
                (q_fp8[rows], None), gathered, weights[rows], zeros[rows], ends, layer.keys
            )
            get_indexer_topk("auto").forward_prefill(scores, None, ends, out[rows], layer.top_k)
        return out

    return run
