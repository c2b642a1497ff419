"""vLLM's patches, and where the plugin meets its start-up."""

import functools

from indexfuse.indexer.config import Family
from indexfuse.patches.common.fault_log import fault_log_patch
from indexfuse.patches.common.indexer_patch import UNORDERED, indexer_patch
from indexfuse.patches.common.metrics import metrics_patch
from indexfuse.patches.common.row_shards import row_shards_patch
from indexfuse.patches.common.stack_room import stack_room_patch
from indexfuse.patches.vllm.dsa import invariant
from indexfuse.patches.vllm.engine import ENGINE, TESTED
from indexfuse.patches.vllm.fixes import capture_bounds, compressor_boundary, elastic_ranks, shared_selections
from indexfuse.patches.vllm.targets import (
    DSA_ATTENTION,
    INDEXER_METADATA_BUILDER,
    LOOPS,
    QSA_DECODE,
    V4_SCORING_OP,
    WORKER,
)

_indexer = functools.partial(indexer_patch, ENGINE, TESTED)
_WHY = f"{UNORDERED} Stock also reserves scores for every decode row at the full context length."
_UNTIL = "vLLM's top-k is exact and ordered, and its decode scores are capped on Hopper."

PATCHES = (
    _indexer(Family.DSA, DSA_ATTENTION, why=_WHY, until=_UNTIL),
    _indexer(Family.V4, V4_SCORING_OP, why=_WHY, until=_UNTIL),
    _indexer(Family.QSA, QSA_DECODE, why=UNORDERED, until="vLLM's top-k is exact and ordered."),
    invariant.PATCH,
    row_shards_patch(
        ENGINE,
        INDEXER_METADATA_BUILDER,
        ">=0.34",
        TESTED,
        why="Every tensor-parallel rank runs the whole indexer for V4's prefills, and for DSA's below "
        "1024 tokens, however long their context.",
    ),
    capture_bounds.PATCH,
    compressor_boundary.PATCH,
    shared_selections.PATCH,
    elastic_ranks.PATCH,
    fault_log_patch(ENGINE, f"{WORKER}.compile_or_warm_up_model", f"{WORKER}.execute_model", TESTED),
    metrics_patch(ENGINE, f"{WORKER}.execute_model", TESTED),
    stack_room_patch(ENGINE, LOOPS, TESTED),
)

__all__ = ["ENGINE", "PATCHES"]
