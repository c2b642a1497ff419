"""What SGLang's indexer patches share at start-up: the modes that they refuse, their warm-up and self-check."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_spec

from indexfuse.hooks import Call, PatchContext
from indexfuse.hooks.seams import resolve
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.kernels.front import reference
from indexfuse.patches.common.conditions import refuse_modes
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.engine import RUNNER


def refuse_other_modes(context: PatchContext, of_this_family: Mapping[str, object]) -> None:
    parallel, dtype = get_parallel(), context.host.engine_config.model_config.dtype
    refuse_modes(
        {
            "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_size > 1,
            "--enable-kv-cache-sharding": releases.field(parallel, "enable_kv_cache_sharding"),
            "--enable-hisparse": get_memory().enable_hisparse,
            "--enable-torch-compile": get_exec().graph.enable_torch_compile,
            "--enable-nvidia-megakernel": releases.field(get_exec().kernel, "enable_nvidia_megakernel"),
            f"{dtype} activations": dtype != torch.bfloat16,
            **of_this_family,
        }
    )


def tokens_per_decode_request() -> set[int]:
    return {1, get_spec().speculative_num_draft_tokens or 1}


def warm_up_indexer(context: PatchContext, kind: type, warm_up: Callable[[Any, Any], None]) -> None:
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
    write(cache, slots, *reference.quantize(keys.float(), pow2_scales=False), PAGE_SIZE)
