"""Long prefills of one request, scored by the engine's kernel and selected by ours.

With 64 heads, DeepGEMM's scorer outruns ours if it gets whole waves of rows. It reads contiguous
keys, so the request's pages are gathered first. Its sums round differently from ours.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.counters import BAD_PAGES, count
from indexfuse.kernels.common.launch import Launch, Place, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.select.paged import plan_selector

# (q_fp8, (keys, scales), weights, starts, ends) -> fp32 [rows, keys], as `deep_gemm.fp8_mqa_logits`.
EngineScorer = Callable[..., torch.Tensor]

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


def _rows_that_fit(rows: Rows, wave: int, scratch_bytes: int) -> int:
    """In whole waves, beside the gathered keys."""
    pages = rows.block_table.shape[1]
    room = scratch_bytes - pages * layout.PAGE_BYTES
    return room // (4 * (pages * layout.PAGE_SIZE + SPARE_COLUMNS)) // wave * wave


def engine_is_faster(
    rows: Rows, operands: Operands, k: int, target: Target, scratch_bytes: int, tokens_per_key: int
) -> bool:
    """A prefill's `block_table` must end at its last page, and `requests` must name rows that it has."""
    wave = ROWS_PER_MULTIPROCESSOR * target.multiprocessors
    return (
        operands.heads == HEADS
        and rows.requests is not None
        and len(rows.block_table) == 1
        and operands.queries.is_contiguous()
        and operands.weights.is_contiguous()
        # Ours skips the rows that have at most k keys.
        and rows.capacity(operands.cache) - len(rows) // tokens_per_key >= k
        and len(rows) >= MIN_WAVE_FILL * max(triton.cdiv(len(rows), wave), 1) * wave
        and _rows_that_fit(rows, wave, scratch_bytes) > 0
    )


class GatheredTopK:
    """`PagedTopK` for one step's prefill of one request, with contiguous operands and a uint8 cache."""

    def __init__(
        self, rows: Rows, operands: Operands, out: torch.Tensor, target: Target, scratch_bytes: int,
        scorer: EngineScorer,
    ) -> None:  # fmt: skip
        cache, capacity = operands.cache, rows.capacity(operands.cache)
        self._scorer, self._capacity = scorer, capacity
        self._gather = Launch(
            _gather_kernel, target, rows.block_table.shape[1], cache.device, pages=Place("block_table"),
            page_stride=cache.stride(0), pool_pages=len(cache),
            OFFSET=offset_type(cache, torch.empty(capacity, layout.HEAD_DIM, device="meta")),
        )  # fmt: skip
        ends = rows.lengths.clamp(0, capacity).int()
        starts = torch.zeros_like(ends)
        size = _rows_that_fit(rows, ROWS_PER_MULTIPROCESSOR * target.multiprocessors, scratch_bytes)
        self._chunks = [
            (
                slice(rows.start + chunk.start, rows.start + chunk.stop),
                (starts[chunk], ends[chunk]),
                plan_selector(rows, chunk, capacity, out, target),
            )
            for chunk in rows.chunks(size)
        ]
        self._row_starts: dict[tuple[int, int], torch.Tensor] = {}

    def __call__(self, rows: Rows, operands: Operands, out: torch.Tensor, *scratch: object) -> None:
        """The engine's scorer brings its own memory."""
        keys = out.new_empty(self._capacity, layout.HEAD_DIM, dtype=torch.float8_e4m3fn)
        scales = out.new_empty(self._capacity, dtype=torch.float32)
        tensors = operands.tensors(rows, keys=keys, scales=scales, out=out)
        self._gather(tensors)
        for span, bounds, select in self._chunks:
            # Unnamed, one chunk's scores are freed before the next one's are made.
            inputs = (operands.queries[span], (keys, scales), operands.weights[span], *bounds)
            select(tensors | self._as_scratch(self._scorer(*inputs)))

    def _as_scratch(self, scores: torch.Tensor) -> dict[str, torch.Tensor]:
        if scores.stride(0) % layout.PAGE_SIZE or scores.data_ptr() % 16:
            scores = scores.clone(memory_format=torch.contiguous_format)
        count, pages = shape = scores.shape[0], scores.stride(0) // layout.PAGE_SIZE
        if shape not in self._row_starts:
            self._row_starts[shape] = row_starts = scores.new_zeros(2 * count, dtype=torch.int32)
            torch.arange(0, count * pages, pages, out=row_starts[:count])
        return {"scores": scores, "row_starts": self._row_starts[shape]}
