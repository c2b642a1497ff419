"""What else SGLang needs to serve DSA models before Hopper: our attention, and no plans for its own kernels."""

from collections.abc import Callable

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.launch import target_of
from indexfuse.patches.sglang.dsa import attention as dsa_attention
from indexfuse.patches.sglang.dsa.invariant import BACKEND
from indexfuse.patches.sglang.dsa.patch import INDEXER


def _scheduler_of_nothing(call: Call) -> Callable[..., torch.Tensor]:
    """Only DeepGEMM's scorer reads the schedule, but the backend copies it into its graphs' buffers."""
    return lambda lengths, *sizes: lengths.new_empty(0)


def declare(context: PatchContext) -> None:
    backend_module, indexer_module = (target.partition(":")[0] for target in (BACKEND, INDEXER))
    runner = context.host.engine_config

    @context.replace(f"{backend_module}:resolve_num_sms")
    @context.replace(f"{indexer_module}:resolve_num_sms")
    def count_without_deep_gemm(call: Call) -> int:
        return target_of(torch.device(runner.device)).multiprocessors

    context.replace(f"{backend_module}:resolve_paged_mqa_logits_metadata_fn")(_scheduler_of_nothing)
    # Stock's top-k, whose module needs Hopper's clusters, never runs.
    context.wrap(f"{BACKEND}._build_topk_v2_plan")(lambda call: None)
    dsa_attention.declare_kernels(context)
