"""Each of an engine's indexer modules, with the layer's indexer that serves it."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from indexfuse.hooks import PatchContext, Unsupported
from indexfuse.hooks.engine import Engine

Layer = TypeVar("Layer")


class Layers(Generic[Layer]):
    """A layer is built at its first use, when the weights have their final form. It goes with its module."""

    def __init__(self, build: Callable[[Any], Layer]) -> None:
        self._build = build
        self._built: weakref.WeakKeyDictionary[Any, Layer] = weakref.WeakKeyDictionary()

    def __getitem__(self, module: Any) -> Layer:
        try:
            return self._built[module]
        except KeyError:
            pass
        return self._built.setdefault(module, self._build(module))


@functools.cache
def _warn_once(logger: str, message: str) -> None:
    logging.getLogger(logger).warning(message)


def leave_to_stock(context: PatchContext, engine: Engine, reason: str) -> None:
    """For a draft model's indexer that is unlike the target's. The worker has reported by then."""
    message = f"indexfuse: the draft model's indexer cannot be replaced ({reason})."
    if context.settings.strict or context.host.deterministic:
        raise Unsupported(f"{message} This mode does not fall back to stock.")
    _warn_once(engine.logger, f"{message} Stock code runs in its place.")
