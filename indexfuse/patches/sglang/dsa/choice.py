"""What SGLang's arguments mean for a DSA indexer."""

from typing import Any

from sglang.srt.runtime_context import (
    get_disagg,
    get_exec,
    get_lora,
    get_memory,
    get_model,
    get_observability,
    get_parallel,
)

from indexfuse.hooks import Host, PatchContext
from indexfuse.patches.common.choice import SPLIT_IS_SET, Setup
from indexfuse.patches.common.conditions import has_usual_latents, in_use, on_rocm
from indexfuse.patches.sglang import releases, start
from indexfuse.patches.sglang.dsa.attention import other_backends

_INDEXER_LORA_NAMES = {"wq_b", "wk", "weights_proj"}


def setup_of(context: PatchContext, config: Any = None) -> Setup:
    """`config` is a draft model's. By default it is the target's."""
    host, kernel = context.host, get_exec().kernel
    stock_fuses, stock_hadamard = releases.stock_front(config or host.engine_config.model_config.hf_text_config)
    keeps_its_front = in_use(_needs_the_modules(stock_fuses))
    why_split = SPLIT_IS_SET if context.settings.split else _why_split(stock_fuses, keeps_its_front)
    top_k = {
        **start.chosen_top_k(),
        "SGLANG_OPT_USE_PREFILL_LITE_TOPK": start.is_on("SGLANG_OPT_USE_PREFILL_LITE_TOPK"),
        "--enable-dsa-fused-indexer": on_rocm() and releases.field(kernel, "enable_dsa_fused_indexer"),
    }
    return start.shared_setup(
        context,
        _other_scorers(),
        in_use({"--enable-dsa-cache-layer-split": get_parallel().enable_dsa_cache_layer_split}),
        chosen_top_k=in_use(top_k),
        without_effect=start.tunes_top_k(),
        not_portable=in_use(_needs_stock_kernels(host, why_split or keeps_its_front)),
        why_engine_front="" if why_split else keeps_its_front,
        why_split=why_split,
        stock_hadamard=stock_hadamard,
        why_stock_basis="" if releases.CAN_CHOOSE_FRONT else "a release before 1.0",
        shares_pages=in_use(_page_sharing()),
    )


def _other_scorers() -> dict[str, object]:
    kernel = get_exec().kernel
    scorer = kernel.dsa_paged_mqa_logits_backend
    return {
        "--enable-fp4-indexer": releases.field(kernel, "enable_fp4_indexer"),
        "--enable-flashindexer": releases.field(kernel, "enable_flashindexer"),
        f"--dsa-paged-mqa-logits-backend {scorer}": scorer != "auto",
        **{
            name: start.is_on(name)
            for name in ("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "SGLANG_DSA_INDEXER_BF16_LOGITS")
        },
    }


def _needs_stock_kernels(host: Host, why_its_front: str) -> dict[str, bool]:
    kernel = get_exec().kernel
    return {
        "a release before 1.0.1": not releases.CAN_BE_PORTABLE,
        "these MLA sizes": not has_usual_latents(host.model_config),
        # SGLang's kernels for these two have FP8 instructions.
        f"the engine's front ({why_its_front})": bool(why_its_front),
        "a KV cache other than bf16": get_model().kv_cache_dtype not in ("auto", "bf16", "bfloat16"),
        "an attention backend other than dsa": kernel.attention_backend != "dsa",
        **other_backends(kernel),
    }


def _page_sharing() -> dict[str, object]:
    memory = get_memory()
    return {
        "--disaggregation-mode": get_disagg().disaggregation_mode != "null",
        "--hicache-storage-backend": memory.hicache_storage_backend,
        "--enable-lmcache": memory.enable_lmcache,
        "--enable-flexkv": memory.enable_flexkv,
        "--enable-unified-cache-external-linker": memory.enable_unified_cache_external_linker,
    }


def _needs_the_modules(stock_fuses: bool) -> dict[str, object]:
    """Our front reads the projections' weights in place, where these need each module to be called."""
    lora, offload, debug = get_lora(), get_exec().offload, get_observability()
    has_lora = lora.enable_lora or lora.lora_paths
    return {
        # Without a list, the adapters decide, and they are read after the model is built.
        "LoRA may target the indexer": has_lora
        and not stock_fuses
        and "all" in (lora.lora_target_modules or ["all"]),
        "offloaded weights": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        "forward hooks": debug.forward_hooks or debug.debug_tensor_dump_output_folder,
    }


def _why_split(stock_fuses: bool, keeps_its_front: str) -> str:
    """Where stock fuses, the split path has other parameter names. So there it serves only if stock cannot."""
    lora = get_lora()
    targets = {name.rpartition(".")[2] for name in lora.lora_target_modules or ()}
    if (lora.enable_lora or lora.lora_paths) and targets & _INDEXER_LORA_NAMES:
        return "LoRA targets the indexer"
    if stock_fuses:
        return ""
    return keeps_its_front if releases.CAN_CHOOSE_FRONT else "this release cannot fuse this model"
