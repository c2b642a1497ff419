"""Calls that compile every kernel variant a server can reach. They leave the cache as it is."""

import itertools
from collections.abc import Collection

import torch

from indexfuse.indexer.families.dsa_front import Front
from indexfuse.kernels.attention.sparse import sparse_attention
from indexfuse.kernels.common.layout import HEAD_DIM, LATENT_DIM, LATENT_ROPE_DIM, keys_per_page, pages_for
from indexfuse.kernels.common.rows import PagedRows
from indexfuse.kernels.front.prepare import FEW_TOKENS
from indexfuse.kernels.front.project import TOKEN_TILES
from indexfuse.kernels.score.paged import MAX_FEW_ROWS
from indexfuse.kernels.select import gathered
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.kernels.select.paged import DEFAULT_SCRATCH_BYTES, SCRATCH_PAGE_BYTES, Selection, topk_paged
from indexfuse.kernels.select.short_rows import SHORT_ROW


def unused_queries(rows: int, heads: int, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Stand-ins for steps whose rows all have at most k keys, which the scorer skips unread."""
    q_fp8 = cache.new_empty(1, heads, HEAD_DIM, dtype=cache.dtype if cache.ndim == 3 else torch.float8_e4m3fn)
    weights = cache.new_empty(1, heads, dtype=torch.float32)
    return q_fp8.expand(rows, -1, -1), weights.expand(rows, -1)


def warm_up_front(front: Front, latent_size: int, cache: torch.Tensor, *, key_only: bool) -> None:
    most = max(TOKEN_TILES[-1], FEW_TOKENS) + 1
    # The last is a few tokens in a large graph.
    for rows, live in (*((tokens, tokens) for tokens in (*TOKEN_TILES, most)), (most, 1)):
        hidden = front.key_gates.new_zeros(rows, front.key_gates.shape[1])
        skipped = torch.full((live,), -1, dtype=torch.int64, device=cache.device)
        front.prepare(hidden, hidden.new_zeros(rows, latent_size), skipped, skipped, cache)
    if key_only:
        front.write_keys(hidden, skipped, skipped, cache)


def warm_up_split_projections(front: Front) -> None:
    """For a split path whose `linear` is our kernel."""
    for tokens, weight in itertools.product((1, TOKEN_TILES[-1] + 1), front.key_gates.tensor_split([HEAD_DIM])):
        front.linear(weight.new_zeros(tokens, weight.shape[1]), weight)


def warm_up_selection(
    heads: int, k: int, cache: torch.Tensor, *, rows_per_request: Collection[int], to_slots: bool, offsets: bool
) -> None:
    """`to_slots` and `offsets` say which mappings are in use. Offsets occur only in prefill."""
    most_rows = (MAX_FEW_ROWS + 1) * max(rows_per_request)
    zeros = torch.zeros(most_rows, dtype=torch.int32, device=cache.device)
    table = zeros[:, None]
    slot_table = table if to_slots else None
    one_row = pages_for(keys_per_page(cache.shape)) * SCRATCH_PAGE_BYTES
    for rows, count in itertools.product((MAX_FEW_ROWS, most_rows), rows_per_request):
        inputs = (*unused_queries(rows, heads, cache), cache, table, zeros[:rows], k)
        # With room for only one row, the overflow kernel is launched too.
        topk_paged(*inputs, rows_per_request=count, slot_table=slot_table, scratch_bytes=one_row)
    # Short and long prefills have a selector each.
    for pages in (1, SHORT_ROW.value // keys_per_page(cache.shape) + 1):
        table = zeros.new_zeros(1, pages)
        inputs = (*unused_queries(most_rows, heads, cache), cache, table, zeros, k)
        topk_paged(*inputs, requests=zeros, slot_table=table if to_slots else None)
        if offsets:
            topk_paged(*inputs, requests=zeros, offsets=zeros)


def warm_up_selector(k: int, device: torch.device) -> None:
    """For the selection alone, on the host's scores."""
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    for starts in (None, zero):
        select_topk(zero[None].float(), zero, k, starts=starts)


def warm_up_host_scorer(scorer: gathered.HostScorer, k: int, cache: torch.Tensor, *, to_slots: bool) -> None:
    q_fp8, weights = (tensor.contiguous() for tensor in unused_queries(1, gathered.HEADS, cache))
    zero = torch.zeros(1, dtype=torch.int32, device=cache.device)
    rows = PagedRows(q_fp8, weights, cache, zero[None], zero + 1, zero, 1)
    selection = Selection.checked(rows, k, None, rows.block_table if to_slots else None, None)
    gathered.topk_gathered(rows, selection, scorer, DEFAULT_SCRATCH_BYTES)


def warm_up_attention(heads: int, k: int, latents: torch.Tensor, *, paged: bool) -> None:
    q_latent, q_rope = (
        latents.new_zeros(1, heads, size, dtype=torch.bfloat16) for size in (LATENT_DIM, LATENT_ROPE_DIM)
    )
    nothing = latents.new_full((1, k), -1, dtype=torch.int32)
    table, requests = (nothing, nothing.new_zeros(1)) if paged else (None, None)
    for split in (False, True):
        sparse_attention(
            q_latent, q_rope, latents, nothing, 1.0, block_table=table, requests=requests, split=split
        )
