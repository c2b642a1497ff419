"""Let VLLM_BATCH_INVARIANT=1 serve DSA models, with our attention inside vLLM's sparse backends."""

from indexfuse.hooks import Patch, PatchContext
from indexfuse.hooks.patcher import in_range
from indexfuse.patches.common import invariance
from indexfuse.patches.vllm.targets import FLASH_ATTENTION

PASSED = ">=0.35.0,<=0.36.0"
# These sum processed logprobs in fp32 only when some request of the batch needs its logits processed.
UNSTEADY_LOGPROBS = "<0.36"


def _apply(context: PatchContext) -> None:
    invariance.require_deterministic_dsa(context)
    config = context.host.engine_config
    attention, parallel, drafts = config.attention_config, config.parallel_config, config.speculative_config
    never = {
        "HiSparse": attention.hisparse_config,
        "an NVFP4 KV cache": "fp4" in config.cache_config.cache_dtype,
    }
    untried = {
        "expert parallelism": parallel.enable_expert_parallel,
        "micro-batches": parallel.use_ubatching,
        "speculation other than MTP": drafts and drafts.method != "mtp",
        invariance.VARYING_DRAFTS: drafts
        and (drafts.num_speculative_tokens_per_batch_size or drafts.enable_adaptive_verification),
        "LoRA": config.lora_config,
        "processed logprobs": config.model_config.logprobs_mode == "processed_logprobs"
        and in_range(context.host.version, UNSTEADY_LOGPROBS),
    }
    mode = invariance.require_lifting(
        context, PASSED, never, untried=untried, quantization=config.model_config.quantization
    )

    from indexfuse.patches.vllm.dsa import attention as dsa_attention
    from indexfuse.patches.vllm.dsa import steady_layers

    dsa_attention.declare(context, mode)
    steady_layers.declare(context)


PATCH = Patch(
    name=invariance.ATTENTION_PATCH,
    engine="vllm",
    target=f"{FLASH_ATTENTION}Impl.forward_mqa",
    releases=">=0.35",
    tested=PASSED,
    why=invariance.WHY,
    until="One of vLLM's sparse MLA backends supports batch invariance.",
    apply=_apply,
    is_fix=False,
)
