"""SGLang's QSA query kernel, its scorer, which is written in TileLang, and its selector."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from sglang.kernels.ops.attention.qsa_indexer import qsa_index_q_norm_rope_store
from sglang.srt.layers.attention.qsa import mqa
from sglang.srt.layers.attention.qsa.kernel import gather_qsa_compressed_keys
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.families.qsa import qsa_weights
from indexfuse.kernels.common.layout import GROUP_ROPE_DIM, GROUP_SIZE, HEAD_DIM
from indexfuse.patches.common.harness.baseline import Keys, Projected, Scorer, Select

TILELANG_HEADS = 8


class Baseline(Scorer):
    def __init__(self) -> None:
        if not mqa.HAS_TILELANG:
            raise RuntimeError("SGLang's QSA baseline needs TileLang. Its torch fallback would flatter us.")

    def queries(self, layer: Keys, projected: Projected) -> Callable[[], Queries]:
        """The same launch stores each token's raw key."""
        q, _, positions, cos_sin = projected
        (tokens, heads), weights = q.shape[:2], qsa_weights(q)
        state = (
            torch.arange(tokens, device=q.device),
            q.new_empty(tokens, HEAD_DIM),
            positions.new_empty(tokens, 3),
        )
        axes, gain = positions.new_zeros(GROUP_ROPE_DIM // 2, dtype=torch.int32), q.new_zeros(HEAD_DIM)
        inputs = (
            F.pad(q.flatten(1), (0, HEAD_DIM)),
            positions,
            cos_sin,
            axes,
            gain,
            *state,
            heads,
            GROUP_ROPE_DIM,
        )
        options = {
            "q_heads_padded": None if layer.is_prefill else TILELANG_HEADS,
            "out_dtype": layer.cache.dtype,
        }
        return lambda: (qsa_index_q_norm_rope_store(*inputs, 1e-6, True, **options), weights)

    def select(self, layer: Keys) -> Select:
        return _prefill(layer) if layer.is_prefill else _decode(layer)


def _decode(layer: Keys) -> Select:
    table = layer.block_table.repeat_interleave(layer.rows_per_request, dim=0)
    keys = (layer.cache.unsqueeze(2), table, layer.lengths, table.shape[1] * layer.cache.shape[1])

    def run(q: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        indexer = SimpleNamespace(block_topk=layer.top_k, index_n_heads=weights.shape[1])
        groups: torch.Tensor = QSAIndexer.select_decode_tokens(
            indexer, q, *keys, None, None, defer_expansion=True, rows_per_request=layer.rows_per_request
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
