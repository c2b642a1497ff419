"""The patch that replaces one family's indexer in one engine."""

import functools
import importlib
from dataclasses import replace
from typing import TYPE_CHECKING

from indexfuse.hooks import Patch, PatchContext
from indexfuse.hooks.engine import Engine
from indexfuse.hooks.seams import resolve
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_indexer

if TYPE_CHECKING:
    from indexfuse.indexer.mode import Mode

INDEXER_PATCHES = {family: f"{family.name.lower()}-indexer" for family in Family}
UNORDERED = "Stock top-k returns its winners in thread order, so greedy answers do not repeat."


def applied_mode(context: PatchContext) -> "Mode | None":
    """None if the engine's own indexer runs."""
    return next((context.applied[name] for name in INDEXER_PATCHES.values() if name in context.applied), None)


def indexer_patch(engine: Engine, tested: str, family: Family, target: str, *, why: str, until: str) -> Patch:
    """The family's module imports the engine, so it is loaded late.

    Its `setup_of(context)` describes the engine's arguments, and its `declare(context, spec, mode)`
    declares the replacements.
    """
    package = f"indexfuse.patches.{engine.name}"
    module = "dsa.patch" if family is Family.DSA else family.name.lower()

    def apply(context: PatchContext) -> object:
        spec = require_indexer(context.host, family)
        from indexfuse.kernels.common.counters import counter_storage
        from indexfuse.patches.common import choice, self_check

        device, patch = choice.worker_device(), importlib.import_module(f"{package}.{module}")
        # vLLM's memory profiling captures graphs before any warm-up, and its eager pass may skip our kernels.
        context.check(functools.partial(counter_storage, device))
        setup = patch.setup_of(context)
        mode = choice.choose_mode(spec, choice.gpu_of(device), setup, context.settings)
        spec = replace(spec, encoding=mode.encoding(spec.encoding))
        context.note(str(mode))
        if setup.without_effect:
            context.note(f"no effect: {setup.without_effect}")
        patch.declare(context, spec, mode)
        self_check.declare(context, spec, mode, resolve(f"{package}.start:write_keys"))
        return mode

    return Patch(
        name=INDEXER_PATCHES[family],
        engine=engine.name,
        target=target,
        tested=tested,
        why=why,
        until=until,
        apply=apply,
    )
