"""Replace the DSA indexer's front, scoring and selection in SGLang."""

import functools
from dataclasses import replace
from typing import Any

from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

from indexfuse.hooks import PatchContext
from indexfuse.indexer.families.dsa_layer import DSALayer
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.common.linear import weights_reader
from indexfuse.patches.common.warm_up import OFFSETS, POSITIONS, SLOTS, warm_up
from indexfuse.patches.sglang import start
from indexfuse.patches.sglang.dsa import front, portable, selection, selection_alone
from indexfuse.patches.sglang.dsa.choice import setup_of

__all__ = ["declare", "setup_of"]


def _build(spec: IndexerSpec, mode: Mode, indexer: Any) -> LayerIndexer:
    """Sizes come from the module, because a draft model's may differ from the config's."""
    spec = replace(spec, heads=indexer.n_heads, top_k=indexer.index_topk, q_lora_rank=indexer.q_lora_rank)
    if mode.front is not Front.FUSED:
        return LayerIndexer(spec, mode, start.deep_gemm_scores)
    rotary, norm_eps = indexer.rotary_emb, indexer.k_norm.variance_epsilon
    rope = {"rope_dim": indexer.rope_head_dim, "rope_interleaved": not rotary.is_neox_style}
    return DSALayer(
        replace(spec, encoding=replace(spec.encoding, **rope, norm_eps=norm_eps)),
        mode,
        weights_reader(indexer, lambda: rotary.cos_sin_cache),
        side_stream=indexer.alt_stream,
        engine_scorer=start.deep_gemm_scores,
    )


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode) -> None:
    layers: Layers[Any] = Layers(functools.partial(_build, spec, mode))

    def warm_up_layer(runner: Any, indexer: Any) -> None:
        forms = (SLOTS, OFFSETS) if getattr(runner.attn_backend, "use_fused_topk", True) else (POSITIONS,)
        cache = start.index_cache(runner.token_to_kv_pool, indexer)
        warm_up(layers[indexer], cache, start.tokens_per_decode_request(), forms)

    start.before_capture(context, Indexer, warm_up_layer)
    if mode.scores:
        front.declare(context, mode, layers)
        selection.declare(context, layers)
    else:
        selection_alone.declare(context, LayerIndexer(spec, mode))
    if mode.portable:
        portable.declare(context, mode)
