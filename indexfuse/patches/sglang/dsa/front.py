"""Hidden states to FP8 queries and cached keys. The split path is SGLang's own, in our basis."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.weights import SCALE_SUFFIXES, check_block_scales
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.patches.common.conditions import has_usual_blocks
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.targets import DSA_INDEXER, DSA_KEY_LOADER

EXPORT_REFUSAL = (
    "indexfuse has merged this model's indexer weights, so other servers could not load them. "
    "To save or send weights, start this server with DISABLE_DSA_INDEXER_FUSION=1."
)


def cache_of(layer_id: int) -> torch.Tensor:
    cache: torch.Tensor = get_token_to_kv_pool().get_index_k_with_scale_buffer(layer_id=layer_id)
    return cache


def destination_of(
    batch: Any, layer_id: int, positions: torch.Tensor, rows: int, live: int | None
) -> Destination:
    return Destination(
        positions, batch.out_cache_loc[: rows if live is None else min(rows, live)], cache_of(layer_id)
    )


def _choose_front(context: PatchContext, mode: Mode) -> None:
    fused = mode.front is Front.FUSED
    stock_fuses, _ = releases.stock_front(context.host.engine_config.model_config.hf_text_config)
    context.wrap(f"{DSA_INDEXER}._can_use_dsa_indexer_fusion")(lambda call: fused)

    @context.wrap(f"{DSA_INDEXER}.__init__")
    def configure(call: Call, self: Any) -> None:
        call()
        self.apply_hadamard = self.fused_indexer_hadamard = mode.hadamard
        if fused and not stock_fuses:
            # SGLang's own way to refuse raw exports. A receiver would hang, or take the wrong weights.
            self._weight_export_error = EXPORT_REFUSAL


def declare(context: PatchContext, mode: Mode, layers: Layers[DSALayer]) -> None:
    context.require(f"{DSA_INDEXER}._maybe_rotate")
    if releases.CAN_CHOOSE_FRONT:
        _choose_front(context, mode)
    if mode.front is not Front.FUSED:
        return

    @context.wrap(DSA_KEY_LOADER)
    def refuse_packed_scales(call: Call, name: str, loaded_weight: torch.Tensor) -> Any:
        # SGLang would slice scales of another shape to fit, and load wrong weights in silence.
        if name.endswith(SCALE_SUFFIXES) and has_usual_blocks(context.host):
            check_block_scales(name, loaded_weight, (HEAD_DIM, context.host.model_config["hidden_size"]))
        return call()

    @context.replace(f"{DSA_INDEXER}._fused_q_prepare_and_store", ignores=["act_quant"])
    def prepare_queries_and_keys(
        call: Call, self: Any, x: torch.Tensor, q_lora: torch.Tensor, positions: torch.Tensor,
        forward_batch: Any, layer_id: int, num_tokens: int | None, enable_dual_stream: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        destination = destination_of(forward_batch, layer_id, positions, len(x), num_tokens)
        q_fp8, weights = layers[self].prepare(x, q_lora, destination, overlap=enable_dual_stream)
        return q_fp8, weights.unsqueeze(-1)
