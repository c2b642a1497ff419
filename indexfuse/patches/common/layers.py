"""Each of an engine's indexer modules, with the layer's indexer that serves it."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from indexfuse.indexer.layer import LayerIndexer

Layer = TypeVar("Layer", bound=LayerIndexer)


class Layers(Generic[Layer]):
    """A layer is built at its first use, when the weights have their final form. It goes with its module."""

    def __init__(self, build: Callable[[Any], Layer]) -> None:
        self._build = build
        self._built: weakref.WeakKeyDictionary[Any, Layer] = weakref.WeakKeyDictionary()

    def __getitem__(self, module: Any) -> Layer:
        layer = self._built.get(module)
        return self._built.setdefault(module, self._build(module)) if layer is None else layer
