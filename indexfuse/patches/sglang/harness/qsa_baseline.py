"""SGLang's QSA scorer, which is written in TileLang, and its selector."""

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.qsa import mqa
from sglang.srt.layers.attention.qsa.kernel import gather_qsa_compressed_keys
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.patches.common.harness.baseline import Keys, Scorer, Select

TILELANG_HEADS = 8


class Baseline(Scorer):
    def __init__(self) -> None:
        if not mqa.HAS_TILELANG:
            raise RuntimeError("SGLang's QSA baseline needs TileLang. Its torch fallback would flatter us.")

    def select(self, layer: Keys) -> Select:
        return _prefill(layer) if layer.is_prefill else _decode(layer)


def _decode(layer: Keys) -> Select:
    table = layer.block_table.repeat_interleave(layer.rows_per_request, dim=0)
    keys = (layer.cache.unsqueeze(2), table, layer.lengths, table.shape[1] * layer.cache.shape[1])

    # The engine's query kernel writes these heads of zeros, so only the first call pays for them.
    @functools.cache
    def padded(q: torch.Tensor) -> torch.Tensor:
        return F.pad(q.view(torch.uint8), (0, 0, 0, -q.shape[1] % TILELANG_HEADS)).view(q.dtype)

    def run(q: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        indexer = SimpleNamespace(block_topk=layer.top_k, index_n_heads=q.shape[1])
        groups: torch.Tensor = QSAIndexer.select_decode_tokens(
            indexer, padded(q), *keys, None, None, defer_expansion=True, rows_per_request=layer.rows_per_request
        )
        return groups

    return run


def _prefill(layer: Keys) -> Select:
    page_tokens = layer.cache.shape[1] * GROUP_SIZE
    in_page = torch.arange(page_tokens, dtype=torch.int32, device=layer.cache.device)
    slots = (layer.block_table[..., None] * page_tokens + in_page).flatten(1)
    pool, bounds = layer.cache.flatten(0, 1).unsqueeze(1), layer.lengths.new_tensor([0, layer.keys])
    starts, indexer = torch.zeros_like(layer.lengths), SimpleNamespace(block_topk=layer.top_k)

    def run(q: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        keys = gather_qsa_compressed_keys(pool, slots, bounds, layer.keys, layer.keys, GROUP_SIZE)
        groups: torch.Tensor = QSAIndexer.select_prefill_tokens(
            indexer, q, keys, starts, layer.lengths, None, None, layer.keys, defer_expansion=True
        )
        return groups

    return run
