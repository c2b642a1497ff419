"""Measures each observed step inside the engine's worker, where the live tensors are."""

import importlib
from collections.abc import Sequence
from pathlib import Path

import torch

from indexfuse.hooks import Patch
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels import reference
from indexfuse.kernels.counters import read_counters
from indexfuse.kernels.launch import compiled_variants
from indexfuse.kernels.layout import PAGE_SIZE, pages_for
from indexfuse.patches import ENGINES
from indexfuse.patches.harness import LayerStep
from indexfuse.verify.records import Layer, Row, RunFolder, Step
from indexfuse.verify.truth import LayerTruth, indexer_tensors

SAMPLED_ROWS = 24


class Inspector:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._stage = folder.stage()
        self._counters = read_counters()
        self._steps = 0
        self._tensors: dict[int, dict[str, torch.Tensor]] = {}
        self._truths: dict[int, LayerTruth] = {}

    def begin_step(self) -> bool:
        self._stage = self._folder.stage()
        if self._stage.probed_model is None:
            return False
        if self._steps == 0:
            self._spec = IndexerSpec.from_config(self._stage.probed_model)
            self._tensors = indexer_tensors(Path(self._stage.probed_model))
        self._counters, self._variants = read_counters(), compiled_variants()
        return True

    def end_step(self, kind: str, layers: Sequence[LayerStep]) -> None:
        counters = read_counters().since(self._counters)._asdict()
        counters["compiles"] = compiled_variants() - self._variants
        self._steps += 1
        self._folder.add_step(Step(self._stage.label, self._steps, kind, counters, [*map(self._layer, layers)]))

    def _layer(self, step: LayerStep) -> Layer:
        if step.layer not in self._truths:
            self._truths[step.layer] = LayerTruth(self._spec, self._tensors.pop(step.layer), step.cache)
        self._truths[step.layer].record_keys(step)
        malformed, unordered, rows = 0, 0, []
        if step.picked is not None:
            lengths = step.positions + 1
            valid = well_formed(step.picked, lengths)
            malformed = int((~valid).sum())
            unordered = int(((step.picked.diff(dim=1) < 0) & (step.picked[:, 1:] >= 0)).any(dim=1).sum())
            candidates = (valid & (lengths > self._spec.top_k)).nonzero().flatten().tolist()
            stride = max(1, len(candidates) // SAMPLED_ROWS)
            rows = [self._row(step, row) for row in candidates[::-stride]]
        replayed = step.recompute is not None
        difference = _replay_difference(step) if replayed else ""
        return Layer(step.layer, malformed, unordered, rows, step.picked is not None, replayed, difference)

    def _row(self, step: LayerStep, row: int) -> Row:
        assert step.picked is not None
        length = int(step.positions[row]) + 1
        pages = step.block_table[int(step.requests[row]), : pages_for(length)]
        exact = self._truths[step.layer].scores(step, row, pages, length)
        chosen = torch.zeros(length, dtype=torch.bool, device=exact.device)
        chosen[step.picked[row].long()] = True
        recall = chosen[exact.topk(self._spec.top_k).indices].double().mean()
        if step.queries is None:
            return Row(length, torch.inf, torch.inf, float(recall))
        keys, scales = reference.read_keys(step.cache, pages, length)
        quantized = reference.score(step.queries[0][row], step.queries[1][row], keys) * scales
        shortfall = (quantized[~chosen].max() - quantized[chosen].min()).clamp(min=0) / quantized.std()
        error = (quantized - exact).square().mean().sqrt() / exact.std()
        return Row(length, *torch.stack([shortfall, error, recall]).nan_to_num(torch.inf, torch.inf).tolist())


def well_formed(picked: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Whether each row holds min(n, k) distinct visible positions, in any order, and then -1."""
    filled = torch.arange(picked.shape[1], device=picked.device) < lengths[:, None]
    visible = (picked >= 0) & (picked < lengths[:, None])
    ordered = picked.sort(dim=1).values
    repeated = ((ordered.diff(dim=1) == 0) & (ordered[:, 1:] >= 0)).any(dim=1)
    return torch.where(filled, visible, picked == -1).all(dim=1) & ~repeated


def _written_keys(step: LayerStep) -> torch.Tensor:
    page, in_page = step.slots.long() // PAGE_SIZE, step.slots.long() % PAGE_SIZE
    codes, scales = (view[page, in_page] for view in reference.cache_views(step.cache))
    return torch.cat([codes, scales[:, None].view(torch.uint8)], dim=1)


def _replay_difference(step: LayerStep) -> str:
    assert step.recompute is not None
    replayed_keys = _written_keys(step)
    picked = step.recompute()
    if not torch.equal(replayed_keys, _written_keys(step)):
        return "cached keys"
    if picked is None or step.picked is None:
        return "" if picked is step.picked else "indices"
    if torch.equal(picked, step.picked):
        return ""
    return "order of indices" if torch.equal(picked.sort().values, step.picked.sort().values) else "indices"


def probe_patch(engine: str, folder: str) -> Patch:
    inspector = Inspector(RunFolder(Path(folder)))
    return Patch(
        name="verify-probe",
        engine=engine,
        target=ENGINES[engine].load_target,
        tested="",
        why="indexfuse verify inspects the indexers' live tensors.",
        until="The run ends.",
        apply=lambda context: importlib.import_module(f"indexfuse.patches.{engine}.probe").declare(
            context, inspector
        ),
    )
