"""Let --enable-deterministic-inference serve DSA models, with our attention inside SGLang's backend.

SGLang refuses while it resolves its arguments, before any worker exists. So one patch lets the
arguments through, and the other then applies in each worker or stops it.
"""

from typing import Any

from indexfuse.hooks import Call, Moment, NotNeeded, Patch, PatchContext, Unsupported
from indexfuse.hooks.patcher import in_range
from indexfuse.indexer.config import Family, family_of
from indexfuse.patches.common import invariance
from indexfuse.patches.common.conditions import check_model, text_config_of
from indexfuse.patches.sglang.fixes.ray_actors import reaches_every_worker
from indexfuse.patches.sglang.targets import DETERMINISTIC_ARGUMENTS, DSA_BACKEND

RELEASES, PASSED = ">=1.0.1", "==1.0.1"
MOST_ADDENDS_IN_ONE_ORDER = 2


def _is_ours(server_args: Any) -> bool:
    from sglang.srt.arg_groups.attention_hook import model_config_of, resolved_view

    if resolved_view(server_args).attention_backend != "dsa":
        return False
    config = text_config_of(model_config_of(server_args))
    try:
        check_model(config)
    except Unsupported:
        return False
    return family_of(config) is Family.DSA


def _admit_arguments(context: PatchContext) -> None:
    if not (context.settings.assume_invariant or in_range(context.host.version, PASSED)):
        raise NotNeeded("SGLang's refusal stands on this release")
    if invariance.ATTENTION_PATCH in context.settings.skip:
        raise NotNeeded(f"{invariance.ATTENTION_PATCH} is left out")

    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.attention_hook import resolved_view
    from sglang.srt.environ import envs

    channels = envs.SGLANG_DETERMINISTIC_NCCL_NCHANNELS
    # The second list holds the other refusal, and decides whether the radix cache stays on.
    accepted = (
        choices.DETERMINISTIC_ATTENTION_BACKEND_CHOICES,
        choices.RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND,
    )

    @context.wrap(DETERMINISTIC_ARGUMENTS)
    def accept_dsa(call: Call, server_args: Any) -> Any:
        if not (_is_ours(server_args) and reaches_every_worker(server_args)):
            return call()
        if resolved_view(server_args).tp_size > MOST_ADDENDS_IN_ONE_ORDER and not channels.is_set():
            # NCCL's channels may add in different orders, and a token's place in the batch picks its channel.
            channels.set(1)
        for backends in accepted:
            backends.append("dsa")
        try:
            return call()
        finally:
            for backends in accepted:
                backends.remove("dsa")


def _untried() -> dict[str, object]:
    from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel, get_spec

    execution, parallel, spec = get_exec(), get_parallel(), get_spec()
    is_mtp = (
        spec.speculative_algorithm == "EAGLE"
        and spec.speculative_eagle_topk == 1
        and spec.speculative_draft_model_path in (None, get_model().model_path)
    )
    return {
        "expert parallelism": parallel.ep_size > 1 or execution.moe.moe_a2a_backend != "none",
        "a MoE runner other than Triton's": execution.moe.moe_runner_backend not in ("auto", "triton"),
        "--moe-dp-size": parallel.moe_dp_size > 1,
        "--enable-mscclpp": execution.comm.enable_mscclpp,
        "--enable-symm-mem": execution.comm.enable_symm_mem,
        "overlapping batches": execution.overlap.enable_two_batch_overlap,
        "speculation other than MTP": spec.speculative_algorithm and not is_mtp,
        invariance.VARYING_DRAFTS: spec.speculative_adaptive,
        "LoRA": get_lora().enable_lora or get_lora().lora_paths,
    }


def _replace_attention(context: PatchContext) -> None:
    invariance.require_deterministic_dsa(context)

    from sglang.srt.runtime_context import get_exec

    from indexfuse.patches.sglang.dsa import attention

    kernel = get_exec().kernel
    if kernel.attention_backend != "dsa":
        raise NotNeeded("the attention backend is not dsa")
    mode = invariance.require_lifting(
        context,
        PASSED,
        attention.other_backends(kernel),
        untried=_untried(),
        quantization=context.host.engine_config.model_config.quantization,
    )

    attention.declare(context, mode)


ARGUMENTS = Patch(
    name="invariant-arguments",
    engine="sglang",
    target=DETERMINISTIC_ARGUMENTS,
    releases=RELEASES,
    tested=PASSED,
    why="The deterministic mode refuses the dsa backend twice, and would then turn the radix cache off.",
    until=f"{invariance.ATTENTION_PATCH} goes.",
    apply=_admit_arguments,
    moment=Moment.IMPORT,
    is_fix=False,
)
ATTENTION = Patch(
    name=invariance.ATTENTION_PATCH,
    engine="sglang",
    target=f"{DSA_BACKEND}._forward_fa3",
    releases=RELEASES,
    tested=PASSED,
    why=invariance.WHY,
    until="SGLang's deterministic mode accepts the dsa backend.",
    apply=_replace_attention,
    is_fix=False,
)
