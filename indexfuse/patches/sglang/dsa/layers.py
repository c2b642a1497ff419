"""Each of SGLang's indexer modules gets its mode from its own config, which a draft model's may change."""

import weakref
from dataclasses import replace
from typing import Any

from indexfuse.hooks import Call, PatchContext, Unsupported
from indexfuse.indexer.families.dsa_layer import DSALayer
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.common.choice import choose_mode, gpu_of, worker_device
from indexfuse.patches.common.conditions import check_model
from indexfuse.patches.common.layers import Layers, leave_to_stock
from indexfuse.patches.common.linear import join, weights_reader
from indexfuse.patches.common.rope_table import table_reader
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.dsa.choice import setup_of
from indexfuse.patches.sglang.engine import ENGINE
from indexfuse.patches.sglang.targets import DSA_INDEXER

Choice = tuple[IndexerSpec, Mode]


def _choose(context: PatchContext, config: Any) -> Choice | None:
    # A draft's architecture has a name of its own, and the same indexer class.
    values = {**config.to_dict(), "architectures": context.host.model_config["architectures"]}
    try:
        spec = check_model(values)
        mode = choose_mode(spec, gpu_of(worker_device()), setup_of(context, config), context.settings)
    except Unsupported as reason:
        leave_to_stock(context, ENGINE, str(reason))
        return None
    return replace(spec, encoding=mode.encoding(spec.encoding)), mode


def _build(context: PatchContext, indexer: Any, spec: IndexerSpec, mode: Mode) -> LayerIndexer:
    if mode.front is not Front.FUSED:
        return LayerIndexer(spec, mode)
    rotary = indexer.rotary_emb
    # transformers and SGLang differ on the default layout, and the cache must have SGLang's.
    return DSALayer(
        replace(spec, encoding=replace(spec.encoding, rope_interleaved=not rotary.is_neox_style)),
        mode,
        weights_reader(indexer, table_reader(context, ENGINE, mode, lambda: rotary.cos_sin_cache)),
        side_stream=indexer.alt_stream,
    )


def declare(context: PatchContext) -> Layers[Any]:
    """An indexer that stock must serve has the layer None."""
    choices: weakref.WeakKeyDictionary[Any, Choice | None] = weakref.WeakKeyDictionary()

    @context.wrap(f"{DSA_INDEXER}.__init__")
    def choose_and_build(call: Call, self: Any, config: Any) -> None:
        choice = choices[self] = _choose(context, config)
        call()
        if choice is None or not releases.CAN_CHOOSE_FRONT:
            return
        self.apply_hadamard = self.fused_indexer_hadamard = choice[1].hadamard
        if choice[1].front is Front.FUSED and not self.use_dsa_indexer_fusion:
            # Set only now, this takes the fused branch and leaves the parameters as stock names and loads them.
            self.use_dsa_indexer_fusion = True
            join(self.wk, self.weights_proj)

    def can_fuse(call: Call, self: Any) -> Any:
        choice = choices.get(self)
        return call() and not (choice and choice[1].front is Front.SPLIT)

    if releases.CAN_CHOOSE_FRONT:
        context.wrap(f"{DSA_INDEXER}._can_use_dsa_indexer_fusion")(can_fuse)
    return Layers(lambda indexer: (choice := choices[indexer]) and _build(context, indexer, *choice))
