"""Calls that compile every kernel variant a server can reach. They leave the cache as it is."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from indexfuse.indexer.families.dsa_layer import Destination, DSALayer
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Front
from indexfuse.indexer.step import Step
from indexfuse.kernels.attention.sparse import attend
from indexfuse.kernels.common.launch import Target
from indexfuse.kernels.common.layout import LATENT_DIM, LATENT_ROPE_DIM, keys_per_page
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.common.scratch import hold_scratch
from indexfuse.kernels.front.invariant import SOME_QUERIES
from indexfuse.kernels.front.prepare import FEW_TOKENS
from indexfuse.kernels.front.project import TOKEN_TILES
from indexfuse.kernels.score.scorer import MAX_FEW_ROWS
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.kernels.select.paged import MIN_GATED_FEW_HEADS
from indexfuse.patches.common.choice import worker_device

# The forms in which an engine's attention takes a selection. Offsets occur only in prefill.
POSITIONS, SLOTS, OFFSETS = "positions", "slots", "offsets"
# The engines' scorers give either, and each has a kernel of its own.
SCORE_TYPES = (torch.float32, torch.bfloat16)


def nowhere(tokens: int, cache: torch.Tensor) -> Destination:
    skipped = cache.new_full((tokens,), -1, dtype=torch.int64)
    return Destination(skipped, skipped, cache)


def warm_up(
    layer: LayerIndexer, cache_of: Callable[[], torch.Tensor],
    rows_per_request: Collection[int] = (1,), forms: Collection[str] = (POSITIONS,),
) -> None:  # fmt: skip
    """The selection alone never asks for the cache, which may then have any format."""
    zero = torch.zeros(1, dtype=torch.int32, device=worker_device())
    if layer.mode.shares_scratch:
        hold_scratch(zero.device, layer.mode.scratch_bytes if layer.mode.scores else 0)
    if isinstance(layer, DSALayer):
        _warm_up_front(layer, cache_of())
    if layer.mode.scores:
        for form in forms:
            _warm_up_scoring(layer, cache_of(), rows_per_request, form)
    else:
        for dtype, form in itertools.product(SCORE_TYPES, {*forms, POSITIONS}):
            slot_table, offsets = zero[None] if form == SLOTS else None, zero if form == OFFSETS else None
            rows = ScoreRows(zero[None].to(dtype), zero, slot_table=slot_table, offsets=offsets)
            layer.select_from_scores(rows, layer.spec.top_k)
    # An engine that wants both forms gets the slots from a launch of their own.
    if SLOTS in forms and POSITIONS in forms:
        for requests in (None, zero):
            layer.to_slots(zero[None], zero[None], zero[None], requests)


def _warm_up_front(layer: DSALayer, cache: torch.Tensor) -> None:
    # The split path has a kernel of ours only where it must be invariant.
    if layer.mode.front is Front.ENGINE or (layer.mode.front is Front.SPLIT and not layer.mode.invariant):
        return
    key_gates, most = layer.weights().key_gates, max(TOKEN_TILES[-1], FEW_TOKENS, SOME_QUERIES) + 1
    # The last is a few tokens in a large graph.
    for rows, live in (*((tokens, tokens) for tokens in (*TOKEN_TILES, most)), (most, 1)):
        hidden = key_gates.new_zeros(rows, key_gates.shape[1])
        layer.prepare(hidden, hidden.new_zeros(rows, layer.spec.q_lora_rank), nowhere(live, cache))
    layer.write_keys(hidden, nowhere(1, cache))


def _warm_up_scoring(
    layer: LayerIndexer, cache: torch.Tensor, rows_per_request: Collection[int], form: str
) -> None:
    def rows_of(count: int, requests: int, pages: int, each: int | None) -> Step:
        """A prefill, or a decode step with `each` rows to a request."""
        zeros, table = (cache.new_zeros(shape, dtype=torch.int32) for shape in (count, (requests, pages)))
        slot_table, offsets = table if form == SLOTS else None, zeros if form == OFFSETS else None
        return Step(Rows(table, zeros, None if each else zeros, each or 1, slot_table, offsets))

    most = (MAX_FEW_ROWS + 1) * max(rows_per_request)
    # With room for only one row, the overflow kernel is launched too.
    cramped = LayerIndexer(layer.spec, replace(layer.mode, scratch_bytes=0))
    for count, each in itertools.product((MAX_FEW_ROWS, most), () if form == OFFSETS else rows_per_request):
        cramped.select_all(rows_of(count, count, 1, each), count, cache)
    # Short prefills have a selector of their own, and long ones have gates.
    for keys in (0, MIN_GATED_FEW_HEADS):
        cramped.select_all(rows_of(most, 1, keys // keys_per_page(cache.shape) + 1, None), most, cache)


def warm_up_attention(heads: int, k: int, latents: torch.Tensor, target: Target, *, paged: bool) -> None:
    q_latent, q_rope = (
        latents.new_zeros(1, heads, size, dtype=torch.bfloat16) for size in (LATENT_DIM, LATENT_ROPE_DIM)
    )
    nothing = latents.new_full((1, k), -1, dtype=torch.int32)
    table, requests = (nothing, nothing.new_zeros(1)) if paged else (None, None)
    for in_parts in (False, True):
        attend(
            q_latent,
            q_rope,
            latents,
            nothing,
            1.0,
            target,
            block_table=table,
            requests=requests,
            in_parts=in_parts,
        )
