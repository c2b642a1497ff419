"""What the DSA patch does for one server: fused or split, and in which cache basis."""

from dataclasses import dataclass

from sglang.srt.runtime_context import get_disagg, get_exec, get_lora, get_memory, get_model, get_parallel

from indexfuse.hooks import PatchContext
from indexfuse.kernels.select.gathered import HostScorer
from indexfuse.patches.common.choice import is_portable, require_portable, scores_too
from indexfuse.patches.common.conditions import cache_basis, require_stock_basis, weight_blocks
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.deep_gemm import host_scorer
from indexfuse.patches.sglang.dsa.invariant import other_backends
from indexfuse.patches.sglang.start import refuse_other_modes

# These load parameters by the names that a stock server gave them.
_STOCK_LAYOUT_FORMATS = ("sharded_state", "remote", "remote_instance")
_INDEXER_LORA_NAMES = ("all", "wq_b", "wk", "weights_proj")


@dataclass(frozen=True)
class Plan:
    fused: bool
    hadamard: bool
    scratch_bytes: int
    host_scorer: HostScorer | None
    # Whether each GEMM must round alike at every size. Our fastest serve only small steps.
    invariant: bool
    # Whether wk and weights_proj are one parameter where stock has two.
    renames_parameters: bool


def make_plan(context: PatchContext) -> Plan | None:
    """None if only the selection is replaced."""
    refuse_other_modes(context, _other_indexers())
    stock_fuses, stock_hadamard = _stock_front(context)
    scores = scores_too(context)
    if not (scores and releases.CAN_CHOOSE_FRONT):
        require_stock_basis(context.settings, stock_hadamard)
    if not scores:
        return None
    hadamard = cache_basis(context.settings, stock_hadamard, _page_sharing())

    why_split = why_split_path(context)
    if portable := is_portable(context):
        require_portable(context, "1.0.1", _needs_stock_kernels(why_split))
    context.note(f"split path: {why_split}" if why_split else "fused")
    context.note("Hadamard basis" if hadamard else "plain basis")
    return Plan(
        fused=not why_split,
        hadamard=hadamard,
        scratch_bytes=context.settings.scratch_bytes,
        host_scorer=None if portable else host_scorer(context),
        invariant=context.host.deterministic,
        renames_parameters=not why_split and not stock_fuses,
    )


def _other_indexers() -> dict[str, bool]:
    return {
        "--enable-dsa-cache-layer-split": get_parallel().enable_dsa_cache_layer_split,
        "--enable-fp4-indexer": releases.field(get_exec().kernel, "enable_fp4_indexer"),
        "--enable-flashindexer": releases.field(get_exec().kernel, "enable_flashindexer"),
    }


def _needs_stock_kernels(why_split: str) -> dict[str, bool]:
    kernel = get_exec().kernel
    return {
        # SGLang's kernels for these two have FP8 instructions.
        f"the split path ({why_split})": bool(why_split),
        "a KV cache other than bf16": get_model().kv_cache_dtype not in ("auto", "bf16", "bfloat16"),
        "an attention backend other than dsa": kernel.attention_backend != "dsa",
        **other_backends(kernel),
    }


def _page_sharing() -> list[str]:
    memory = get_memory()
    routes = {
        "--disaggregation-mode": get_disagg().disaggregation_mode != "null",
        "--hicache-storage-backend": memory.hicache_storage_backend,
        "--enable-lmcache": memory.enable_lmcache,
        "--enable-flexkv": memory.enable_flexkv,
        "--enable-unified-cache-external-linker": memory.enable_unified_cache_external_linker,
    }
    return [flag for flag, is_on in routes.items() if is_on]


def _stock_front(context: PatchContext) -> tuple[bool, bool]:
    return releases.stock_front(context.host.engine_config.model_config.hf_text_config)


def why_split_path(context: PatchContext) -> str:
    if context.settings.split:
        return "DISABLE_DSA_INDEXER_FUSION is set"
    lora = get_lora()
    if lora.enable_lora or lora.lora_paths:
        # Without a list, the adapters decide, and they are read after the model is built.
        targets = lora.lora_target_modules or ["all"]
        if any(name.rpartition(".")[2] in _INDEXER_LORA_NAMES for name in targets):
            return "LoRA may target the indexer"
    stock_fuses, _ = _stock_front(context)
    if stock_fuses:
        return ""
    if not releases.CAN_CHOOSE_FRONT:
        return "this release cannot fuse this model"
    # SGLang's fused loader reads bf16 and block-FP8, and would copy anything else raw.
    method = context.host.engine_config.model_config.quantization
    is_fp8_checkpoint = bool(context.host.model_config.get("quantization_config"))
    if method not in (None, "fp8") or (is_fp8_checkpoint and not weight_blocks(context)):
        return f"wk may be quantised as {method}, without FP8 blocks"
    if get_model().load_format in _STOCK_LAYOUT_FORMATS or get_model().weight_cache_mode != "off":
        return "the weights come in stock's split layout"
    if get_model().remote_instance_weight_loader_start_seed_via_transfer_engine:
        return "other servers read the weights in stock's split layout"
    return ""
