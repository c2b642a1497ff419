"""Fused, repeatable indexer kernels for sparse-attention models, and a plugin that serves with them.

Engines import this package in every process, so public names load on first use: importing it
imports neither torch nor an engine.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from indexfuse.indexer.families.dsa import DSAIndexer
    from indexfuse.indexer.families.grouped import QSAIndexer, V4Indexer
    from indexfuse.indexer.functional import prepare, prepare_keys
    from indexfuse.indexer.spec import IndexerSpec
    from indexfuse.kernels.attention.sparse import sparse_attention
    from indexfuse.kernels.common.counters import read_counters
    from indexfuse.kernels.score.paged import score_paged
    from indexfuse.kernels.select.matrix import select_topk
    from indexfuse.kernels.select.paged import topk_paged

__version__ = "0.1.0"

__all__ = [
    "DSAIndexer",
    "IndexerSpec",
    "QSAIndexer",
    "V4Indexer",
    "prepare",
    "prepare_keys",
    "read_counters",
    "score_paged",
    "select_topk",
    "sparse_attention",
    "topk_paged",
]

_MODULES = {
    "DSAIndexer": "indexer.families.dsa",
    "IndexerSpec": "indexer.spec",
    "QSAIndexer": "indexer.families.grouped",
    "V4Indexer": "indexer.families.grouped",
    "prepare": "indexer.functional",
    "prepare_keys": "indexer.functional",
    "read_counters": "kernels.common.counters",
    "score_paged": "kernels.score.paged",
    "select_topk": "kernels.select.matrix",
    "sparse_attention": "kernels.attention.sparse",
    "topk_paged": "kernels.select.paged",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
