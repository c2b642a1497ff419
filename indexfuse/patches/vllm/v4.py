"""V4's scoring and selection. vLLM's shortcut for short eager steps stays: it gives the same order."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.attention import DeepseekV4Attention
from vllm.v1.attention.backends.mla.indexer import dsa_indexer_uses_fp4

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import GROUP_SIZE
from indexfuse.patches.common import self_check
from indexfuse.patches.common.choice import scores_too
from indexfuse.patches.common.conditions import require_stock_basis
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm import selection_alone as host_scores
from indexfuse.patches.vllm.start import refuse_other_modes, warm_up_layers, write_keys
from indexfuse.patches.vllm.steps import Selector, pages_of, warm_up_scoring
from indexfuse.patches.vllm.v4_indexer import SCORING_OP


def declare(context: PatchContext) -> None:
    config = context.host.engine_config
    refuse_other_modes(config, "vllm.models.deepseek_v4", fp4_cache=dsa_indexer_uses_fp4(config))
    require_stock_basis(context.settings, stock_hadamard=False)
    if scores_too(context, releases.why_host_scorer(config)):
        _replace_scoring_op(context)
        warm_up_layers(context, DeepseekV4Attention, warm_up_scoring)
        self_check.declare(context, write_keys, scores=True)
    else:
        host_scores.declare(context, DeepseekV4Attention)


def _replace_scoring_op(context: PatchContext) -> None:
    selector = Selector(context.settings.scratch_bytes)

    @context.replace(SCORING_OP, ignores=["k"])
    def score_and_select(
        call: Call, self: Any, hidden_states: torch.Tensor, q_quant: torch.Tensor, weights: torch.Tensor
    ) -> Any:
        # A draft model of another family has this op too.
        if self.compress_ratio != GROUP_SIZE:
            return call()
        metadata, k_cache = get_forward_context().attn_metadata, self.k_cache
        if isinstance(metadata, dict):
            out = self.topk_indices_buffer[: len(hidden_states), : self.topk_tokens]
            selector.select(metadata[k_cache.prefix], q_quant, weights, pages_of(k_cache.kv_cache), out)
        else:
            selector.reserve_scratch(hidden_states.device)
        return self.topk_indices_buffer
