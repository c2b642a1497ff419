"""Compile DSA's kernels before the first capture."""

from typing import Any

from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import PatchContext
from indexfuse.patches.vllm.dsa_front import front_of
from indexfuse.patches.vllm.dsa_plan import Path, Plan
from indexfuse.patches.vllm.selector import pages_of
from indexfuse.patches.vllm.start import warm_up_layers
from indexfuse.patches.warm_up import warm_up_front, warm_up_selection


def declare(context: PatchContext, plan: Plan) -> None:
    def warm_up(layer: Any, steps: range) -> None:
        indexer = layer.indexer
        cache = pages_of(indexer.k_cache.kv_cache)
        if plan.path is Path.FUSED:
            warm_up_front(front_of(plan, layer), indexer.q_lora_rank, cache, key_only=False)
        warm_up_selection(
            indexer.n_head, indexer.topk_tokens, cache, rows_per_request=steps, to_slots=False, offsets=False
        )

    warm_up_layers(context, DeepseekV32Attention, warm_up)
