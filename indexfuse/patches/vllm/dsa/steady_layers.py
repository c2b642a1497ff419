"""vLLM's own layers that round by the step's size, or unlike a module, even in its invariant mode."""

from typing import Any

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.targets import DSA_MODULE, GROUPED_ROUTING

# For more tokens, a router of one group, such as GLM-5's, takes another kernel. That one gets an expert's
# weight back by subtracting its bias from the biased score, which rounds it.
ROUTED_TOKENS = 1024


def _keep_one_gemm(call: Call, self: Any) -> None:
    """V3.2's bf16 projection would change its kernel above 16 tokens."""
    call()
    self._use_min_latency_gemm = False


def _keep_the_checkpoints_scales(call: Call, self: Any, layer: Any) -> None:
    """vLLM would quantise the matrix anew, with powers of two, and no module would have those weights."""
    if getattr(layer, "prefix", "").endswith(".indexer.wq_b"):
        self.use_deep_gemm_e8m0 = False
    call()


def _keep_one_router(
    call: Call, hidden_states: torch.Tensor, gating_output: torch.Tensor, num_expert_group: int,
    is_padding: torch.Tensor | None,
) -> Any:  # fmt: skip
    if num_expert_group > 1 or len(gating_output) <= ROUTED_TOKENS:
        return call()
    routed = []
    for first in range(0, len(gating_output), ROUTED_TOKENS):
        rows = slice(first, first + ROUTED_TOKENS)
        padding = None if is_padding is None else is_padding[rows]
        routed.append(
            call(hidden_states=hidden_states[rows], gating_output=gating_output[rows], is_padding=padding)
        )
    return tuple(map(torch.cat, zip(*routed, strict=True)))


def declare(context: PatchContext) -> None:
    context.wrap(f"{DSA_MODULE}:DeepSeekV2FusedQkvAProjLinear.__init__")(_keep_one_gemm)
    context.wrap(f"{releases.BLOCK_FP8_LINEAR}.process_weights_after_loading")(_keep_the_checkpoints_scales)
    context.wrap(GROUPED_ROUTING)(_keep_one_router)
