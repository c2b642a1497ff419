"""vLLM's QSA scorer and selector."""

import importlib.metadata

import torch
from vllm.models.qwen4_exp.nvidia.ops.qsa_indexer import qsa_select_paged_decode, qsa_select_paged_prefill

from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.kernels.select.gathered import EngineScorer
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.harness.baseline import Keys, Select


class Baseline:
    selects_slots = False
    engine_scorer: EngineScorer | None = None
    # vLLM sizes a hybrid model's pages to hold a recurrent state, so they are large and no power of two.
    page_keys = 196

    def __init__(self) -> None:
        self.name = f"vllm {importlib.metadata.version('vllm')}"

    def setup(self, spec: IndexerSpec) -> Setup:
        return Setup()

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
