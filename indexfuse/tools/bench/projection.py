"""One GPU poses as the last of eight ranks. Its exchanges are local copies, so only its time means anything."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family, family_of
from indexfuse.indexer.sharding.ranks import Ranks
from indexfuse.patches.common.row_shards import declare_row_shards
from indexfuse.patches.sglang.harness.one_rank import pad_heads
from indexfuse.plugin.startup import Startup
from indexfuse.tools.bench.serving import report_patch
from indexfuse.tools.models.dsa import RANKS
from indexfuse.tools.verify.records import FOLDER_VARIABLE


def moved_bytes(folder: Path, *, create: bool = False) -> "np.memmap[tuple[int], np.dtype[np.int64]]":
    """One count that the worker and the benchmark share: of the bytes that would have reached this rank."""
    return np.memmap(folder / "moved-bytes", np.int64, "w+" if create else "r+", shape=(1,))


def _fill(destination: torch.Tensor, source: torch.Tensor) -> None:
    """With real rows, and not one row over and over, which attention would find in the L2 cache."""
    if len(source) == 0:
        destination.zero_()
        return
    whole, rest = divmod(len(destination), len(source))
    destination[: whole * len(source)].unflatten(0, (whole, len(source))).copy_(source)
    destination[len(destination) - rest :].copy_(source[:rest])


class LocalRanks(Ranks):
    """The last rank's rows see the most keys, so their indices are valid for every row."""

    def __init__(self, folder: Path) -> None:
        super().__init__(SimpleNamespace(rank_in_group=RANKS - 1, world_size=RANKS))
        self._moved = moved_bytes(folder)

    def can_gather(self) -> bool:
        return True

    def gather(self, rows: torch.Tensor, own: torch.Tensor, sizes: list[int]) -> None:
        _fill(rows[: sum(sizes[:-1])], own)
        self._moved[0] += rows.nbytes - own.nbytes

    def all_to_all(self, sent: torch.Tensor, sent_sizes: list[int], received_sizes: list[int]) -> torch.Tensor:
        received = sent.new_empty(sum(received_sizes), *sent.shape[1:])
        _fill(received, sent)
        self._moved[0] += received[: sum(received_sizes[:-1])].nbytes
        return received

    def largest(self, values: Sequence[int]) -> list[int]:
        return list(values)


def projection_patch(startup: Startup) -> Patch:
    """In both engines' workers, whose own groups have one rank."""
    report = report_patch(startup)

    def apply(context: PatchContext) -> None:
        report.apply(context)
        if (startup.engine.name, family_of(context.host.model_config)) == ("sglang", Family.V4):
            pad_heads(context, RANKS)
        if startup.report:
            ranks = LocalRanks(Path(os.environ[FOLDER_VARIABLE]))
            declare_row_shards(context, startup.engine.name, lambda: ranks)

    return replace(report, apply=apply)
