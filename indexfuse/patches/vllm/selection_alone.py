"""Our selection on vLLM's own scores, for DSA and V4."""

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.patches.common.conditions import on_rocm, refuse
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.targets import AITER_OPS, AITER_PREFILL_TOP_K, PREFILL_TOP_K_OP, TOP_K

Tensor = torch.Tensor


def declare(context: PatchContext, layer: LayerIndexer) -> None:
    """Seams bind by name, and each of vLLM's selectors has its own names for the same arguments."""

    def decode(call: Call, logits: Tensor, seq_lens: Tensor, topk_indices: Tensor, topk_tokens: int) -> None:
        layer.select_from_scores(ScoreRows(logits, seq_lens.flatten()), topk_indices[:, :topk_tokens])

    def prefill(
        call: Call, logits: Tensor, row_starts: Tensor | None, row_ends: Tensor, topk_indices: Tensor,
        topk_tokens: int,
    ) -> None:  # fmt: skip
        rows = ScoreRows(logits, row_ends, row_starts, lengths_are_ends=True)
        layer.select_from_scores(rows, topk_indices[:, :topk_tokens])

    def prefill_op(
        call: Call, logits: Tensor, cu_seqlen_ks: Tensor, cu_seqlen_ke: Tensor, raw_topk_indices: Tensor,
        topk_tokens: int,
    ) -> None:  # fmt: skip
        prefill(call, logits, cu_seqlen_ks, cu_seqlen_ke, raw_topk_indices, topk_tokens)

    def aiter_prefill(
        call: Call, logits: Tensor, row_starts: Tensor, row_ends: Tensor, indices: Tensor, topk_tokens: int
    ) -> None:
        prefill(call, logits, row_starts, row_ends, indices, topk_tokens)

    if on_rocm():
        refuse({"ROCm before vLLM 0.35": not releases.HAS_ROCM_SELECTORS})
        # vLLM calls its own top-k inline. So every step is sent to AITER's, whose launchers we can replace.
        context.wrap(f"{AITER_OPS}.is_indexer_top_k_supported")(lambda call: True)
        context.wrap(f"{AITER_OPS}.dsv4_indexer_prefers_native_top_k")(lambda call: False)
        # `values` serves context parallelism, which runs stock.
        context.replace(f"{AITER_OPS}.indexer_top_k_decode", ignores=["cls", "next_n", "stable", "values"])(
            decode
        )
        context.replace(AITER_PREFILL_TOP_K)(aiter_prefill)
        return
    context.replace(f"{TOP_K}.forward", ignores=["self", "next_n", "max_seq_len"])(decode)
    if releases.HAS_PREFILL_SELECTOR:
        context.replace(f"{TOP_K}.forward_prefill", ignores=["self"])(prefill)
    else:
        context.replace(PREFILL_TOP_K_OP, ignores=["num_rows", "stride0", "stride1"])(prefill_op)
    for switch in releases.OTHER_SELECTOR_SWITCHES:
        context.wrap(switch)(lambda call: False)
