"""Scoring and selection for DSA and V4, driven by vLLM's own indexer metadata."""

from dataclasses import dataclass
from typing import Any

import torch

from indexfuse.kernels.common.layout import PAGE_BYTES, pages_for
from indexfuse.kernels.select.paged import topk_paged
from indexfuse.patches.common.warm_up import warm_up_selection
from indexfuse.patches.vllm import releases


def pages_of(kv_cache: torch.Tensor) -> torch.Tensor:
    """vLLM shapes the cache [pages, 64, 132], though a page's bytes are laid out as ours are."""
    return kv_cache.view(len(kv_cache), PAGE_BYTES)


def warm_up_scoring(layer: Any, steps: range) -> None:
    indexer, cache = layer.indexer, pages_of(layer.indexer.k_cache.kv_cache)
    warm_up_selection(
        indexer.n_head, indexer.topk_tokens, cache, rows_per_request=steps, to_slots=False, offsets=False
    )


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of the selection buffer, as `topk_paged` takes them."""

    span: slice
    block_table: torch.Tensor
    lengths: torch.Tensor
    requests: torch.Tensor | None = None
    rows_per_request: int = 1


def decode_rows(decode: Any, tokens: int) -> Rows:
    requests, width = decode.seq_lens.shape
    if not decode.requires_padding and requests * width == tokens:
        return Rows(slice(0, tokens), decode.block_table, decode.seq_lens.view(-1), rows_per_request=width)
    # Requests bring unequal numbers of tokens. Each one's lengths end its row of seq_lens.
    ends = decode.decode_lens.cumsum(0)
    token = torch.arange(tokens, device=ends.device)
    owners = torch.searchsorted(ends, token, right=True, out_int32=True).clamp(max=requests - 1)
    from_end = ends[owners] - token
    lengths = decode.seq_lens[owners, (width - from_end).clamp(0, width - 1)]
    return Rows(slice(0, tokens), decode.block_table, lengths.where(from_end > 0, 0), owners)


def prefill_rows(prefill: Any) -> list[Rows]:
    """vLLM cuts requests up to fit its own score buffer. Those cuts are joined again."""
    groups: list[list[Any]] = []
    for chunk in prefill.chunks:
        if chunk.skip_kv_gather and groups:
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    rows = []
    for group in groups:
        starts = torch.cat([chunk.cu_seqlen_ks for chunk in group])
        lengths = torch.cat([chunk.cu_seqlen_ke for chunk in group]) - starts
        requests = torch.searchsorted(group[0].cu_seq_lens[1:], starts, right=True, out_int32=True)
        table = group[0].block_table[:, : pages_for(releases.most_keys(group[0]))]
        rows.append(Rows(slice(group[0].token_start, group[-1].token_end), table, lengths, requests))
    return rows


class Selector:
    def __init__(self, scratch_bytes: int, *, after_prepare: bool = False) -> None:
        self._scratch_bytes, self._after_prepare = scratch_bytes, after_prepare
        # All layers of a step share their prefill metadata.
        self._last_prefill: tuple[Any, list[Rows]] = (None, [])

    def reserve_scratch(self, device: torch.device) -> None:
        """Memory profiling sees this, and leaves room for it beside the KV cache."""
        torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)

    def select(
        self, metadata: Any, q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, out: torch.Tensor
    ) -> None:
        parts = [decode_rows(metadata.decode, metadata.num_decode_tokens)] if metadata.num_decodes else []
        if (prefill := metadata.prefill) is not None:
            known, rows = self._last_prefill
            if known is not prefill:
                rows = prefill_rows(prefill)
                self._last_prefill = (prefill, rows)
            parts += rows
            # Under ShardQ the rows are the decode tokens, then this rank's share of the others.
            if (ours := releases.shard_q_rows(prefill)) is not None and len(ours) != len(q_fp8):
                q_fp8, weights = q_fp8[ours], weights[ours]
        done = 0
        for part in parts:
            # V4's prefills have no chunk until they end their first group.
            out[done : part.span.start].fill_(-1)
            done = part.span.stop
            topk_paged(
                q_fp8[part.span],
                weights[part.span],
                cache,
                part.block_table,
                part.lengths,
                out.shape[1],
                requests=part.requests,
                out=out[part.span],
                rows_per_request=part.rows_per_request,
                scratch_bytes=self._scratch_bytes,
                after_prepare=self._after_prepare and part.requests is None,
            )
        out[done:].fill_(-1)
