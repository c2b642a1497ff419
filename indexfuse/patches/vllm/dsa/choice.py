"""What vLLM's arguments mean for a DSA indexer."""

from indexfuse.hooks import PatchContext
from indexfuse.patches.common.choice import Setup
from indexfuse.patches.common.conditions import has_usual_latents, in_use, on_rocm
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.start import other_scorers, shared_setup
from indexfuse.patches.vllm.targets import DSA_PACKAGE


def setup_of(context: PatchContext) -> Setup:
    config = context.host.engine_config
    needs_stock_kernels = {
        "a release before 0.35": not releases.CAN_BE_PORTABLE,
        "these MLA sizes": not has_usual_latents(context.host.model_config),
        # vLLM writes those with FP8 instructions.
        "a KV cache other than bf16": config.cache_config.cache_dtype not in ("auto", "bfloat16"),
        "HiSparse": getattr(config.attention_config, "hisparse_config", None),
    }
    keeps_its_front = {
        "LoRA": config.lora_config is not None,
        "offloaded weights": config.offload_config.uva.cpu_offload_gb > 0,
        # The layer then gathers the projections from the other ranks.
        "sequence parallelism": config.parallel_config.use_sequence_parallel_moe,
    }
    # vLLM's front has no Hadamard, and it also serves large tensor-parallel steps.
    writes_keys = keeps_its_front | {"tensor parallelism": config.parallel_config.tensor_parallel_size > 1}
    return shared_setup(
        context,
        f"{DSA_PACKAGE}.{'amd' if on_rocm() else 'nvidia'}",
        other_scorers(config),
        not_portable=in_use(needs_stock_kernels),
        why_engine_front=in_use(keeps_its_front),
        engine_front_from=releases.shards_hidden_states_from(config),
        stock_hadamard=False,
        why_stock_basis=in_use(writes_keys),
        shares_pages=in_use({"--kv-transfer-config": config.kv_transfer_config}),
        pow2_scales=True,
    )
