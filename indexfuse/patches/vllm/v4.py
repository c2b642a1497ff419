"""V4's queries, scoring and selection. vLLM's compressor keeps writing the keys.

Its shortcut for short eager steps stays too: it gives the same order.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.attention import DeepseekV4Attention

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.v4_queries import QueryEncoder
from indexfuse.patches.common.warm_up import warm_up
from indexfuse.patches.vllm import selection_alone
from indexfuse.patches.vllm.start import before_capture, other_scorers, shared_setup
from indexfuse.patches.vllm.steps import pages_of, reserve_scratch, step_of
from indexfuse.patches.vllm.targets import V4_PACKAGE, V4_QUERIES, V4_SCORING_OP


def setup_of(context: PatchContext) -> Setup:
    return shared_setup(context, V4_PACKAGE, other_scorers(context.host.engine_config), stock_hadamard=False)


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode) -> None:
    # It has no weights of its own, so one serves every layer.
    layer, encoder = LayerIndexer(spec, mode), QueryEncoder(mode.target, hadamard=False)

    def warm_up_layer(attention: Any, rows_per_request: range) -> None:
        indexer = attention.indexer
        own = LayerIndexer(replace(spec, heads=indexer.n_head, top_k=indexer.topk_tokens), mode)
        warm_up(own, lambda: pages_of(indexer.k_cache.kv_cache), rows_per_request)
        if mode.scores:
            encoder.warm_up(indexer.n_head, attention.indexer_rotary_emb.cos_sin_cache, torch.int64)

    def encode_queries(
        call: Call, positions: torch.Tensor, index_q: torch.Tensor, index_q_cos_sin_cache: torch.Tensor,
        index_weights: torch.Tensor, index_weights_softmax_scale: float, index_weights_head_scale: float,
    ) -> Any:  # fmt: skip
        scale = index_weights_softmax_scale * index_weights_head_scale
        return encoder(index_q, index_weights, scale, index_q_cos_sin_cache, positions)

    def score_and_select(
        call: Call, self: Any, hidden_states: torch.Tensor, q_quant: torch.Tensor, weights: torch.Tensor
    ) -> Any:
        # A draft model of another family has this op too.
        if self.compress_ratio != GROUP_SIZE:
            return call()
        if isinstance(get_forward_context().attn_metadata, dict):
            out = self.topk_indices_buffer[: hidden_states.shape[0], : self.topk_tokens]
            layer.select(
                step_of(self.k_cache.prefix, mode), q_quant, weights, pages_of(self.k_cache.kv_cache), out
            )
        else:
            reserve_scratch(mode, hidden_states.device)
        return self.topk_indices_buffer

    if mode.scores:
        context.replace(V4_SCORING_OP, ignores=["k"])(score_and_select)
        # An FP4 cache gets the selection alone.
        context.replace(V4_QUERIES, ignores=["use_fp4", "weights_out_dtype"])(encode_queries)
    else:
        selection_alone.declare(context, layer)
    before_capture(context, DeepseekV4Attention, warm_up_layer)
