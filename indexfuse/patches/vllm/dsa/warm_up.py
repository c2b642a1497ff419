"""Check and compile DSA's kernels before the first capture."""

from typing import Any

from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from indexfuse.hooks import PatchContext
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.common import self_check
from indexfuse.patches.common.warm_up import warm_up_front, warm_up_split_projections
from indexfuse.patches.vllm.dsa.choice import Path, Plan
from indexfuse.patches.vllm.dsa.front import front_of
from indexfuse.patches.vllm.start import warm_up_layers, write_keys
from indexfuse.patches.vllm.steps import pages_of, warm_up_scoring


def declare(context: PatchContext, plan: Plan) -> None:
    def warm_up(layer: Any, steps: range) -> None:
        if plan.path is Path.FUSED:
            cache = pages_of(layer.indexer.k_cache.kv_cache)
            warm_up_front(front_of(plan, layer), layer.indexer.q_lora_rank, cache, key_only=False)
        elif plan.path is Path.SPLIT and plan.invariant:
            warm_up_split_projections(front_of(plan, layer))
        warm_up_scoring(layer, steps)

    warm_up_layers(context, DeepseekV32Attention, warm_up)
    conventions = {"hadamard": plan.hadamard, "pow2_query_scales": True, "pow2_key_scales": True}
    spec = IndexerSpec.from_config(context.host.model_config, **conventions)
    self_check.declare(context, write_keys, scores=True, front=spec if plan.path is Path.FUSED else None)
