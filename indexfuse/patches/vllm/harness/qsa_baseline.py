"""vLLM's QSA query kernel, scorer and selector."""

from collections.abc import Callable

import torch
from vllm.models.qwen4_exp.nvidia.ops.qsa_indexer import qsa_select_paged_decode, qsa_select_paged_prefill
from vllm.models.qwen4_exp.nvidia.ops.qsa_prepare import qsa_prepare

from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.families.qsa import qsa_weights
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM
from indexfuse.patches.common.harness.baseline import Keys, Projected, Scorer, Select

ATTENTION_DIM = 256


class Baseline(Scorer):
    # vLLM sizes a hybrid model's pages to hold a recurrent state, so they are large and no power of two.
    qsa_page_keys = 196

    def queries(self, layer: Keys, projected: Projected) -> Callable[[], Queries]:
        """The same launch also prepares attention, here for one head, and would pool keys."""
        q, _, positions, cos_sin = projected
        weights, nowhere = qsa_weights(q), torch.full_like(positions, -1)
        gain, main_gain, state = (
            q.new_zeros(HEAD_DIM),
            q.new_zeros(ATTENTION_DIM),
            q.new_zeros(1, 8, 1, HEAD_DIM),
        )
        inputs = (q.flatten(1), q[:, 0], positions, cos_sin.bfloat16(), gain, gain, 1e-6)
        keys = (
            state,
            nowhere,
            layer.block_table,
            nowhere,
            positions,
            state,
            nowhere,
            layer.lengths.new_full((1, 2), -1),
        )
        options = dict(
            compress_ratio=GROUP_SIZE, mrope_section=None, rope_pos_offset=None,
            main_qkv=q.new_zeros(len(q), 4 * ATTENTION_DIM), main_q_norm_weight=main_gain,
            main_k_norm_weight=main_gain, main_eps=1e-6, main_slot_mapping=nowhere,
            main_kv_cache=q.new_zeros(1, 16, 1, 2 * ATTENTION_DIM), main_k_scale=1.0, main_v_scale=1.0,
        )  # fmt: skip

        def run() -> Queries:
            out = torch.empty_like(q, dtype=layer.cache.dtype)
            qsa_prepare(*inputs, out, *keys, **options)
            return out, weights

        return run

    def select(self, layer: Keys) -> Select:
        rows, keys = len(layer.lengths), (layer.cache.unsqueeze(2), layer.block_table)
        sizes = (layer.top_k * GROUP_SIZE, GROUP_SIZE, layer.rows_per_request)
        bounds = layer.lengths.new_tensor([0, rows])

        def run(q: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            out = layer.lengths.new_empty(rows, layer.top_k)
            if layer.is_prefill:
                qsa_select_paged_prefill(q, *keys, bounds, layer.lengths, *sizes, out, layer.keys * GROUP_SIZE)
            else:
                qsa_select_paged_decode(q, *keys, layer.lengths, *sizes, out)
            return out

        return run
