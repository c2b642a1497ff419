"""Compile every kernel variant that this server can reach, before it captures or serves."""

import itertools
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.runtime_context import get_spec

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.layout import HEAD_DIM
from indexfuse.kernels.prepare import prepare, prepare_keys
from indexfuse.patches.sglang.dsa_front import key_arguments
from indexfuse.patches.sglang.dsa_plan import Plan
from indexfuse.patches.sglang.dsa_selection import StepRows, select, unused_queries
from indexfuse.patches.sglang.engine import RUNNER


def warm_up(plan: Plan, indexer: Any, cache: torch.Tensor, drafts: int) -> None:
    """The calls skip slot -1 and have empty rows, so the cache stays as it is."""
    device, heads = cache.device, indexer.n_heads
    if plan.fused:
        padding = torch.full((1,), -1, dtype=torch.int64, device=device)
        arguments = key_arguments(indexer, padding, padding, cache)
        key, gates = torch.zeros(1, HEAD_DIM + heads, dtype=torch.float32, device=device).split(
            [HEAD_DIM, heads], 1
        )
        q = torch.zeros(1, heads, HEAD_DIM, dtype=torch.bfloat16, device=device)
        prepare(plan.encoding(indexer), q, key, gates, **arguments)
        prepare_keys(plan.encoding(indexer), key, **arguments)

    # Each row could fill the whole scratch, which brings in the overflow kernel.
    zeros = torch.zeros(2, dtype=torch.int32, device=device)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device).expand(2, 1)
    tight_plan = Plan(plan.fused, plan.hadamard, scratch_bytes=64 * 4)
    steps = [(None, 1), (None, drafts), (zeros, 1)]
    mappings = [(None, None), (table, None), (None, zeros)]
    for (requests, rows_per_request), (slot_table, offsets) in itertools.product(steps, mappings):
        if offsets is None or requests is not None:
            rows = StepRows(slice(0, 2), table, zeros, requests, rows_per_request, slot_table, offsets)
            chosen_plan = tight_plan if requests is None else plan
            select(chosen_plan, indexer.index_topk, *unused_queries(2, heads, device), cache, rows)


def declare(context: PatchContext, plan: Plan) -> None:
    @context.wrap(f"{RUNNER}.init_cuda_graphs")
    def warm_up_then_capture(call: Call, self: Any) -> Any:
        indexer = next((module for module in self.model.modules() if isinstance(module, Indexer)), None)
        if indexer is not None:
            cache = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
            warm_up(plan, indexer, cache, get_spec().speculative_num_draft_tokens or 1)
        return call()
