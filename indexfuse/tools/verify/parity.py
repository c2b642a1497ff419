"""The check `module_parity`: the public module, given an engine's inputs, must repeat its keys and picks."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from indexfuse.indexer.families.dsa import DSAIndexer
from indexfuse.kernels.common.rows import slots_at
from indexfuse.patches.common.harness.driver import LayerStep
from indexfuse.tools.verify.checks import Measure
from indexfuse.tools.verify.records import Run

CHECK = "module_parity"


class ModuleTwin:
    """It loads the checkpoint as a trainer would, and keeps its own cache on the engine's pages."""

    def __init__(self, engine: str, model: str, tensors: dict[str, torch.Tensor], cache: torch.Tensor) -> None:
        self._module = DSAIndexer.from_config(model, device=cache.device, engine=engine)
        self._module.load_weights(tensors)
        self._cache = cache.new_zeros(cache.shape)

    def difference(self, step: LayerStep) -> str:
        picked = self._module(
            step.hidden, step.q_latent, positions=step.positions, cache=self._cache,
            slots=slots_at(step.block_table, step.requests, step.positions), block_table=step.block_table,
            lengths=step.positions + 1, requests=step.requests,
        )  # fmt: skip
        if not torch.equal(step.written_keys(), replace(step, cache=self._cache).written_keys()):
            return "cached keys"
        rows = slice(None) if step.own_rows is None else step.own_rows
        return "" if step.picked is None or (picked[rows] == step.picked[rows]).all() else "indices"


def measure(ours: Run) -> Iterator[Measure]:
    """Nothing where the worker's front is not one that a module can match."""
    compared = [(step, layer) for step in ours.steps for layer in step.layers if layer.parity is not None]
    if not compared:
        return
    differences = [
        f"{layer.parity}: layer {layer.layer}, step {step.number} ({step.kind}, {step.stage})"
        for step, layer in compared
        if layer.parity
    ]
    equal = f"{len(compared) - len(differences)} of {len(compared)}"
    yield Measure(CHECK, "layer steps with the module's keys and picks", "not run", equal, not differences)
    if differences:
        yield Measure(CHECK, "first difference", "not run", differences[0], None)
