"""Compile the kernels before the server captures or serves."""

from typing import Any

from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.runtime_context import get_spec

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.sglang.dsa_front import front_of
from indexfuse.patches.sglang.dsa_plan import Plan
from indexfuse.patches.sglang.engine import RUNNER
from indexfuse.patches.warm_up import warm_up_front, warm_up_host_scorer, warm_up_selection


def _warm_up(plan: Plan, runner: Any) -> None:
    indexer = next((module for module in runner.model.modules() if isinstance(module, Indexer)), None)
    if indexer is None:
        return
    cache = runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
    if plan.fused:
        warm_up_front(front_of(plan, indexer), indexer.q_lora_rank, cache, key_only=True)
    steps = {1, get_spec().speculative_num_draft_tokens or 1}
    mapped = getattr(runner.attn_backend, "use_fused_topk", True)
    warm_up_selection(
        indexer.n_heads, indexer.index_topk, cache, rows_per_request=steps, to_slots=mapped, offsets=mapped
    )
    if plan.host_scorer is not None:
        warm_up_host_scorer(plan.host_scorer, cache, to_slots=mapped)


def declare(context: PatchContext, plan: Plan) -> None:
    @context.wrap(f"{RUNNER}.init_cuda_graphs")
    def warm_up_then_capture(call: Call, self: Any) -> Any:
        _warm_up(plan, self)
        return call()
