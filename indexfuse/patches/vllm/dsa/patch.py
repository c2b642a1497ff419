"""Replace the DSA indexer's front, scoring and selection in vLLM."""

import functools
from dataclasses import replace
from typing import Any

from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import PatchContext
from indexfuse.indexer.config import UnsupportedModelError
from indexfuse.indexer.families.dsa_layer import DSALayer
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.patches.common.layers import Layers, leave_to_stock
from indexfuse.patches.common.linear import weights_reader
from indexfuse.patches.common.rope_table import table_reader
from indexfuse.patches.common.warm_up import warm_up
from indexfuse.patches.vllm import selection_alone
from indexfuse.patches.vllm.dsa import front, selection
from indexfuse.patches.vllm.dsa.choice import setup_of
from indexfuse.patches.vllm.engine import ENGINE
from indexfuse.patches.vllm.start import before_capture
from indexfuse.patches.vllm.steps import pages_of

__all__ = ["declare", "setup_of"]


def _build(context: PatchContext, spec: IndexerSpec, mode: Mode, attention: Any) -> LayerIndexer | None:
    """From the module's own sizes, which a draft model's may change. None if stock must serve it."""
    indexer, rotary = attention.indexer, attention.indexer_rope_emb
    rope = {"rope_dim": indexer.rope_dim, "rope_interleaved": attention._index_rope_interleave}
    sizes = {"heads": indexer.n_head, "top_k": indexer.topk_tokens, "q_lora_rank": indexer.q_lora_rank}
    try:
        if indexer.head_dim != HEAD_DIM:
            raise UnsupportedModelError(f"index_head_dim is {indexer.head_dim}, not {HEAD_DIM}")
        spec = replace(spec, **sizes, encoding=replace(spec.encoding, **rope, norm_eps=indexer.k_norm.eps))
    except UnsupportedModelError as reason:
        leave_to_stock(context, ENGINE, str(reason))
        return None
    if mode.front is Front.ENGINE and not mode.portable:
        return LayerIndexer(spec, mode)
    cos_sin = table_reader(context, ENGINE, mode, lambda: rotary.cos_sin_cache)
    return DSALayer(spec, mode, weights_reader(indexer, cos_sin))


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode) -> None:
    layers: Layers[Any] = Layers(functools.partial(_build, context, spec, mode))

    def warm_up_layer(attention: Any, rows_per_request: range) -> None:
        if layer := layers[attention]:
            warm_up(layer, lambda: pages_of(attention.indexer.k_cache.kv_cache), rows_per_request)

    before_capture(context, DeepseekV32Attention, warm_up_layer)
    if mode.front is not Front.ENGINE:
        front.declare(context, layers)
    # vLLM scores and selects in functions that are not told their layer.
    (selection if mode.scores else selection_alone).declare(context, LayerIndexer(spec, mode))
    if mode.portable:
        # Older releases lack what it imports.
        from indexfuse.patches.vllm.dsa import portable

        portable.declare(context, mode, layers)
