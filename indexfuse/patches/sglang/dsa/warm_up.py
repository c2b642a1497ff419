"""Check and compile DSA's kernels before the first capture."""

import functools
from typing import Any

from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

from indexfuse.hooks import PatchContext
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.common import self_check
from indexfuse.patches.common.warm_up import warm_up_front, warm_up_host_scorer, warm_up_selection
from indexfuse.patches.sglang.dsa.choice import Plan
from indexfuse.patches.sglang.dsa.front import front_of
from indexfuse.patches.sglang.start import tokens_per_decode_request, warm_up_indexer, write_keys


def _warm_up(plan: Plan, runner: Any, indexer: Any) -> None:
    cache = runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
    if plan.fused:
        warm_up_front(front_of(plan, indexer), indexer.q_lora_rank, cache, key_only=True)
    steps = tokens_per_decode_request()
    mapped = getattr(runner.attn_backend, "use_fused_topk", True)
    warm_up_selection(
        indexer.n_heads, indexer.index_topk, cache, rows_per_request=steps, to_slots=mapped, offsets=mapped
    )
    if plan.host_scorer is not None:
        warm_up_host_scorer(plan.host_scorer, indexer.index_topk, cache, to_slots=mapped)


def declare(context: PatchContext, plan: Plan) -> None:
    warm_up_indexer(context, Indexer, functools.partial(_warm_up, plan))
    spec = IndexerSpec.from_config(context.host.model_config, hadamard=plan.hadamard)
    self_check.declare(context, write_keys, scores=True, front=spec if plan.fused else None)
