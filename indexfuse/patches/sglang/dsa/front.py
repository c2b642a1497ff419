"""Hidden states to FP8 queries and cached keys. The split path is SGLang's own, in our basis."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.weights import SCALE_SUFFIXES, check_block_scales
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.patches.common.conditions import has_usual_blocks
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.targets import ATTACH_STORAGE, DSA_INDEXER, DSA_KEY_LOADER


def cache_of(layer_id: int) -> torch.Tensor:
    cache: torch.Tensor = get_token_to_kv_pool().get_index_k_with_scale_buffer(layer_id=layer_id)
    return cache


def destination_of(
    batch: Any, layer_id: int, positions: torch.Tensor, rows: int, live: int | None
) -> Destination:
    return Destination(
        positions, batch.out_cache_loc[: rows if live is None else min(rows, live)], cache_of(layer_id)
    )


def _refuse_late_storage(context: PatchContext) -> None:
    from sglang.srt.managers.io_struct import AttachHiCacheStorageReqOutput

    @context.wrap(ATTACH_STORAGE)
    def refuse(call: Call) -> Any:
        message = "INDEXFUSE_HADAMARD writes index pages that stock engines misread. Restart without it."
        return AttachHiCacheStorageReqOutput(success=False, message=message)


def declare(context: PatchContext, mode: Mode, layers: Layers[Any]) -> None:
    context.require(f"{DSA_INDEXER}._maybe_rotate")
    if mode.hadamard != releases.stock_front(context.host.engine_config.model_config.hf_text_config)[1]:
        _refuse_late_storage(context)

    @context.wrap(f"{DSA_INDEXER}._fused_k_weights")
    def project_apart(call: Call, self: Any, x: torch.Tensor) -> Any:
        """SGLang's rarer branches project for themselves, and would look for a merged layer."""
        if not isinstance(layer := layers[self], DSALayer) or hasattr(self, "wk_weights_proj"):
            return call()
        return tuple(each.to(x.dtype) for each in layer.project(x, layer.weights()))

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
    ) -> Any:  # fmt: skip
        if not isinstance(layer := layers[self], DSALayer):
            return call()
        destination = destination_of(forward_batch, layer_id, positions, len(x), num_tokens)
        q_fp8, weights = layer.prepare(x, q_lora, destination, overlap=enable_dual_stream)
        return q_fp8, weights.unsqueeze(-1)
