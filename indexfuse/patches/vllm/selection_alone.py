"""Our selection on vLLM's own scores, for DSA and V4."""

from typing import Any

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.patches.common import self_check
from indexfuse.patches.common.conditions import on_rocm, refuse_modes
from indexfuse.patches.common.warm_up import warm_up_selector
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.start import warm_up_layers, write_keys


def _warm_up(layer: Any, steps: range) -> None:
    warm_up_selector(layer.indexer.topk_tokens, layer.indexer.k_cache.kv_cache.device)


def _select_ranges(
    call: Call,
    logits: torch.Tensor,
    row_starts: torch.Tensor | None,
    row_ends: torch.Tensor,
    topk_indices: torch.Tensor,
    topk_tokens: int,
) -> None:
    lengths = row_ends if row_starts is None else row_ends - row_starts
    select_topk(logits, lengths, topk_tokens, starts=row_starts, out=topk_indices)


def _select_ranges_as_op(
    call: Call,
    logits: torch.Tensor,
    cu_seqlen_ks: torch.Tensor,
    cu_seqlen_ke: torch.Tensor,
    raw_topk_indices: torch.Tensor,
    topk_tokens: int,
) -> None:
    _select_ranges(call, logits, cu_seqlen_ks, cu_seqlen_ke, raw_topk_indices, topk_tokens)


def _select_ranges_for_aiter(
    call: Call,
    logits: torch.Tensor,
    row_starts: torch.Tensor,
    row_ends: torch.Tensor,
    indices: torch.Tensor,
    topk_tokens: int,
) -> None:
    _select_ranges(call, logits, row_starts, row_ends, indices, topk_tokens)


def _select_decode(
    call: Call, logits: torch.Tensor, seq_lens: torch.Tensor, topk_indices: torch.Tensor, topk_tokens: int
) -> None:
    select_topk(logits, seq_lens.flatten(), topk_tokens, out=topk_indices)


def _replace_rocm_selectors(context: PatchContext) -> None:
    """vLLM calls its own top-k inline. So every step is sent to AITER's, whose launchers we can replace."""
    refuse_modes({"ROCm before vLLM 0.35": not releases.HAS_ROCM_SELECTORS})
    aiter, prefill = "vllm._aiter_ops:rocm_aiter_ops", "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
    context.wrap(f"{aiter}.is_indexer_top_k_supported")(lambda call: True)
    context.wrap(f"{aiter}.dsv4_indexer_prefers_native_top_k")(lambda call: False)
    # `values` serves context parallelism, which runs stock.
    context.replace(f"{aiter}.indexer_top_k_decode", ignores=["next_n", "stable", "values"])(_select_decode)
    context.replace(f"{prefill}:_launch_aiter_top_k_per_row_prefill")(_select_ranges_for_aiter)


def _replace_cuda_selectors(context: PatchContext) -> None:
    context.replace(f"{releases.TOP_K}.forward", ignores=["self", "next_n", "max_seq_len"])(_select_decode)
    if releases.HAS_PREFILL_SELECTOR:
        context.replace(f"{releases.TOP_K}.forward_prefill", ignores=["self"])(_select_ranges)
    else:
        unused = ["num_rows", "stride0", "stride1"]
        context.replace("vllm._custom_ops:top_k_per_row_prefill", ignores=unused)(_select_ranges_as_op)
    for switch in releases.OTHER_SELECTOR_SWITCHES:
        context.wrap(switch)(lambda call: False)


def declare(context: PatchContext, attention: type) -> None:
    (_replace_rocm_selectors if on_rocm() else _replace_cuda_selectors)(context)
    warm_up_layers(context, attention, _warm_up)
    self_check.declare(context, write_keys, scores=False)
