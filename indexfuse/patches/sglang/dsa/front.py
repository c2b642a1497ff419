"""Hidden states to FP8 queries and cached keys. The split path is SGLang's own, in our basis."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.dsa_front import Front, linear_fp32
from indexfuse.indexer.weights import SCALE_SUFFIXES, check_block_scales
from indexfuse.kernels.common.layout import HEAD_DIM, Encoding
from indexfuse.kernels.front.project_keys import project_keys
from indexfuse.patches.common.conditions import has_usual_blocks
from indexfuse.patches.common.linear import matrix_of, own_gemm_tokens
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.dsa.choice import Plan
from indexfuse.patches.sglang.dsa.patch import INDEXER

LOADER = "sglang.srt.models.deepseek_common.deepseek_weight_loader:_load_fused_indexer_wk"
EXPORT_REFUSAL = (
    "indexfuse has merged this model's indexer weights, so other servers could not load them. "
    "To save or send weights, start this server with DISABLE_DSA_INDEXER_FUSION=1."
)


def front_of(plan: Plan, indexer: Any) -> Front:
    matrix = None if plan.invariant else matrix_of(indexer.wq_b)
    return Front(
        encoding=Encoding(
            rope_dim=indexer.rope_head_dim,
            rope_interleaved=not indexer.rotary_emb.is_neox_style,
            norm_eps=indexer.k_norm.variance_epsilon,
            hadamard=plan.hadamard,
        ),
        key_gates=indexer.wk_weights_proj.weight,
        wq_b=lambda latent: indexer.wq_b(latent)[0],
        query_matrix=matrix,
        own_gemm_tokens=own_gemm_tokens(matrix),
        settled_step=True,
        norm_weight=indexer.k_norm.weight,
        norm_bias=indexer.k_norm.bias,
        cos_sin=indexer._indexer_cos_sin_cache,
        linear=project_keys if plan.invariant else linear_fp32,
    )


def cache_of(layer_id: int) -> torch.Tensor:
    cache: torch.Tensor = get_token_to_kv_pool().get_index_k_with_scale_buffer(layer_id=layer_id)
    return cache


def _choose_front(context: PatchContext, plan: Plan) -> None:
    @context.wrap(f"{INDEXER}._can_use_dsa_indexer_fusion")
    def choose_path(call: Call) -> bool:
        return plan.fused

    @context.wrap(f"{INDEXER}.__init__")
    def configure(call: Call, self: Any) -> None:
        call()
        self.apply_hadamard = self.fused_indexer_hadamard = plan.hadamard
        if plan.renames_parameters:
            # SGLang's own way to refuse raw exports. A receiver would hang, or take the wrong weights.
            self._weight_export_error = EXPORT_REFUSAL


def declare(context: PatchContext, plan: Plan) -> None:
    context.require(f"{INDEXER}._indexer_cos_sin_cache", f"{INDEXER}._maybe_rotate")
    if releases.CAN_CHOOSE_FRONT:
        _choose_front(context, plan)
    if not plan.fused:
        return

    @context.wrap(LOADER)
    def refuse_packed_scales(call: Call, name: str, loaded_weight: torch.Tensor) -> Any:
        # SGLang would slice scales of another shape to fit, and load wrong weights in silence.
        if name.endswith(SCALE_SUFFIXES) and has_usual_blocks(context):
            check_block_scales(name, loaded_weight, (HEAD_DIM, context.host.model_config["hidden_size"]))
        return call()

    @context.replace(f"{INDEXER}._fused_q_prepare_and_store", ignores=["act_quant"])
    def prepare_queries_and_keys(
        call: Call,
        self: Any,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        layer_id: int,
        num_tokens: int | None,
        enable_dual_stream: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Outside a graph, a second stream costs more host time than the overlap saves.
        overlap = enable_dual_stream and x.is_cuda and torch.cuda.is_current_stream_capturing()
        slots = forward_batch.out_cache_loc[: len(x[:num_tokens])]
        q_fp8, weights = front_of(plan, self).prepare(
            x, q_lora, positions, slots, cache_of(layer_id), self.alt_stream if overlap else None
        )
        return q_fp8, weights.unsqueeze(-1)
