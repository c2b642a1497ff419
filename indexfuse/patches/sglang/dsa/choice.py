"""What SGLang's arguments mean for a DSA indexer."""

from sglang.srt.runtime_context import get_disagg, get_exec, get_lora, get_memory, get_model, get_parallel

from indexfuse.hooks import Host, PatchContext
from indexfuse.patches.common.choice import SPLIT_IS_SET, Setup
from indexfuse.patches.common.conditions import has_usual_latents, in_use, weight_blocks
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.dsa.attention import other_backends
from indexfuse.patches.sglang.start import offers_deep_gemm, shared_setup

# These load parameters by the names that a stock server gave them.
_STOCK_LAYOUT_FORMATS = ("sharded_state", "remote", "remote_instance")
_INDEXER_LORA_NAMES = ("all", "wq_b", "wk", "weights_proj")


def setup_of(context: PatchContext) -> Setup:
    host = context.host
    stock_fuses, stock_hadamard = releases.stock_front(host.engine_config.model_config.hf_text_config)
    why_split = SPLIT_IS_SET if context.settings.split else _why_split(host, stock_fuses)
    return shared_setup(
        context,
        _other_indexers(),
        not_portable=in_use(_needs_stock_kernels(host, why_split)),
        why_split=why_split,
        stock_hadamard=stock_hadamard,
        why_stock_basis="" if releases.CAN_CHOOSE_FRONT else "a release before 1.0",
        shares_pages=in_use(_page_sharing()),
        offers_scorer=offers_deep_gemm(),
    )


def _other_indexers() -> dict[str, bool]:
    return {
        "--enable-dsa-cache-layer-split": get_parallel().enable_dsa_cache_layer_split,
        "--enable-fp4-indexer": releases.field(get_exec().kernel, "enable_fp4_indexer"),
        "--enable-flashindexer": releases.field(get_exec().kernel, "enable_flashindexer"),
    }


def _needs_stock_kernels(host: Host, why_split: str) -> dict[str, bool]:
    kernel = get_exec().kernel
    return {
        "a release before 1.0.1": not releases.CAN_BE_PORTABLE,
        "these MLA sizes": not has_usual_latents(host.model_config),
        # SGLang's kernels for these two have FP8 instructions.
        f"the split path ({why_split})": bool(why_split),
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


def _why_split(host: Host, stock_fuses: bool) -> str:
    lora = get_lora()
    if lora.enable_lora or lora.lora_paths:
        # Without a list, the adapters decide, and they are read after the model is built.
        targets = lora.lora_target_modules or ["all"]
        if any(name.rpartition(".")[2] in _INDEXER_LORA_NAMES for name in targets):
            return "LoRA may target the indexer"
    if stock_fuses:
        return ""
    if not releases.CAN_CHOOSE_FRONT:
        return "this release cannot fuse this model"
    # SGLang's fused loader reads bf16 and block-FP8, and would copy anything else raw.
    method = host.engine_config.model_config.quantization
    is_fp8_checkpoint = bool(host.model_config.get("quantization_config"))
    if method not in (None, "fp8") or (is_fp8_checkpoint and not weight_blocks(host)):
        return f"wk may be quantised as {method}, without FP8 blocks"
    if get_model().load_format in _STOCK_LAYOUT_FORMATS or get_model().weight_cache_mode != "off":
        return "the weights come in stock's split layout"
    if get_model().remote_instance_weight_loader_start_seed_via_transfer_engine:
        return "other servers read the weights in stock's split layout"
    return ""
