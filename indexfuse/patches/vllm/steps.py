"""vLLM's indexer metadata as steps, for DSA and V4."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.utils import deep_gemm

from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.sharding.shards import shards_of
from indexfuse.indexer.step import Step, shared_step
from indexfuse.kernels.common.layout import PAGE_BYTES, pages_for
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.common.scratch import hold_scratch
from indexfuse.patches.vllm import releases


def pages_of(kv_cache: torch.Tensor) -> torch.Tensor:
    """vLLM shapes the cache [pages, 64, 132], though a page's bytes are laid out as ours are."""
    return kv_cache.view(kv_cache.shape[0], PAGE_BYTES)


def reserve_scratch(mode: Mode, device: torch.device) -> None:
    """Memory profiling sees this, and leaves room for it beside the KV cache."""
    if mode.shares_scratch:
        hold_scratch(device, mode.scratch_bytes)
    else:
        torch.empty(mode.scratch_bytes, dtype=torch.uint8, device=device)


def decode_rows(decode: Any, tokens: int, settled: bool) -> Rows:
    requests, width = decode.seq_lens.shape
    if not decode.requires_padding and requests * width == tokens:
        return Rows(decode.block_table, decode.seq_lens.view(-1), rows_per_request=width, settled=settled)
    # Requests bring unequal numbers of tokens. Each one's lengths end its row of seq_lens.
    ends = decode.decode_lens.cumsum(0)
    token = torch.arange(tokens, device=ends.device)
    owners = torch.searchsorted(ends, token, right=True, out_int32=True).clamp(max=requests - 1)
    from_end = ends[owners] - token
    lengths = decode.seq_lens[owners, (width - from_end).clamp(0, width - 1)]
    return Rows(decode.block_table, lengths.where(from_end > 0, 0), owners)


def prefill_rows(prefill: Any) -> list[Rows]:
    """vLLM cuts requests up to fit its own score buffer. Those cuts are joined again."""
    runs: list[list[Any]] = []
    for chunk in prefill.chunks:
        if chunk.skip_kv_gather and runs:
            runs[-1].append(chunk)
        else:
            runs.append([chunk])
    rows = []
    for run in runs:
        starts = torch.cat([chunk.cu_seqlen_ks for chunk in run])
        lengths = torch.cat([chunk.cu_seqlen_ke for chunk in run]) - starts
        requests = torch.searchsorted(run[0].cu_seq_lens[1:], starts, right=True, out_int32=True)
        table = run[0].block_table[:, : pages_for(releases.most_keys(run[0]))]
        rows.append(Rows(table, lengths, requests, start=run[0].token_start))
    return rows


def translate(metadata: Any, mode: Mode) -> Step:
    settled, prefill = mode.front is Front.FUSED, metadata.prefill
    decode = [decode_rows(metadata.decode, metadata.num_decode_tokens, settled)] if metadata.num_decodes else []
    # Micro-batches keep some multiprocessors for communication, and tell DeepGEMM.
    shares_the_gpu = get_forward_context().ubatch_slices is not None and not mode.portable
    multiprocessors = deep_gemm.get_num_sms() if shares_the_gpu else None
    if prefill is None:
        return Step(*decode, multiprocessors=multiprocessors)
    # Under ShardQ the rows are the decode tokens, then this rank's share of the others.
    return Step(
        *decode,
        *prefill_rows(prefill),
        own_rows=releases.shard_q_rows(prefill),
        shards=shards_of(metadata),
        multiprocessors=multiprocessors,
    )


def step_of(cache_name: str, mode: Mode) -> Step:
    """Speculation can run other layers on one refilled metadata, so it is the context that marks a forward."""
    forward = get_forward_context()
    metadata = forward.attn_metadata[cache_name]
    return shared_step(forward, cache_name, lambda: translate(metadata, mode), id(metadata))
