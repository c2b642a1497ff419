"""Compile the kernels before vLLM captures, and before its JIT monitor starts to watch."""

from typing import Any

import torch
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.vllm.dsa_front import front_of, pages_of
from indexfuse.patches.vllm.dsa_plan import Path, Plan
from indexfuse.patches.vllm.engine import WORKER
from indexfuse.patches.warm_up import warm_up_front, warm_up_selection


@torch.inference_mode()
def _warm_up(plan: Plan, config: Any) -> None:
    layers = [
        layer
        for layer in config.compilation_config.static_forward_context.values()
        if isinstance(layer, DeepseekV32Attention) and layer.indexer is not None
    ]
    # The last may belong to the draft model, whose weights can have another format.
    for layer in layers[:1] + layers[1:][-1:]:
        indexer = layer.indexer
        cache = pages_of(indexer.k_cache.kv_cache)
        if plan.path is Path.FUSED:
            warm_up_front(front_of(plan, layer), indexer.q_lora_rank, cache, key_only=False)
        steps = range(1, config.num_speculative_tokens + 2)
        warm_up_selection(
            indexer.n_head, indexer.topk_tokens, cache, rows_per_request=steps, to_slots=False, offsets=False
        )


def declare(context: PatchContext, plan: Plan) -> None:
    @context.wrap(f"{WORKER}.compile_or_warm_up_model")
    def warm_up_then_capture(call: Call, self: Any) -> Any:
        _warm_up(plan, self.vllm_config)
        return call()
