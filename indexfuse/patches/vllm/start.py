"""What vLLM's indexer patches share at start-up: their set-up, warm-up and self-check."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import _custom_ops

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_SIZE
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.conditions import in_use
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.targets import WORKER


def shared_setup(
    context: PatchContext, package: str, *, fp4_cache: bool = False, **of_the_family: Any
) -> Setup:
    parallel, model = context.host.engine_config.parallel_config, context.host.engine_config.model_config
    model_class, _ = model.registry.resolve_model_cls(model.architectures, model_config=model)
    features = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "an FP4 index cache": fp4_cache,
        f"{model.dtype} activations": model.dtype != torch.bfloat16,
        # Any other class would never reach the seams, while the log said "applied".
        "another model implementation": not any(
            base.__module__.startswith(f"{package}.") for base in model_class.__mro__
        ),
    }
    return Setup(deterministic=context.host.deterministic, unhandled=in_use(features), **of_the_family)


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
