"""A worker's sharing of prefill rows: timed once at start-up, then planned for each step."""

import bisect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from indexfuse.hooks import PatchContext
from indexfuse.indexer.config import Family
from indexfuse.indexer.sharding.links import measure_attention, measure_gather
from indexfuse.indexer.sharding.planner import Planner, Prefill, gains_from_more_heads
from indexfuse.indexer.sharding.ranks import Ranks
from indexfuse.indexer.sharding.shards import Shards
from indexfuse.patches.common.choice import worker_device
from indexfuse.patches.common.conditions import check_model
from indexfuse.settings import ShardRows

# What the log line describes.
_CACHED_TOKENS = {"8K": 8 << 10, "128K": 128 << 10}
_STEP_SIZES = range(64, 16385, 64)


class HostTimes(NamedTuple):
    """The microseconds that an engine's Python takes for one layer of a prefill."""

    usual: int
    # V4's layers launch several times as many kernels, which shows in steps that are too large for a graph.
    eager_v4: int
    v4_graph_rows: int = 0


def selecting_layers(model: torch.nn.Module) -> int:
    """Of 100. In both engines, an attention layer has an `indexer`, which may be None."""
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "indexer")]
    selecting = sum(each.indexer is not None and not getattr(each, "skip_topk", False) for each in layers)
    return 100 * selecting // max(len(layers), 1)


class Sharding:
    """Until `start`, and where the group cannot gather, no step is shared."""

    def __init__(
        self, context: PatchContext, ranks_of: Callable[[], Ranks], log: logging.Logger, host: HostTimes
    ) -> None:
        self._spec, self._setting = check_model(context.host.model_config), context.settings.shard_rows
        # Asked for each step, because elastic jobs replace their groups.
        self._ranks_of, self._log, self._host = ranks_of, log, host
        self._planner: Planner | None = None

    def start(self, model: torch.nn.Module, heads: int = 0) -> None:
        """On all ranks, and before the KV cache is sized, which must leave out what NCCL takes here.

        `heads` is this rank's attention heads, if its attention can be shared.
        """
        ranks, device = self._ranks_of(), worker_device()
        if any(ranks.largest([not ranks.can_gather()])):
            self._log.warning("indexfuse: no prefill is split by rows, because the engine's PyNccl is off.")
            return
        attends = gains_from_more_heads(heads, ranks.size)
        self._planner = Planner(
            spec=self._spec,
            selecting_layers=selecting_layers(model),
            host_microseconds=self._host_microseconds,
            gather=measure_gather(ranks, self._spec.top_k, device),
            attention=measure_attention(ranks, heads, device) if attends else None,
            heads=heads,
            always=self._setting is ShardRows.ALWAYS,
        )
        if ranks.rank == 0:
            self._log.info("indexfuse: %d ranks split %s.", ranks.size, self._describe())

    def plan(self, prefill: Prefill) -> Shards | None:
        return self._planner.plan(self._ranks_of(), prefill) if self._planner else None

    def _host_microseconds(self, rows: int) -> int:
        is_eager_v4 = self._spec.family is Family.V4 and rows > self._host.v4_graph_rows
        return self._host.eager_v4 if is_eager_v4 else self._host.usual

    def _describe(self) -> str:
        if self._setting is ShardRows.ALWAYS:
            return "every prefill by rows"
        return "a prefill by rows " + ", and ".join(
            f"{self._smallest_step(cached)} on {name} cached tokens" for name, cached in _CACHED_TOKENS.items()
        )

    def _smallest_step(self, cached: int) -> str:
        def is_shared(new: int) -> bool:
            return (
                self.plan(Prefill([new], [cached + new], can_attend=True, needs_all_indices=False)) is not None
            )

        place = bisect.bisect_left(_STEP_SIZES, True, key=is_shared)
        return f"from {_STEP_SIZES[place]} new tokens" if place < len(_STEP_SIZES) else "never"
