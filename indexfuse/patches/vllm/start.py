"""What vLLM's indexer patches share at start-up: their set-up, warm-up and self-check."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm import _custom_ops, envs
from vllm.v1.attention.backends.mla.indexer import dsa_indexer_uses_fp4

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_SIZE
from indexfuse.kernels.select.paged import SMALL_SCRATCH_BYTES
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.conditions import in_use
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.targets import WORKER

_SCORE_CAPS = ("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB")
_TUNE_TOP_K = ("VLLM_USE_FUSED_MQA_TOPK", "VLLM_ROCM_PARALLEL_INDEX_TOPK")


def shared_setup(
    context: PatchContext, package: str, keeps_its_scorer: Mapping[str, object], **of_the_family: Any
) -> Setup:
    config = context.host.engine_config
    parallel, model, top_k = (
        config.parallel_config,
        config.model_config,
        config.kernel_config.sparse_indexer_topk_backend,
    )
    model_class, _ = model.registry.resolve_model_cls(model.architectures, model_config=model)
    stock = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        # Any other class would never reach the seams, while the log said "applied".
        "another model implementation": not any(
            base.__module__.startswith(f"{package}.") for base in model_class.__mro__
        ),
    }
    # An operator's cap on stock's scores holds for ours.
    caps = [
        max(getattr(envs, name, 0) << 20, SMALL_SCRATCH_BYTES) for name in _SCORE_CAPS if name in os.environ
    ]
    return Setup(
        deterministic=context.host.deterministic,
        unhandled=in_use(stock),
        overlaps_batches=parallel.use_ubatching,
        chosen_top_k=in_use({f"sparse_indexer_topk_backend={top_k}": top_k != "auto"}),
        without_effect=in_use({name: name in os.environ for name in _TUNE_TOP_K}),
        why_selection_alone=in_use(
            {f"{model.dtype} activations": model.dtype != torch.bfloat16, **keeps_its_scorer}
        ),
        **{"reserved_bytes": min(caps, default=None), **of_the_family},
    )


def other_scorers(config: Any) -> dict[str, object]:
    """For DSA and V4."""
    return {
        "an FP4 index cache": dsa_indexer_uses_fp4(config),
        "indexer_logits_dtype=bfloat16": getattr(config.attention_config, "indexer_logits_dtype", "")
        == "bfloat16",
        "this release shares a prefill's scoring between its ranks": releases.shares_scoring(config),
    }


def before_capture(context: PatchContext, kind: type, warm_up: Callable[[Any, range], None]) -> None:
    """Calls `warm_up(attention layer, tokens per decode request)` before vLLM captures or watches its JIT."""

    @torch.inference_mode()
    def warm_up_all(config: Any) -> None:
        known = config.compilation_config.static_forward_context.values()
        layers: list[Any] = [layer for layer in known if isinstance(layer, kind)]
        layers = [layer for layer in layers if layer.indexer is not None]
        # The last may belong to the draft model, whose weights can have another format.
        for layer in layers[:1] + layers[1:][-1:]:
            warm_up(layer, range(1, releases.most_decode_tokens(config) + 1))

    @context.wrap(f"{WORKER}.compile_or_warm_up_model")
    def warm_up_then_capture(call: Call, self: Any) -> Any:
        warm_up_all(self.vllm_config)
        return call()

    def warm_up_again(call: Call, self: Any) -> None:
        # The final cache may need another offset width.
        call()
        warm_up_all(self.vllm_config)

    if releases.HAS_EXTENSIBLE_CACHE:
        context.wrap(f"{WORKER}.extend_kv_cache")(warm_up_again)


def write_keys(keys: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor) -> None:
    """vLLM's own cache writer, for the self-check."""
    _custom_ops.indexer_k_quant_and_cache(keys, cache.view(len(cache), PAGE_SIZE, -1), slots, HEAD_DIM, "ue8m0")
