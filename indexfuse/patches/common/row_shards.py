"""The patch that gives each tensor-parallel rank its own rows of a prefill."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from indexfuse.hooks import NotNeeded, Patch, PatchContext
from indexfuse.hooks.engine import Engine
from indexfuse.indexer.config import Family, family_of
from indexfuse.patches.common.indexer_patch import applied_mode
from indexfuse.settings import ShardRows

if TYPE_CHECKING:
    from indexfuse.indexer.sharding.ranks import Ranks

ROW_SHARDS = "row-shards"


def declare_row_shards(
    context: PatchContext, engine: str, ranks_of: Callable[[], "Ranks"] | None = None
) -> None:
    """The engine's module imports the engine, so it is loaded late. `ranks_of` stands in for its group."""
    family = family_of(context.host.model_config)
    mode = applied_mode(context)
    if mode is None or not mode.scores or family is Family.QSA:
        raise NotNeeded("it serves only where we score for DSA or V4")
    if context.settings.shard_rows is ShardRows.NEVER:
        raise NotNeeded("INDEXFUSE_SHARD_ROWS is never")
    if not mode.shares_scratch:
        raise NotNeeded("two overlapping batches could reach the exchanges in either order")
    module = importlib.import_module(f"indexfuse.patches.{engine}.row_shards")
    if ranks_of is None and module.group_size(context) == 1:
        raise NotNeeded("attention is not tensor-parallel")
    context.note(context.settings.shard_rows)
    module.declare(context, mode, ranks_of or module.own_ranks)


def row_shards_patch(engine: Engine, target: str, releases: str, tested: str, *, why: str) -> Patch:
    return Patch(
        name=ROW_SHARDS,
        engine=engine.name,
        target=target,
        releases=releases,
        tested=tested,
        why=why,
        until="The engine splits all of those steps by rows on Hopper.",
        apply=lambda context: declare_row_shards(context, engine.name),
        is_fix=False,
    )
