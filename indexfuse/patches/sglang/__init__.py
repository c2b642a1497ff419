"""SGLang's patches, and where the plugin meets its start-up."""

import functools

from indexfuse.indexer.config import Family
from indexfuse.patches.common.fault_log import fault_log_patch
from indexfuse.patches.common.indexer_patch import UNORDERED, indexer_patch
from indexfuse.patches.common.metrics import metrics_patch
from indexfuse.patches.common.row_shards import row_shards_patch
from indexfuse.patches.common.stack_room import stack_room_patch
from indexfuse.patches.sglang.dsa import invariant
from indexfuse.patches.sglang.engine import ENGINE, TESTED
from indexfuse.patches.sglang.fixes import offset_width, qsa_gather_clamp, qsa_steady_mix, ray_actors
from indexfuse.patches.sglang.targets import DSA_INDEXER, LOOP, QSA_INDEXER, READY, RUNNER, V4_FORWARD

_indexer = functools.partial(indexer_patch, ENGINE, TESTED)

PATCHES = (
    _indexer(
        Family.DSA,
        DSA_INDEXER,
        why=f"{UNORDERED} Stock also runs DeepSeek-V3.2's query and key paths unfused.",
        until="SGLang's top-k is exact and ordered, and it fuses the indexer for both RoPE layouts.",
    ),
    _indexer(Family.V4, V4_FORWARD, why=UNORDERED, until="SGLang's top-k is exact and ordered."),
    _indexer(
        Family.QSA,
        QSA_INDEXER,
        why=f"{UNORDERED} It also loses winners when more than 4096 scores share its threshold bin.",
        until="SGLang's top-k for QSA is exact and ordered.",
    ),
    qsa_steady_mix.PATCH,
    qsa_gather_clamp.PATCH,
    invariant.ARGUMENTS,
    invariant.ATTENTION,
    row_shards_patch(
        ENGINE,
        f"{RUNNER}.alloc_memory_pool",
        ">=1.0.1",
        TESTED,
        why="On Hopper, every tensor-parallel rank runs a prefill's whole indexer, and pads its few "
        "attention heads to 64.",
    ),
    offset_width.GATHER,
    offset_width.TRITON_ATTENTION,
    ray_actors.PATCH,
    fault_log_patch(ENGINE, READY, f"{RUNNER}.forward", TESTED),
    metrics_patch(ENGINE, f"{RUNNER}.forward", TESTED),
    stack_room_patch(ENGINE, [LOOP], TESTED),
)

__all__ = ["ENGINE", "PATCHES"]
