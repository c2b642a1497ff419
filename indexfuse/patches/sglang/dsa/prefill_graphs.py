"""Keep the front of a short prefill inside SGLang's graphs, which break around the whole indexer.

Such a step waits for the host, and most of a break's time goes to launching the projections.
"""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
    get_tc_piecewise_forward_context,
)

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.families.dsa_layer import DSALayer
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.sglang.targets import DSA_GRAPH_BREAK

# A captured front makes queries even for rows that select all keys. Larger steps would pay for that.
MOST_TOKENS = 1024


def _select(indexer: Any, q_fp8: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    """This stays eager: the page table, the grids and the split by rows change with each step."""
    batch = get_tc_piecewise_forward_context().forward_batch
    metadata = get_attn_backend().get_indexer_metadata(indexer.layer_id, batch)
    indexer._get_topk_ragged(batch, indexer.layer_id, q_fp8, weights, metadata, out)


def declare(context: PatchContext, layers: Layers[Any]) -> None:
    select_in_a_break = eager_on_graph(_select)

    @context.replace(DSA_GRAPH_BREAK, ignores=["x_s", "x_bf16"])
    def capture_the_front(
        call: Call, layer_id: int, x: torch.Tensor, q_lora: torch.Tensor, positions: torch.Tensor,
        topk_result: torch.Tensor,
    ) -> Any:  # fmt: skip
        forward = get_tc_piecewise_forward_context()
        indexer = forward.dsa_indexers[layer_id]
        # An empty result asks for the keys alone.
        if not (isinstance(layers[indexer], DSALayer) and 0 < len(topk_result) <= MOST_TOKENS):
            return call()
        # SGLang refills the batch's slots for each replay, and sends padding to a page that no request has.
        q_fp8, weights = indexer._fused_q_prepare_and_store(
            x, q_lora, positions, forward.forward_batch, layer_id, act_quant=None, enable_dual_stream=False
        )
        return select_in_a_break(indexer, q_fp8, weights, topk_result)
