"""The pluggy hooks. Other packages implement them under the entry-point group `indexfuse`."""

import importlib.metadata
import logging
from collections.abc import Iterable

import pluggy

from indexfuse.hooks.patch import Patch

GROUP = "indexfuse"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


class Specs:
    @hookspec
    def indexfuse_patches(self, engine: str) -> Iterable[Patch]:  # type: ignore[empty-body]
        """Return patches for `engine`, "sglang" or "vllm". Do not import the engine here."""


def plugin_manager(built_in: object) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Specs)
    manager.register(built_in)
    for entry_point in importlib.metadata.entry_points(group=GROUP):
        try:
            manager.load_setuptools_entrypoints(GROUP, entry_point.name)
            manager.check_pending()
        except Exception as error:
            manager.set_blocked(entry_point.name)
            logging.getLogger(GROUP).warning("indexfuse: left out the extension %s: %s", entry_point.name, error)
    return manager


def collect_patches(manager: pluggy.PluginManager, engine: str) -> list[Patch]:
    """Built-in patches first. pluggy calls the plugin that it registered last before the others."""
    batches = reversed(manager.hook.indexfuse_patches(engine=engine))
    patches = [patch for batch in batches for patch in batch if patch.engine == engine]
    names = [patch.name for patch in patches]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"More than one {engine} patch is called {', '.join(repeated)}.")
    return patches
