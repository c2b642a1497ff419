"""What SGLang's indexer patches share: their set-up, warm-up, and cache."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_spec

from indexfuse.hooks import Call, PatchContext
from indexfuse.hooks.seams import resolve
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.kernels.front.reference import quantize
from indexfuse.kernels.score.scorer import MAX_BUNDLE_ROWS
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.conditions import in_use
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.targets import RUNNER


def is_on(variable: str) -> bool:
    """As SGLang reads it. A release that does not know the variable ignores it."""
    setting = getattr(envs, variable, None)
    return setting is not None and setting.is_set() and bool(setting.get())


def chosen_top_k() -> dict[str, object]:
    """For DSA and V4."""
    target, draft = get_exec().kernel.dsa_topk_backend, get_spec().speculative_dsa_topk_backend
    return {
        f"--dsa-topk-backend {target}": target != "sgl-kernel",
        f"--speculative-dsa-topk-backend {draft}": get_spec().speculative_algorithm and draft != "sgl-kernel",
    }


def tunes_top_k() -> str:
    return in_use({name: name in os.environ for name in ("SGLANG_TOPK_V2_MODE", "SGLANG_OPT_USE_TOPK_V2")})


def shared_setup(
    context: PatchContext, keeps_its_scorer: Mapping[str, object], unhandled: str = "", **of_the_family: Any
) -> Setup:
    parallel, dtype = get_parallel(), context.host.engine_config.model_config.dtype
    stock = {
        unhandled: unhandled,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_size > 1,
        "--enable-kv-cache-sharding": releases.field(parallel, "enable_kv_cache_sharding"),
        "--enable-torch-compile": get_exec().graph.enable_torch_compile,
        "--enable-nvidia-megakernel": releases.field(get_exec().kernel, "enable_nvidia_megakernel"),
        "--enable-amd-monokernel": releases.field(get_exec().kernel, "enable_amd_monokernel"),
    }
    alone = {"--enable-hisparse": get_memory().enable_hisparse, f"{dtype} activations": dtype != torch.bfloat16}
    return Setup(
        deterministic=context.host.deterministic,
        unhandled=in_use(stock),
        overlaps_batches=get_exec().overlap.enable_two_batch_overlap or releases.multiplexes(),
        why_selection_alone=in_use({**alone, **keeps_its_scorer}),
        **of_the_family,
    )


def free_multiprocessors(reserved: int = 0) -> int | None:
    """As many as stock's scorer would get now. Two-batch overlap keeps some for communication."""
    if not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
        return None
    import deep_gemm

    return int(deep_gemm.get_num_sms()) - reserved


def tokens_per_decode_request() -> set[int]:
    # Any other number shares its kernels with a power of two.
    adaptive = (2, 4, MAX_BUNDLE_ROWS) if get_spec().speculative_adaptive else ()
    return {1, get_spec().speculative_num_draft_tokens or 1, *adaptive}


def index_cache(pool: Any, indexer: Any) -> torch.Tensor:
    cache: torch.Tensor = pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
    return cache


def before_capture(context: PatchContext, kind: type, warm_up: Callable[[Any, Any], None]) -> None:
    """Calls `warm_up(model runner, its first indexer)` before the server captures or serves."""

    @context.wrap(f"{RUNNER}.init_cuda_graphs")
    def warm_up_then_capture(call: Call, self: Any) -> Any:
        indexer = next((module for module in self.model.modules() if isinstance(module, kind)), None)
        if indexer is not None:
            warm_up(self, indexer)
        return call()


def write_keys(keys: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor) -> None:
    """SGLang's own cache writer, for the self-check. This one needs no CUDA compiler."""
    write = resolve(f"{releases.INDEX_CACHE_MODULE}:_set_k_and_s_triton")
    write(cache, slots, *quantize(keys.float(), pow2_scales=False), PAGE_SIZE)
