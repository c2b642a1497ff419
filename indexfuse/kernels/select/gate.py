"""From a row's sample to its gate: a cut-off that nearly twice k of its scores should pass.

The gate only affects speed. If too few pass or too many, the row is scored again without one.
"""

import math

import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.launch import Launch, Place, Target, kernel
from indexfuse.kernels.common.primitives import await_inputs, device_range, release_next_kernel
from indexfuse.kernels.common.rows import visible_keys
from indexfuse.kernels.score.survivors import (
    COUNT,
    EARLY,
    GOLDEN,
    KEYS_PER_SAMPLE,
    LAST_EARLY_KEY,
    LATE,
    LENGTH,
)
from indexfuse.kernels.select.radix import NAN_RANK, ranks_of, score_of

GROUPS = tl.constexpr(512)


def passing_samples(k: int) -> int:
    """If samples were drawn at random, fewer than k scores would pass in one row of 10,000."""
    expected: float = k / KEYS_PER_SAMPLE.value
    return round(expected + 3.5 * math.sqrt(expected) + 4)


@triton.jit
def _load_ranks(row_scores, places, samples):
    return ranks_of(tl.load(row_scores + places, places < samples), places < samples)


@triton.jit
def _passing_rank(row_scores, samples, wanted):
    """One that `wanted` samples reach, or a few more: only each group's best sample counts."""
    groups = tl.arange(0, GROUPS)
    best = tl.full((GROUPS,), NAN_RANK, tl.uint32)
    for turn in device_range(0, tl.cdiv(samples, GROUPS)):
        # Shifted unevenly, so that no period puts the best samples into a few groups.
        places = turn * GROUPS + ((groups + (turn * turn * GOLDEN >> 5)) & (GROUPS - 1))
        best = tl.minimum(best, _load_ranks(row_scores, places, samples))
    rank = tl.zeros((), tl.uint32)
    bit = tl.full((), 1 << 31, tl.uint32)
    while bit > 0:
        rank = tl.where(tl.sum((best < (rank | bit)).to(tl.int32)) < wanted, rank | bit, rank)
        bit >>= 1
    return rank


@triton.jit
def _last_tied_sample(row_scores, samples, wanted, rank):
    """Where samples of exactly this rank have made up the `wanted` number."""
    places = tl.arange(0, GROUPS)
    better, tied = tl.zeros_like(places), tl.zeros_like(places)
    for first in device_range(0, samples, GROUPS):
        ranks = _load_ranks(row_scores, first + places, samples)
        better += (ranks < rank).to(tl.int32)
        tied += (ranks == rank).to(tl.int32)
    missing = wanted - tl.sum(better)
    last = tl.where(tl.sum(tied) > tl.maximum(missing, 1), 0, samples)
    first = last
    while (first < samples) & (missing > 0):
        ties = (_load_ranks(row_scores, first + places, samples) == rank).to(tl.int32)
        last += tl.sum((tl.cumsum(ties) < missing).to(tl.int32))
        missing -= tl.sum(ties)
        first += GROUPS
    return last


@kernel(aligned=("scores",))
def _gate_kernel(scores, scores_stride, lengths, capacity, sample_above, wanted, ARCH: tl.constexpr):
    row = tl.program_id(0)
    await_inputs(ARCH)
    release_next_kernel(ARCH)
    length = visible_keys(lengths, row, True, capacity)
    if length > sample_above:
        row_scores, samples = scores + row.to(tl.int64) * scores_stride, length // KEYS_PER_SAMPLE
        rank = _passing_rank(row_scores, samples, wanted)
        last_tied = _last_tied_sample(row_scores, samples, wanted, rank)
        # Nothing is above infinity. A cut-off of NaN lets every score pass.
        early, above = score_of(rank), score_of(rank - 1)
        tl.debug_barrier()
        tl.store(row_scores + EARLY, early)
        tl.store(row_scores + LATE, tl.where(above == above, above, early))
        cells = row_scores.to(tl.pointer_type(tl.int32))
        tl.store(cells + LAST_EARLY_KEY, last_tied * KEYS_PER_SAMPLE)
        tl.store(cells + LENGTH, length)
        tl.store(cells + COUNT, 0)


def plan_gates(
    chunk: slice, capacity: int, stride: int, sample_above: int, k: int, target: Target, device: torch.device
) -> Launch:
    """The launch that takes `lengths`, and `scores` with a sample for each row above `sample_above` keys."""
    return Launch(
        _gate_kernel, target, chunk.stop - chunk.start, device, lengths=Place("lengths", chunk.start),
        scores_stride=stride, capacity=capacity, sample_above=sample_above, wanted=passing_samples(k),
        num_warps=1,
    )  # fmt: skip
