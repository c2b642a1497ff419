"""The scorer for bundles of rows on Hopper, in Gluon. It gives the Triton kernel's bytes.

Four warps follow the schedule and copy pages into a ring in shared memory. One or two warpgroups
score each page for their own rows, and wait for nothing but the ring.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.counters import BAD_PAGES, count
from indexfuse.kernels.common.gluon_names import start_copy
from indexfuse.kernels.common.launch import kernel
from indexfuse.kernels.common.primitives import await_inputs, release_next_kernel
from indexfuse.kernels.score.hopper_rows import BATCH, COPY, HEAD_DIM, PAGE_SIZE, score_ring
from indexfuse.kernels.score.operands import ALIGNED, WARPGROUP_COLUMNS, ScoringInputs
from indexfuse.kernels.score.schedule import score_share
from indexfuse.kernels.score.signals import EMPTIED, FILLED, await_signal, close_signals, open_signals, signal
from indexfuse.kernels.score.survivors import sampled_key

PAGE_KEY_BYTES = tl.constexpr(layout.PAGE_KEY_BYTES)

_EACH_KEY = tl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_OPERAND = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))


class Ring(NamedTuple):
    keys: Any
    scales: Any
    in_pool: Any
    signals: Any


class Turn(NamedTuple):
    first_row: Any
    last_row: Any
    # One bit for each of the bundle's rows, and one for each warpgroup that has any of them.
    wanted_rows: Any
    busy_groups: Any
    first_page: Any
    pages: Any
    destination: Any
    row_stride: Any


@gluon.jit
def _copy_page(inputs, page, pool_pages, ring, stage, OFFSET: tl.constexpr):
    """Returns 1 if the page is outside the pool, and page 0 stands in for it."""
    in_pool = (page >= 0) & (page < pool_pages)
    base = inputs.cache + gl.where(in_pool, page, 0).to(OFFSET) * inputs.page_stride
    rows = gl.arange(0, PAGE_SIZE, layout=gl.SliceLayout(1, COPY))[:, None]
    dims = gl.arange(0, HEAD_DIM, layout=gl.SliceLayout(0, COPY))[None, :]
    # In two steps, a thread's four copies share one address.
    first = base.to(gl.pointer_type(gl.float8e4nv)) + (rows % 16 * HEAD_DIM + dims)
    start_copy(ring.keys.index(stage), first + (rows - rows % 16) * HEAD_DIM)
    page_scales = (base + PAGE_KEY_BYTES).to(gl.pointer_type(gl.float32))
    start_copy(ring.scales.index(stage), page_scales + gl.arange(0, PAGE_SIZE, layout=_EACH_KEY))
    ring.in_pool.index(stage).store(gl.full((PAGE_SIZE,), 0, gl.int32, _EACH_KEY) + in_pool.to(gl.int32))
    return 1 - in_pool.to(gl.int32)


@gluon.jit
def _find_samples(
    inputs, table_row, pool_pages, index, last_sample, LAYOUT: tl.constexpr, OFFSET: tl.constexpr
):  # fmt: skip
    samples = gl.minimum(index * PAGE_SIZE + gl.arange(0, PAGE_SIZE, layout=LAYOUT), last_sample)
    positions = sampled_key(samples)
    pages = gl.load(table_row + positions // PAGE_SIZE)
    in_pool = (pages >= 0) & (pages < pool_pages)
    return gl.where(in_pool, pages, 0).to(OFFSET) * inputs.page_stride, positions % PAGE_SIZE, in_pool


@gluon.jit
def _copy_samples(inputs, table_row, pool_pages, index, last_sample, ring, stage, OFFSET: tl.constexpr):
    starts, in_page, _ = _find_samples(
        inputs, table_row, pool_pages, index, last_sample, gl.SliceLayout(1, COPY), OFFSET
    )
    scale_starts, scale_places, in_pool = _find_samples(
        inputs, table_row, pool_pages, index, last_sample, _EACH_KEY, OFFSET
    )
    dims = gl.arange(0, HEAD_DIM, layout=gl.SliceLayout(0, COPY))[None, :]
    keys = inputs.cache.to(gl.pointer_type(gl.float8e4nv)) + (starts + in_page * HEAD_DIM)[:, None]
    start_copy(ring.keys.index(stage), keys + dims)
    scales = (inputs.cache + PAGE_KEY_BYTES).to(gl.pointer_type(gl.float32))
    start_copy(ring.scales.index(stage), scales + scale_starts // 4 + scale_places)
    ring.in_pool.index(stage).store(in_pool.to(gl.int32))


@gluon.jit
def _fill_ring(inputs, ring, turn, request, sampled, longest, counters, OFFSET: tl.constexpr):
    STAGES: tl.constexpr = ring.keys.shape[0]
    SLOTS: tl.constexpr = STAGES // BATCH
    table_row = inputs.block_table + gl.maximum(request, 0).to(OFFSET) * inputs.table_stride
    pool_pages = gl.where(request >= 0, inputs.pool_pages, 0)
    last_page = turn.first_page + turn.pages - 1
    bad_pages = 0
    # The spare page after the last is announced, but not copied.
    for batch in range(turn.pages // BATCH + 1):
        first, first_stage = turn.first_page + batch * BATCH, (batch & (SLOTS - 1)) * BATCH
        await_signal(ring.signals + EMPTIED, batch - SLOTS, SLOTS)
        if sampled:
            for page in range(gl.minimum(last_page + 1 - first, BATCH)):
                _copy_samples(
                    inputs, table_row, pool_pages, first + page, longest - 1, ring, first_stage + page, OFFSET
                )
        else:
            for page in range(gl.minimum(last_page + 1 - first, BATCH)):
                bad_pages += _copy_page(
                    inputs, gl.load(table_row + first + page), pool_pages, ring, first_stage + page, OFFSET
                )
        async_copy.commit_group()
        async_copy.wait_group(0)
        # The copies write through the generic proxy, and the MMA reads through the asynchronous one.
        hopper.fence_async_shared()
        signal(ring.signals + FILLED, batch, SLOTS)
    count(counters, BAD_PAGES, bad_pages)


@gluon.jit
def _score_own_rows(
    inputs, ring, queries, turn, GROUP: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr,
    WRITES: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    if turn.busy_groups >> GROUP & 1 == 1:
        score_ring(inputs, ring, queries, turn, GROUP, HEADS, PADDED_HEADS, WRITES, OFFSET)


@gluon.jit
def _score_pages(
    inputs, first_row, last_row, request, sampled, first_page, end_page, destination, row_stride, members,
    limits, counters, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, STAGES: tl.constexpr,
    WRITES: tl.constexpr, OFFSET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    COLUMNS: tl.constexpr = members.shape[0] * PADDED_HEADS
    GROUPS: tl.constexpr = (COLUMNS + WARPGROUP_COLUMNS - 1) // WARPGROUP_COLUMNS
    wanted_rows, longest = gl.sum((limits > 0).to(gl.int32) << members, axis=0), gl.max(limits, axis=0)
    GROUP_ROWS: tl.constexpr = members.shape[0] // GROUPS
    first_is_busy = (wanted_rows & ((1 << GROUP_ROWS) - 1) != 0).to(gl.int32)
    second_is_busy = (wanted_rows >> GROUP_ROWS != 0).to(gl.int32)
    turn = Turn(
        first_row,
        last_row,
        wanted_rows,
        first_is_busy + 2 * second_is_busy,
        first_page,
        end_page - first_page,
        destination,
        row_stride,
    )
    queries = gl.allocate_shared_memory(gl.float8e4nv, (2 * GROUPS, COLUMNS // GROUPS // 2, HEAD_DIM), _OPERAND)
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, (STAGES, PAGE_SIZE, HEAD_DIM), _OPERAND),
        gl.allocate_shared_memory(gl.float32, (STAGES, PAGE_SIZE), _PLAIN),
        gl.allocate_shared_memory(gl.int32, (STAGES, PAGE_SIZE), _PLAIN),
        open_signals(STAGES // BATCH, (first_is_busy + second_is_busy) * BATCH),
    )
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    # The last list has the scoring warps' registers. The copying ones are left 40.
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_fill_ring, (inputs, ring, turn, request, sampled, longest, counters, OFFSET)),
                (_score_own_rows, (inputs, ring, queries, turn, 0, HEADS, PADDED_HEADS, WRITES, OFFSET)),
            ],
            [4],
            [216],
        )
    else:
        gl.warp_specialize(
            [
                (_fill_ring, (inputs, ring, turn, request, sampled, longest, counters, OFFSET)),
                (_score_own_rows, (inputs, ring, queries, turn, 0, HEADS, PADDED_HEADS, WRITES, OFFSET)),
                (_score_own_rows, (inputs, ring, queries, turn, 1, HEADS, PADDED_HEADS, WRITES, OFFSET)),
            ],
            [4, 4],
            [232, 232],
        )
    close_signals(ring.signals, STAGES // BATCH)


@kernel(aligned=ALIGNED, jit=gluon.jit)
def _score_bundles_kernel(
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
        gl.arange(0, MAX_BUNDLES, layout=_EACH_KEY), gl.arange(0, BUNDLE_ROWS, layout=_EACH_KEY), inputs,
        lengths, capacity, requests, first_row, rows_per_request, table_rows, row_count, group_rows, skip_up_to,
        sample_above, settled, scores, scores_stride, scratch_pages, row_starts, counters,
        _score_pages, WRITES, HEADS, PADDED_HEADS, STAGES, OFFSET, ARCH,
    )  # fmt: skip
