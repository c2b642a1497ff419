"""Long prefills of one request, scored by the host's kernel and selected by ours.

With 64 heads, DeepGEMM's scorer outruns ours if it gets whole waves of rows. It reads contiguous
keys, so the request's pages are gathered first. Its sums round differently from ours.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.counters import BAD_PAGES, count, counter_storage
from indexfuse.kernels.common.launch import kernel, launch, target_of
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import PagedRows
from indexfuse.kernels.select.paged import DEFAULT_SCRATCH_BYTES, Selection, topk_paged

# (q_fp8, (keys, scales), weights, starts, ends) -> fp32 [rows, keys], as `deep_gemm.fp8_mqa_logits`.
HostScorer = Callable[..., torch.Tensor]

PAGE_SIZE = tl.constexpr(layout.PAGE_SIZE)
PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)

# With 32 heads, our scorer is as fast.
HEADS = 64
ROWS_PER_MULTIPROCESSOR = 2
MIN_WAVE_FILL = 0.95
# DeepGEMM pads each row of scores, by less than this.
SPARE_COLUMNS = 512


@kernel(aligned=("cache", "page_stride", "keys", "scales"))
def _gather_kernel(
    cache, page_stride, pool_pages, pages, keys, scales, counters, OFFSET: tl.constexpr, ARCH: tl.constexpr
):
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    index = tl.program_id(0).to(OFFSET)
    page = tl.load(pages + index)
    in_pool = (page >= 0) & (page < pool_pages)
    source = cache + tl.where(in_pool, page, 0).to(OFFSET) * page_stride
    codes, in_page = tl.arange(0, PAGE_KEY_BYTES), tl.arange(0, PAGE_SIZE)
    tl.store(keys + index * PAGE_KEY_BYTES + codes, tl.load(source + codes))
    page_scales = tl.load((source + PAGE_KEY_BYTES).to(tl.pointer_type(tl.float32)) + in_page)
    # Whatever the sum's sign, a NaN scale ranks a missing page's keys last.
    tl.store(scales + index * PAGE_SIZE + in_page, tl.where(in_pool, page_scales, float("nan")))
    count(counters, BAD_PAGES, ~in_pool)


def _gather(cache: torch.Tensor, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    keys = cache.new_empty(len(pages) * layout.PAGE_SIZE, layout.HEAD_DIM)
    scales = cache.new_empty(len(keys), dtype=torch.float32)
    launch(
        _gather_kernel,
        len(pages),
        cache.device,
        cache=cache,
        page_stride=cache.stride(0),
        pool_pages=len(cache),
        pages=pages,
        keys=keys,
        scales=scales,
        counters=counter_storage(cache.device),
        OFFSET=offset_type(cache, keys),
    )
    return keys.view(torch.float8_e4m3fn), scales


def _wave_rows(rows: PagedRows) -> int:
    return ROWS_PER_MULTIPROCESSOR * target_of(rows.device).multiprocessors


def _rows_that_fit(rows: PagedRows, scratch_bytes: int) -> int:
    """In whole waves, beside the gathered keys."""
    room = scratch_bytes - rows.block_table.shape[1] * layout.PAGE_BYTES
    return room // (4 * (rows.capacity + SPARE_COLUMNS)) // _wave_rows(rows) * _wave_rows(rows)


def _host_is_faster(rows: PagedRows, k: int, scratch_bytes: int, tokens_per_key: int) -> bool:
    wave = _wave_rows(rows)
    return (
        rows.heads == HEADS
        and len(rows.block_table) == 1
        and rows.q_fp8.is_contiguous()
        and rows.weights.is_contiguous()
        # Ours skips the rows that have at most k keys.
        and rows.capacity - len(rows) // tokens_per_key >= k
        and len(rows) >= MIN_WAVE_FILL * max(triton.cdiv(len(rows), wave), 1) * wave
        and _rows_that_fit(rows, scratch_bytes) > 0
    )


def topk_gathered(rows: PagedRows, selection: Selection, scorer: HostScorer, scratch_bytes: int) -> None:
    gathered = _gather(rows.cache, rows.block_table[0])
    ends = rows.lengths.clamp(0, rows.capacity).int()
    starts = torch.zeros_like(ends)
    step = _rows_that_fit(rows, scratch_bytes)
    for start in range(0, len(rows), step):
        span = slice(start, start + step)
        chunk = rows.chunk(span)
        selection.from_matrix(chunk, scorer(chunk.q_fp8, gathered, chunk.weights, starts[span], ends[span]))


def topk_fastest(
    scorer: HostScorer | None,
    q_fp8: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    tokens_per_key: int = 1,
    **options: Any,
) -> torch.Tensor:
    """`topk_paged`, with `scorer` in the place of ours where that is faster.

    A prefill's `block_table` must end at the last page of its longest request, and `requests` must
    name rows that it has.
    """
    if scorer is not None and (requests := options.get("requests")) is not None:
        rows = PagedRows.checked(q_fp8, weights, cache, block_table, lengths, requests, 1)
        scratch_bytes = options.get("scratch_bytes", DEFAULT_SCRATCH_BYTES)
        if _host_is_faster(rows, k, scratch_bytes, tokens_per_key):
            selection = Selection.checked(rows, k, *map(options.get, ("out", "slot_table", "offsets")))
            topk_gathered(rows, selection, scorer, scratch_bytes)
            return selection.out
    return topk_paged(q_fp8, weights, cache, block_table, lengths, k, **options)
