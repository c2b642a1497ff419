"""The pluggy hooks. Other packages implement them under the entry-point group `indexfuse`."""

import importlib.metadata
import re
from collections.abc import Iterable, Mapping

import pluggy

from indexfuse.hooks.capture import Capture
from indexfuse.hooks.patch import Patch, PatchContext, Unsupported
from indexfuse.settings import Settings, SettingsError, nearest

GROUP = "indexfuse"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


class Specs:
    @hookspec
    def indexfuse_patches(self, engine: str) -> Iterable[Patch]:  # type: ignore[empty-body]
        """Return patches for `engine`, "sglang" or "vllm". Do not import the engine here."""

    @hookspec
    def indexfuse_capture_bounds(self, capture: Capture) -> Mapping[str, int] | None:
        """Return the worst case of host-side bounds in any replay of this graph, by the engine's names.

        The largest answer wins. It is also called once before the model loads, to check the names.
        """


class _BrokenExtension:
    """Offers one patch that fails, so that the log line, strict mode and the other ranks all see it."""

    def __init__(self, name: str, error: Exception) -> None:
        self._name = "extension-" + re.sub(r"[,\s]+", "-", name.lower())
        self._problem = f"{type(error).__name__}: {error}"

    def _fail(self, context: PatchContext) -> None:
        raise Unsupported(self._problem)

    @hookimpl
    def indexfuse_patches(self, engine: str) -> list[Patch]:
        stand_in = Patch(
            name=self._name,
            engine=engine,
            target=f"{__name__}:Specs.indexfuse_patches",
            tested="",
            why="An installed extension could not list its patches.",
            until="The extension is repaired or removed.",
            apply=self._fail,
        )
        return [stand_in]


def plugin_manager(built_in: object) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Specs)
    manager.register(built_in)
    # Sorted, because ranks must apply the same patches in the same order.
    for name in sorted(importlib.metadata.entry_points(group=GROUP).names):
        try:
            manager.load_setuptools_entrypoints(GROUP, name)
            manager.check_pending()
        except Exception as error:
            if manager.has_plugin(name):
                manager.unregister(name=name)
            manager.register(_BrokenExtension(name, error), name)
    return manager


def collect_patches(manager: pluggy.PluginManager, engine: str) -> list[Patch]:
    """Built-in patches first, and each after its needs. One plugin's error spares the others."""
    patches: list[Patch] = []
    for name, plugin in manager.list_name_plugin():
        hook = manager.subset_hook_caller("indexfuse_patches", manager.get_plugins() - {plugin})
        try:
            patches += [patch for batch in hook(engine=engine) for patch in batch if patch.engine == engine]
        except Exception as error:
            patches += _BrokenExtension(name, error).indexfuse_patches(engine)
    names = [patch.name for patch in patches]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"More than one {engine} patch is called {', '.join(repeated)}.")
    unplaced = dict(zip(names, patches, strict=True))

    def after_needs(name: str) -> list[Patch]:
        patch = unplaced.pop(name, None)
        return [*(each for need in patch.needs for each in after_needs(need)), patch] if patch else []

    return [patch for name in names for patch in after_needs(name)]


def check_skipped_names(settings: Settings, manager: pluggy.PluginManager, engines: Iterable[str]) -> None:
    """One environment may serve several engines, so each one's names are valid."""
    names = {patch.name for engine in engines for patch in collect_patches(manager, engine)}
    if unknown := min(settings.skip - names, default=None):
        raise SettingsError(
            f"INDEXFUSE_SKIP names {unknown!r}, which is no patch. Did you mean {nearest(unknown, names)!r}?"
        )
