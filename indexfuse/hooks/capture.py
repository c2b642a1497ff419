"""Capture safety: a CUDA graph replays the side of each host branch that its dummy batch took.

So while a graph is captured, the host-side bounds must be the worst that any replay can bring.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pluggy


class BoundError(ValueError):
    """A plugin gave a bound that the engine cannot use."""


@dataclass(frozen=True, kw_only=True)
class Capture:
    """A graph that is about to be captured."""

    engine: str
    # The most tokens that a step can have and still replay this graph.
    num_tokens: int
    # The longest context that the engine accepts.
    max_model_len: int
    # The engine's own object that holds its arguments.
    engine_config: Any = None


def worst_case_bounds(
    manager: pluggy.PluginManager, capture: Capture, known: Collection[str]
) -> dict[str, int]:
    """The largest value that any plugin gives each bound. `known` names the engine's bounds."""
    worst: dict[str, int] = {}
    for plugin in manager.list_name_plugin():
        for name, value in _ask(manager, *plugin, capture, known):
            worst[name] = max(value, worst.get(name, value))
    return worst


def raise_to_bounds(metadata: object, bounds: Mapping[str, int]) -> None:
    """Never lowers a value: the dummy batch itself runs, and must stay within its bounds."""
    for name, worst in bounds.items():
        current = getattr(metadata, name)
        # None means that the feature behind this bound is off.
        if current is not None:
            setattr(metadata, name, max(current, worst))


def _ask(
    manager: pluggy.PluginManager, plugin_name: str, plugin: object, capture: Capture, known: Collection[str]
) -> list[tuple[str, int]]:
    """Each plugin is asked alone, so that an error can name it."""
    hook = manager.subset_hook_caller("indexfuse_capture_bounds", manager.get_plugins() - {plugin})
    try:
        bounds = [bound for answer in hook(capture=capture) for bound in answer.items()]
    except Exception as error:
        raise BoundError(f"{plugin_name} gave no capture bounds ({type(error).__name__}: {error})") from error
    for name, value in bounds:
        if name not in known:
            raise BoundError(
                f"{plugin_name} names the bound {name!r}, but {capture.engine} has {', '.join(sorted(known))}"
            )
        if type(value) is not int or value < 0:
            raise BoundError(f"{plugin_name} gives {name} as {value!r}, which is no int of 0 or more")
    return bounds
