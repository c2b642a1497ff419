"""Scores straight from the paged cache: scale[j] * sum over heads of w[h] * relu(q[h] . key[j])."""

import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import BAD_PAGES, count
from indexfuse.kernels.common.launch import kernel
from indexfuse.kernels.common.primitives import (
    await_inputs,
    device_range,
    dot,
    load_fp8,
    load_operand,
    load_unstaged,
    release_next_kernel,
    store_in_place,
)
from indexfuse.kernels.score.heads import add_shares, lane_shares
from indexfuse.kernels.score.operands import ALIGNED, ScoringInputs
from indexfuse.kernels.score.schedule import SURVIVORS, WHOLE_PAGES, score_share
from indexfuse.kernels.score.survivors import claim_entries, load_gate, no_claims, sampled_key, write_entries

HEAD_DIM = tl.constexpr(layout.HEAD_DIM)
PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)


@triton.jit
def _load_page(inputs, table_row, pool_pages, index, last_page, OFFSET: tl.constexpr, ARCH: tl.constexpr):
    """64 keys, their scales, whether they are in the pool, and how many pages are not."""
    in_page, dims = tl.arange(0, PAGE_SIZE), tl.arange(0, HEAD_DIM)
    # The pipeline runs this line for iterations past the end too.
    page = load_unstaged(table_row + tl.maximum(tl.minimum(index, last_page), 0), ARCH)
    in_pool = (page >= 0) & (page < pool_pages)
    base = inputs.cache + tl.where(in_pool, page, 0).to(OFFSET) * inputs.page_stride
    keys = load_fp8(base, in_page[:, None] * HEAD_DIM + dims[None, :], ARCH)
    scales = tl.load((base + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32)) + in_page)
    return keys, scales[:, None], in_pool, 1 - in_pool.to(tl.int32)


@triton.jit
def _gather_keys(
    inputs, table_row, pool_pages, wanted, longest, SAMPLED: tl.constexpr, OFFSET: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    """`_load_page` for keys that span pages: a plain cache's, a sample, or more than 64."""
    # Places past the end repeat the last key, so no load needs a mask. Unsigned division is cheaper.
    places = tl.minimum(wanted, longest - 1)
    positions = (sampled_key(places) if SAMPLED else places).to(tl.uint32)
    page_keys = tl.cast(PAGE_SIZE if inputs.page_keys is None else inputs.page_keys, tl.uint32)
    in_page = (positions % page_keys).to(tl.int32)
    pages = load_unstaged(table_row + (positions // page_keys).to(tl.int32), ARCH)
    in_pool = (pages >= 0) & (pages < pool_pages)
    page_starts = tl.where(in_pool, pages, 0).to(OFFSET) * inputs.page_stride
    starts = page_starts + in_page * HEAD_DIM
    keys = load_operand(inputs.cache, starts[:, None] + tl.arange(0, HEAD_DIM)[None, :], ARCH)
    scales = 1.0
    if inputs.page_keys is None:
        all_scales = (inputs.cache + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32))
        scales = tl.load(all_scales + page_starts // 4 + in_page)[:, None]
    return keys, scales, in_pool[:, None], ((wanted < longest) & ~in_pool & (in_page == 0)).to(tl.int32)


@triton.jit
def _score_range(
    inputs, request, queries, half_weights, first_page, end_page, row_scores, limits, counters,
    SAMPLED: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr, WRITES: tl.constexpr,
    OFFSET: tl.constexpr, ARCH: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    GATHERS: tl.constexpr = SAMPLED or (inputs.page_keys is not None or KEYS != PAGE_SIZE)
    table_row = inputs.block_table + tl.maximum(request, 0).to(OFFSET) * inputs.table_stride
    pool_pages = tl.where(request >= 0, inputs.pool_pages, 0)
    in_page, longest = tl.arange(0, KEYS), tl.max(limits, axis=0)
    if WRITES == SURVIVORS:
        gate = load_gate(row_scores, limits[None, :] > 0)
        claims = no_claims(tl.zeros((KEYS, limits.shape[0]), tl.int32))

    bad_pages = tl.zeros_like(in_page) if GATHERS else 0
    for index in device_range(first_page, end_page, num_stages=STAGES):
        if not GATHERS:
            keys, scales, in_pool, missing = _load_page(
                inputs, table_row, pool_pages, index, end_page - 1, OFFSET, ARCH
            )
        else:
            keys, scales, in_pool, missing = _gather_keys(
                inputs, table_row, pool_pages, index * KEYS + in_page, longest, SAMPLED, OFFSET, ARCH
            )
        sums = add_shares(lane_shares(dot(keys, queries), half_weights, PADDED_HEADS))
        page_scores = tl.where(in_pool, sums * scales, float("-inf"))
        positions = (index * KEYS + in_page)[:, None]
        if WRITES == SURVIVORS:
            write_entries(gate, claims, positions - KEYS, ARCH)
            claims = claim_entries(gate, page_scores, index * KEYS, in_page[:, None])
        else:
            wanted = limits[None, :] > (0 if WRITES == WHOLE_PAGES else positions)
            store_in_place(row_scores + positions, page_scores, wanted, ARCH)
        bad_pages += missing
    if WRITES == SURVIVORS:
        write_entries(gate, claims, ((end_page - 1) * KEYS + in_page)[:, None], ARCH)
    if not SAMPLED:
        count(counters, BAD_PAGES, tl.sum(bad_pages) if GATHERS else bad_pages)


@triton.jit
def score_pages(
    inputs, first_row, last_row, request, sampled, first_page, end_page, destination, row_stride, members,
    limits, counters, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr,
    WRITES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr, KEYS: tl.constexpr = PAGE_SIZE,
):  # fmt: skip
    """Score one request's pages, of KEYS keys or samples each, for a bundle. Row i has `limits[i]` of those.

    With WHOLE_PAGES, each row whose limit is not zero may write to the end of `end_page`.
    """
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    columns = tl.arange(0, members.shape[0] * PADDED_HEADS)
    # Padding repeats the last row or head, so it needs no mask; a padded head's weight is zero.
    row = tl.minimum(first_row + columns // PADDED_HEADS, last_row).to(OFFSET)
    head = tl.minimum(columns % PADDED_HEADS, HEADS - 1).to(OFFSET)
    q_starts = row * inputs.q_row_stride + head * inputs.q_head_stride
    queries = load_operand(inputs.q_fp8, q_starts[None, :] + tl.arange(0, HEAD_DIM)[:, None], ARCH)
    head_weights = tl.load(inputs.weights + row * inputs.weights_stride + head)
    half_weights = tl.where(columns % PADDED_HEADS < HEADS, 0.5 * head_weights, 0.0)
    row_scores = destination + members[None, :] * row_stride
    if sampled:
        _score_range(
            inputs, request, queries, half_weights, first_page, end_page, row_scores, limits, counters,
            True, PADDED_HEADS, STAGES, WRITES, OFFSET, ARCH, KEYS,
        )  # fmt: skip
    else:
        _score_range(
            inputs, request, queries, half_weights, first_page, end_page, row_scores, limits, counters,
            False, PADDED_HEADS, STAGES, WRITES, OFFSET, ARCH, KEYS,
        )  # fmt: skip


@kernel(aligned=ALIGNED)
def _score_kernel(
    q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
    cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS: tl.constexpr,
    lengths, capacity, requests, first_row, rows_per_request, table_rows, row_count, group_rows, skip_up_to,
    sample_above, settled, scores, scores_stride, scratch_pages, row_starts, counters, WRITES: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, BUNDLE_ROWS: tl.constexpr,
    MAX_BUNDLES: tl.constexpr, STAGES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    inputs = ScoringInputs(
        q_fp8, q_row_stride, q_head_stride, weights, weights_stride,
        cache, page_stride, pool_pages, block_table, table_stride, PAGE_KEYS,
    )  # fmt: skip
    score_share(
        tl.arange(0, MAX_BUNDLES), tl.arange(0, BUNDLE_ROWS), inputs, lengths, capacity, requests, first_row,
        rows_per_request, table_rows, row_count, group_rows, skip_up_to, sample_above, settled, scores,
        scores_stride, scratch_pages, row_starts, counters, score_pages, WRITES, HEADS, PADDED_HEADS, STAGES,
        OFFSET, ARCH,
    )  # fmt: skip
