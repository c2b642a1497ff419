"""Fused, repeatable indexer kernels for sparse-attention models, and a plugin that serves with them.

Engines import this package in every process, so public names load on first use: importing it
imports neither torch nor an engine.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from indexfuse.indexer.config import UnsupportedModelError
    from indexfuse.indexer.families.dsa import DSAIndexer
    from indexfuse.indexer.families.qsa import QSAIndexer
    from indexfuse.indexer.families.v4 import V4Indexer
    from indexfuse.indexer.functional import (
        prepare,
        prepare_keys,
        score_paged,
        select_topk,
        sparse_attention,
        topk_paged,
    )
    from indexfuse.indexer.spec import IndexerSpec
    from indexfuse.indexer.weights import CheckpointError
    from indexfuse.kernels.common.counters import read_counters

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DSAIndexer",
    "IndexerSpec",
    "QSAIndexer",
    "UnsupportedModelError",
    "V4Indexer",
    "prepare",
    "prepare_keys",
    "read_counters",
    "score_paged",
    "select_topk",
    "sparse_attention",
    "topk_paged",
]

# The other names are functions of `indexer.functional`.
_MODULES = {
    "CheckpointError": "indexer.weights",
    "DSAIndexer": "indexer.families.dsa",
    "IndexerSpec": "indexer.spec",
    "QSAIndexer": "indexer.families.qsa",
    "UnsupportedModelError": "indexer.config",
    "V4Indexer": "indexer.families.v4",
    "read_counters": "kernels.common.counters",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'indexer.functional')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
