"""What the DSA patch does for one server: whose front runs, and in which cache basis."""

import enum
from dataclasses import dataclass
from typing import Any

from vllm.v1.attention.backends.mla.indexer import dsa_indexer_uses_fp4

from indexfuse.hooks import PatchContext, Unsupported
from indexfuse.patches.common.choice import is_portable, require_portable, scores_too
from indexfuse.patches.common.conditions import cache_basis, on_rocm, require_stock_basis
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.start import refuse_other_modes


class Path(enum.Enum):
    FUSED = "fused"
    SPLIT = "split path"
    # vLLM's own projections and kernels, which write the same format.
    HOST = "vLLM's front"


@dataclass(frozen=True)
class Plan:
    path: Path
    hadamard: bool
    scratch_bytes: int
    # Whether each GEMM must round alike at every size. Our fastest serve only small steps.
    invariant: bool


def make_plan(context: PatchContext) -> Plan | None:
    """None if only the selection is replaced."""
    config, settings = context.host.engine_config, context.settings
    package = f"vllm.models.deepseek_v32.{'amd' if on_rocm() else 'nvidia'}"
    refuse_other_modes(config, package, fp4_cache=dsa_indexer_uses_fp4(config))
    if not scores_too(context, releases.why_host_scorer(config)):
        require_stock_basis(settings, stock_hadamard=False)
        return None
    if is_portable(context):
        modes = {
            # vLLM writes those with FP8 instructions.
            "a KV cache other than bf16": config.cache_config.cache_dtype not in ("auto", "bfloat16"),
            "HiSparse": getattr(config.attention_config, "hisparse_config", None),
        }
        require_portable(context, "0.35", modes)
    hadamard = cache_basis(settings, False, ["--kv-transfer-config"] if config.kv_transfer_config else [])
    why = _why_host_front(config)
    # vLLM's front has no Hadamard, and it also serves large tensor-parallel steps.
    if hadamard and (why or config.parallel_config.tensor_parallel_size > 1):
        raise Unsupported(f"INDEXFUSE_HADAMARD=1 is not handled with {why or 'tensor parallelism'}")
    if why:
        path = Path.HOST
    else:
        path, why = (Path.SPLIT, "DISABLE_DSA_INDEXER_FUSION is set") if settings.split else (Path.FUSED, "")
    context.note(f"{path.value}: {why}" if why else path.value)
    context.note("Hadamard basis" if hadamard else "plain basis")
    return Plan(path, hadamard, settings.scratch_bytes, invariant=context.host.deterministic)


def _why_host_front(config: Any) -> str:
    if config.lora_config is not None:
        return "LoRA"
    # The layer then gathers the projections from the other ranks.
    if config.parallel_config.use_sequence_parallel_moe:
        return "sequence parallelism"
    return ""
