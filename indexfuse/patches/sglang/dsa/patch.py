"""Replace the DSA indexer's front, scoring and selection in SGLang."""

from typing import Any

from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

from indexfuse.hooks import PatchContext
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.common.layers import Layers
from indexfuse.patches.common.warm_up import OFFSETS, POSITIONS, SLOTS, warm_up
from indexfuse.patches.sglang import releases, start
from indexfuse.patches.sglang.dsa import front, portable, selection, selection_alone
from indexfuse.patches.sglang.dsa import layers as dsa_layers
from indexfuse.patches.sglang.dsa.choice import setup_of

__all__ = ["declare", "setup_of"]


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode) -> None:
    alone = LayerIndexer(spec, mode)
    layers = dsa_layers.declare(context) if mode.scores else Layers(lambda indexer: alone)

    def warm_up_layer(runner: Any, indexer: Any) -> None:
        forms = (SLOTS, OFFSETS) if getattr(runner.attn_backend, "use_fused_topk", True) else (POSITIONS,)
        if layer := layers[indexer]:
            warm_up(
                layer,
                lambda: start.index_cache(runner.token_to_kv_pool, indexer),
                start.tokens_per_decode_request(),
                forms,
            )

    start.before_capture(context, Indexer, warm_up_layer)
    if mode.scores:
        front.declare(context, mode, layers)
        selection.declare(context, layers)
    else:
        selection_alone.declare(context, alone)
    if mode.front is Front.FUSED and releases.CAN_CAPTURE_PREFILL_FRONT:
        from indexfuse.patches.sglang.dsa import prefill_graphs

        prefill_graphs.declare(context, layers)
    if mode.portable:
        portable.declare(context, mode)
