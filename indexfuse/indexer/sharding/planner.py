"""Whether a prefill's rows are shared, and where they are cut.

A rank that decided otherwise than the rest would hang them all. So this reads only what every rank
has alike, and counts in integers: picoseconds of one average layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import triton
from numpy.typing import NDArray

from indexfuse.indexer.config import Family
from indexfuse.indexer.sharding.links import MICROSECOND, Link
from indexfuse.indexer.sharding.ranks import Ranks
from indexfuse.indexer.sharding.shards import Shards
from indexfuse.indexer.spec import IndexerSpec

Costs = NDArray[np.int64]

# An H200's times. A slower GPU saves more than these say, and so is never split too early.
WRITING_A_ROW = 2_000
SELECTING_A_ROW = 20_000
SELECTING_A_KEY = 2
SCORING_FOUR_HEADS = 1
ATTENDING_TO_A_KEY = 340
# FlashMLA attends for so many heads at once, and a rank with fewer is padded.
HEAD_BLOCK = 64
# Its own rows' queries, twice, must fit where stock keeps all rows' padded queries and outputs.
MOST_HEADS_A_ROW = 60
# The least that a real layer's GEMMs, experts and all-reduces take. V4's attention is among those.
OTHER_WORK_A_ROW = {Family.DSA: 400_000, Family.V4: 550_000}
# Sharing must promise a layer this many percent.
MARGIN = 3

_NO_ROWS = np.zeros(0, np.int64)


class Prefill(NamedTuple):
    """Each request's new tokens, and its length with them. Its first row is the step's row `start`."""

    new_tokens: Sequence[int]
    lengths: Sequence[int]
    start: int = 0
    # Whether this step's attention kernel gives a row the same bytes among any other rows and heads.
    can_attend: bool = False
    # Whether anything but that attention reads the indices.
    needs_all_indices: bool = True


class _Choice(NamedTuple):
    gpu: int
    host: int
    shards: Shards


def gains_from_more_heads(heads: int, ranks: int) -> bool:
    """Whether a rank with so many attention heads pads them, and the kernel takes those of all ranks."""
    every = heads * ranks
    return 0 < heads < HEAD_BLOCK and (every in (HEAD_BLOCK, 2 * HEAD_BLOCK) or HEAD_BLOCK % every == 0)


@dataclass(frozen=True, kw_only=True)
class Planner:
    spec: IndexerSpec
    # Of 100 layers, how many select. The others reuse a selection, or have none.
    selecting_layers: int
    # How long the engine's Python takes for a layer of so many rows. A faster GPU would only wait for it.
    host_microseconds: Callable[[int], int]
    gather: Link
    # Set if attention can be shared, with this rank's heads.
    attention: Link | None = None
    heads: int = 0
    # Shares every step, in the furthest way that it can.
    always: bool = False

    def plan(self, ranks: Ranks, prefill: Prefill) -> Shards | None:
        spans = zip(prefill.new_tokens, prefill.lengths, strict=False)
        tokens = np.concatenate([_NO_ROWS, *(np.arange(end - new + 1, end + 1) for new, end in spans)])
        if (rows := len(tokens)) == 0:
            return None
        keys, k = tokens.clip(min=0) // self.spec.tokens_per_key, self.spec.top_k
        each_key = SELECTING_A_KEY + SCORING_FOUR_HEADS * self.spec.heads // 4
        selecting = np.where(keys > k, keys * each_key + SELECTING_A_ROW, WRITING_A_ROW)
        selecting = selecting * self.selecting_layers // 100
        may_attend = self.attention is not None and prefill.can_attend
        attending = keys.clip(max=k) * ATTENDING_TO_A_KEY * may_attend
        unshared_attention = int(attending.sum())

        choices = [self._choice(ranks, prefill, selecting, unshared_attention, attends=False)]
        if may_attend:
            costs = selecting + attending * triton.cdiv(self.heads * ranks.size, HEAD_BLOCK)
            choice = self._choice(ranks, prefill, costs, 0, attends=True)
            if max(choice.shards.sizes) * self.heads * ranks.size <= rows * MOST_HEADS_A_ROW:
                choices.append(choice)
        if self.always:
            return choices[-1].shards

        other_work = rows * OTHER_WORK_A_ROW[self.spec.family]
        engines_python = self.host_microseconds(prefill.start + rows) * MICROSECOND

        def layer_time(gpu: int, host: int) -> int:
            return max(gpu + other_work, host + engines_python)

        best = min(choices, key=lambda each: layer_time(each.gpu, each.host))
        unshared = layer_time(int(selecting.sum()) + unshared_attention, 0)
        return best.shards if layer_time(best.gpu, best.host) * (100 + MARGIN) <= unshared * 100 else None

    def _choice(self, ranks: Ranks, prefill: Prefill, costs: Costs, besides: int, *, attends: bool) -> _Choice:
        before = np.concatenate([[0], (costs + 1).cumsum()])
        cuts = before.searchsorted(before[-1] * np.arange(ranks.size + 1) // ranks.size)
        bounds = tuple((prefill.start + cuts).tolist())
        shards = Shards(ranks, bounds, prefill.needs_all_indices or not attends, attends)
        # The busiest rank sets the pace of an exchange too.
        rows, gpu, host = max(shards.sizes) * ranks.size, int(np.diff(before[cuts]).max()) + besides, 0
        for link, layers in (
            (self.gather, self.selecting_layers * shards.gathers),
            (self.attention, 100 * attends),
        ):
            if link:
                gpu += (link.latency + rows * link.each_row) * layers // 100
                host += link.host * layers // 100
        return _Choice(gpu, host, shards)
