"""The patch that replaces one family's indexer in one engine."""

import importlib
from dataclasses import replace
from typing import Any

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family
from indexfuse.patches.common.conditions import require_indexer

INDEXER_PATCHES = {family: f"{family.name.lower()}-indexer" for family in Family}
UNORDERED = "Stock top-k returns its winners in thread order, so greedy answers do not repeat."


def indexer_patch(family: Family, module: str, **fields: Any) -> Patch:
    """`module` imports the engine, so it is loaded late. It has three names:

    `setup_of(context)` describes the engine's arguments, `declare(context, spec, mode)` declares the
    replacements, and `write_keys` is the engine's own cache writer, for the self-check.
    """

    def apply(context: PatchContext) -> object:
        spec = require_indexer(context.host, family)
        from indexfuse.kernels.common.counters import counter_storage
        from indexfuse.patches.common import choice, self_check

        device, engine = choice.worker_device(), importlib.import_module(module)
        # vLLM's memory profiling captures graphs before any warm-up, and its eager pass may skip our kernels.
        counter_storage(device)
        mode = choice.choose_mode(spec, choice.gpu_of(device), engine.setup_of(context), context.settings)
        spec = replace(spec, encoding=mode.encoding(spec.encoding))
        context.note(str(mode))
        engine.declare(context, spec, mode)
        self_check.declare(context, spec, mode, engine.write_keys)
        return mode

    return Patch(name=INDEXER_PATCHES[family], apply=apply, **fields)
