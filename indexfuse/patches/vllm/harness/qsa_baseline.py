"""vLLM's QSA scorer and selector."""

import torch
from vllm.models.qwen4_exp.nvidia.ops.qsa_indexer import qsa_select_paged_decode, qsa_select_paged_prefill

from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.patches.common.harness.baseline import Keys, Scorer, Select


class Baseline(Scorer):
    # vLLM sizes a hybrid model's pages to hold a recurrent state, so they are large and no power of two.
    qsa_page_keys = 196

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
