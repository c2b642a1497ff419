"""Our selection on vLLM's own scores, for DSA and V4."""

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.select import select_topk

TOP_K = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"


def declare(context: PatchContext) -> None:
    @context.replace(f"{TOP_K}.forward", ignores=["self", "next_n", "max_seq_len"])
    def select_decode(
        call: Call, logits: torch.Tensor, seq_lens: torch.Tensor, topk_indices: torch.Tensor, topk_tokens: int
    ) -> None:
        select_topk(logits, seq_lens.flatten(), topk_tokens, out=topk_indices)

    @context.replace(f"{TOP_K}.forward_prefill", ignores=["self"])
    def select_prefill(
        call: Call,
        logits: torch.Tensor,
        row_starts: torch.Tensor | None,
        row_ends: torch.Tensor,
        topk_indices: torch.Tensor,
        topk_tokens: int,
    ) -> None:
        lengths = row_ends if row_starts is None else row_ends - row_starts
        select_topk(logits, lengths, topk_tokens, starts=row_starts, out=topk_indices)
