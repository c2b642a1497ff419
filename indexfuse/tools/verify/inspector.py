"""Measures each observed step inside the engine's worker, where the live tensors are."""

import contextlib
import hashlib
import importlib
import os
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.mode import Front
from indexfuse.indexer.sharding.shards import exchanges
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.counters import read_counters
from indexfuse.kernels.common.launch import compiled_variants
from indexfuse.kernels.common.layout import GROUP_SIZE, keys_per_page
from indexfuse.kernels.grouped.reference import expand_groups
from indexfuse.kernels.score.reference import read_keys, score
from indexfuse.patches.common.harness.driver import LayerStep
from indexfuse.plugin.startup import Startup
from indexfuse.tools.verify.parity import ModuleTwin
from indexfuse.tools.verify.records import FOLDER_VARIABLE, OTHER_ORDER, LayerRecord, Row, RunFolder, StepRecord
from indexfuse.tools.verify.truth import TRUTHS, LayerTruth, indexer_tensors

SAMPLED_ROWS = 24


class Inspector:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._stage = folder.stage()
        self._counters = read_counters()
        self._steps = 0
        self._tensors: dict[int, dict[str, torch.Tensor]] = {}
        self._truths: dict[int, LayerTruth] = {}
        self._twins: dict[int, ModuleTwin] = {}
        # The engine that the public module must match, if this worker's mode promises that.
        self.matched_engine: str | None = None

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._folder.add_error(traceback.format_exc())
            raise

    def begin_step(self) -> bool:
        self._stage = self._folder.stage()
        if self._stage.probed_model is None:
            return False
        if self._steps == 0:
            self._spec = IndexerSpec.from_config(self._stage.probed_model)
            self._tensors = indexer_tensors(Path(self._stage.probed_model))
        self._counters, self._variants = read_counters(), compiled_variants()
        self._exchanges = exchanges.copy()
        return True

    def end_step(self, kind: str, layers: Sequence[LayerStep]) -> None:
        counters = read_counters().since(self._counters)._asdict()
        counters["compiles"] = compiled_variants() - self._variants
        counters |= {name: count - self._exchanges[name] for name, count in exchanges.items()}
        self._steps += 1
        self._folder.add_step(
            StepRecord(self._stage.label, self._steps, kind, counters, [*map(self._layer, layers)])
        )

    def _layer(self, step: LayerStep) -> LayerRecord:
        spec = self._spec
        if step.layer not in self._truths:
            tensors, model = self._tensors.pop(step.layer), str(self._stage.probed_model)
            self._truths[step.layer] = TRUTHS[spec.family](spec, tensors, step.cache)
            if self.matched_engine:
                self._twins[step.layer] = ModuleTwin(self.matched_engine, model, tensors, step.cache)
        parity = self._twins[step.layer].difference(step) if self._twins else None
        self._truths[step.layer].record_tokens(step)
        malformed, unordered, rows = 0, 0, []
        if step.picked is not None:
            lengths, picked = (step.positions + 1) // spec.tokens_per_key, step.picked
            if picked.shape[1] > spec.top_k:
                picked = groups_of(picked, step.positions + 1)
            valid = well_formed(picked, lengths)
            is_own = torch.ones_like(valid)
            if step.own_rows is not None:
                is_own = torch.zeros_like(valid).index_fill_(0, step.own_rows, True)
            malformed = int((is_own & ~valid).sum())
            unordered = int(((picked.diff(dim=1) < 0) & (picked[:, 1:] >= 0)).any(dim=1).sum())
            candidates = (valid & (lengths > spec.top_k)).nonzero().flatten().tolist()
            stride = max(1, len(candidates) // SAMPLED_ROWS)
            rows = [self._row(step, row, picked[row]) for row in candidates[::-stride]]
        replayed = step.recompute is not None
        difference = _replay_difference(step, spec.tokens_per_key) if replayed else ""
        all_picked = step.picked if step.own_rows is None else None
        digests = [_digest(each) for each in (step.positions, all_picked) if each is not None]
        record = LayerRecord(
            step.layer, malformed, unordered, rows, step.picked is not None, replayed, difference, *digests
        )
        return replace(record, parity=parity)

    def _row(self, step: LayerStep, row: int, picked: torch.Tensor) -> Row:
        tokens = int(step.positions[row]) + 1
        length = tokens // self._spec.tokens_per_key
        pages = step.block_table[int(step.requests[row]), : -(-length // keys_per_page(step.cache.shape))]
        exact = self._truths[step.layer].scores(step, row, pages, length)
        chosen = torch.zeros(length, dtype=torch.bool, device=exact.device)
        chosen[picked.long()] = True
        recall = _mean(chosen[exact.topk(self._spec.top_k).indices].double())
        if step.queries is None:
            return Row(tokens, torch.inf, torch.inf, float(recall))
        keys, scales = read_keys(step.cache, pages, length)
        quantized = score(step.queries[0][row], step.queries[1][row], keys) * scales
        shortfall = (quantized[~chosen].max() - quantized[chosen].min()).clamp(min=0) / _deviation(quantized)
        error = _mean((quantized - exact).square()).sqrt() / _deviation(exact)
        return Row(tokens, *torch.stack([shortfall, error, recall]).nan_to_num(torch.inf, torch.inf).tolist())


def _digest(integers: torch.Tensor) -> str:
    return hashlib.sha256(integers.int().cpu().contiguous().numpy().tobytes()).hexdigest()


def _mean(values: torch.Tensor) -> torch.Tensor:
    """SGLang's deterministic mode swaps in a mean that has no fp64, and gets a whole tensor's wrong."""
    return values.sum() / len(values)


def _deviation(values: torch.Tensor) -> torch.Tensor:
    return ((values - _mean(values)).square().sum() / (len(values) - 1)).sqrt()


def well_formed(picked: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Whether each row holds min(n, k) distinct visible positions, in any order, and then -1."""
    filled = torch.arange(picked.shape[1], device=picked.device) < lengths[:, None]
    visible = (picked >= 0) & (picked < lengths[:, None])
    ordered = picked.sort(dim=1).values
    repeated = ((ordered.diff(dim=1) == 0) & (ordered[:, 1:] >= 0)).any(dim=1)
    return torch.where(filled, visible, picked == -1).all(dim=1) & ~repeated


def groups_of(picked: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """QSA's groups. A row that is not their tokens, then the open group's, then -1, is marked as malformed."""
    k = picked.shape[1] // GROUP_SIZE
    counts = (lengths // GROUP_SIZE).clamp(max=k)[:, None]
    groups = picked[:, : k * GROUP_SIZE : GROUP_SIZE] // GROUP_SIZE
    groups = groups.where(torch.arange(k, device=picked.device) < counts, -1)
    return groups.where((expand_groups(groups, lengths) == picked).all(dim=1)[:, None], -2)


def _replay_difference(step: LayerStep, tokens_per_key: int) -> str:
    assert step.recompute is not None
    replayed_keys = step.written_keys(tokens_per_key)
    picked = step.recompute()
    if not torch.equal(replayed_keys, step.written_keys(tokens_per_key)):
        return "cached keys"
    if picked is None or step.picked is None:
        return "" if picked is step.picked else "indices"
    if torch.equal(picked, step.picked):
        return ""
    return OTHER_ORDER if torch.equal(picked.sort().values, step.picked.sort().values) else "indices"


def probe_patch(startup: Startup) -> Patch:
    """It applies last, when the worker has its report."""
    engine, folder = startup.engine, RunFolder(Path(os.environ[FOLDER_VARIABLE]))
    inspector = Inspector(folder)

    def apply(context: PatchContext) -> None:
        if startup.report:
            folder.set_report(startup.report)
            if (mode := startup.report.mode) and mode.invariant and mode.front is Front.FUSED:
                inspector.matched_engine = engine.name
        importlib.import_module(f"indexfuse.patches.{engine.name}.harness.probe").declare(context, inspector)

    return Patch(
        name="verify-probe",
        engine=engine.name,
        target=engine.load_target,
        tested="",
        why="indexfuse verify inspects the indexers' live tensors.",
        until="The run ends.",
        apply=apply,
    )
