"""What else SGLang needs to serve DSA models before Hopper: our attention, and no plans for its own kernels."""

from collections.abc import Callable

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.mode import Mode
from indexfuse.patches.sglang.dsa import attention
from indexfuse.patches.sglang.targets import DSA_BACKEND, DSA_BACKEND_MODULE, DSA_MODULE


def _scheduler_of_nothing(call: Call) -> Callable[..., torch.Tensor]:
    """Only DeepGEMM's scorer reads the schedule, but the backend copies it into its graphs' buffers."""
    return lambda lengths, *sizes: lengths.new_empty(0)


def declare(context: PatchContext, mode: Mode) -> None:
    # Stock asks DeepGEMM.
    for module in (DSA_BACKEND_MODULE, DSA_MODULE):
        context.replace(f"{module}:resolve_num_sms")(lambda call: mode.target.multiprocessors)
    context.replace(f"{DSA_BACKEND_MODULE}:resolve_paged_mqa_logits_metadata_fn")(_scheduler_of_nothing)
    # Stock's top-k, whose module needs Hopper's clusters, never runs.
    context.wrap(f"{DSA_BACKEND}._build_topk_v2_plan")(lambda call: None)
    attention.declare_kernels(context, mode)
