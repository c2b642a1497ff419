"""A small standalone run is recorded once. Each test damages it before the inspector sees it."""

import json
from dataclasses import replace

import pytest
import torch
from rich.console import Console

from indexfuse.indexer.mode import Front, Mode
from indexfuse.kernels.common.counters import read_counters
from indexfuse.kernels.front import reference
from indexfuse.kernels.select import reference as select_reference
from indexfuse.tools.cli import main
from indexfuse.tools.models import small as models
from indexfuse.tools.verify import checks, command, session
from indexfuse.tools.verify.inspector import Inspector, well_formed
from indexfuse.tools.verify.records import NOT_RUN, Answers, RunFolder, Stage
from indexfuse.tools.verify.standalone import Standalone
from tests.support import TARGET
from tests.tools.verify.support import TOP_K, tiny_config

PROMPT = list(range(2, 302))
ANSWERS = Answers("0", "none", identical_reruns=8, reruns=8, cached_tokens=0, returned_selections=False)


class Recorder:
    def __init__(self):
        self.steps = []

    def begin_step(self):
        self._before = read_counters()
        return True

    def end_step(self, kind, layers):
        self.steps.append((kind, layers, read_counters().since(self._before)._asdict()))


def record(model, *, kernels):
    recorder = Recorder()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INDEXFUSE_ENABLE", str(kernels))
        Standalone(model, recorder).generate([PROMPT], 2)
    return recorder.steps


def write_tiny(folder, **changes):
    models.write_model(folder, tiny_config() | changes, "none")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def ours(model):
    return record(model, kernels=True)


@pytest.fixture(scope="module")
def stock(model):
    return record(model, kernels=False)


@pytest.fixture(scope="module")
def inspect(model, tmp_path_factory):
    def inspect(steps, damage=lambda layer: layer):
        folder = RunFolder(tmp_path_factory.mktemp("run"))
        folder.set_stage(Stage("prompt", str(model)))
        inspector = Inspector(folder)
        for kind, layers, _ in steps:
            copies = [replace(layer, cache=layer.cache.clone(), recompute=None) for layer in layers]
            inspector.begin_step()
            inspector.end_step(kind, [layer if layer.picked is None else damage(layer) for layer in copies])
        folder.finish(ANSWERS)
        run = folder.read()
        counted = [
            replace(step, counters=step.counters | seen[2]) for step, seen in zip(run.steps, steps, strict=True)
        ]
        return replace(run, steps=counted)

    return inspect


@pytest.fixture(scope="module")
def failures(inspect, stock):
    baseline = inspect(stock)

    def failures(run, fused=True):
        measures = checks.measure(baseline, run, fused=fused, top_k=TOP_K)
        return {(measure.check, measure.name) for measure in measures if measure.passed is False}

    return failures


def test_correct_run_passes(inspect, failures, ours):
    assert failures(inspect(ours)) == set()


def test_wrong_rope_layout_fails_reference(inspect, failures, tmp_path):
    interleaved = record(write_tiny(tmp_path, indexer_rope_interleave=True), kernels=True)
    assert failures(inspect(interleaved)) == {("reference", "worst score error")}


def test_mixed_cache_basis_fails_reference(inspect, failures, ours):
    def rotate_keys_only(layer):
        codes, scales = reference.cache_views(layer.cache)
        keys = reference.hadamard(codes.view(torch.float8_e4m3fn).float() * scales[..., None])
        rotated, rotated_scales = reference.quantize(keys, False)
        codes.copy_(rotated.view(torch.uint8))
        scales.copy_(rotated_scales)
        arguments = (layer.cache, layer.block_table, layer.positions + 1, TOP_K)
        return replace(
            layer, picked=select_reference.topk_paged(*layer.queries, *arguments, requests=layer.requests)
        )

    assert failures(inspect(ours, rotate_keys_only)) == {("reference", "worst score error")}


def test_one_wrong_pick_fails_reference(inspect, failures, ours):
    def swap_one(layer):
        picked = layer.picked.clone()
        picked[-1, 0] = min(set(range(len(PROMPT))) - set(picked[-1].tolist()))
        return replace(layer, picked=picked.sort().values)

    assert failures(inspect(ours, swap_one)) == {("reference", "worst pick, same FP8 inputs")}


def test_unordered_row_fails_reference(inspect, failures, ours):
    run = inspect(ours, lambda layer: replace(layer, picked=layer.picked.flip(1)))
    assert failures(run) == {("reference", "unordered rows")}


def test_malformed_row_fails_reference(inspect, failures, ours):
    run = inspect(ours, lambda layer: replace(layer, picked=layer.picked // 8))
    assert ("reference", "malformed rows") in failures(run)


def test_only_distinct_visible_positions_then_padding_are_well_formed():
    good = [[0, 1, 2, -1], [2, 0, 1, -1]]
    bad = [[0, 1, 1, -1], [0, 1, 3, -1], [0, 1, -1, -1], [0, -1, 1, 2], [0, 1, 2, 0], [0, 1, 2, -2]]
    verdicts = well_formed(torch.tensor(good + bad), torch.full((8,), 3))
    assert verdicts.tolist() == [True] * 2 + [False] * 6


def test_kernels_that_did_not_run_fail_reference(inspect, failures, stock):
    assert failures(inspect(stock)) == {
        ("reference", "selections by our kernels"),
        ("reference", "fused query and key launches"),
    }


def test_fused_kernels_on_the_split_path_fail_reference(inspect, failures, ours):
    assert failures(inspect(ours), fused=False) == {("reference", "fused query and key launches")}


@pytest.mark.parametrize(
    ("mode", "ran", "unexpected"),
    [
        ({}, {"prepare", "score"}, set()),
        ({"front": Front.SPLIT, "reason": "not fused"}, {"score"}, set()),
        ({"front": Front.ENGINE, "scores": False}, set(), set()),
        ({}, set(), {"fused query and key launches", "launches of our scorer"}),
        ({"portable": True}, {"prepare", "score"}, {"launches of our attention"}),
        ({"front": Front.ENGINE, "scores": False}, {"score"}, {"launches of our scorer"}),
    ],
)
def test_in_an_engine_the_kernels_must_be_those_of_the_workers_mode(
    inspect, stock, ours, mode, ran, unexpected
):
    run, idle = inspect(ours), {f"{kernel}_launches": 0 for kernel in {"prepare", "score"} - ran}
    run = replace(
        run,
        mode=Mode(target=TARGET, **mode),
        steps=[replace(step, counters=step.counters | idle) for step in run.steps],
    )
    measures = checks.measure_in_engine(inspect(stock), run, TOP_K)
    assert {measure.name for measure in measures if measure.passed is False} == unexpected


def test_only_the_portable_and_invariant_modes_are_judged_without_a_stock_run(inspect, ours, monkeypatch):
    def stop(enable):
        raise command.RunError("No valid attention backend")

    monkeypatch.setitem(checks.CONTEXTS, "4K", range(len(PROMPT) + 2))
    run = replace(inspect(ours), mode=Mode(target=TARGET))
    with pytest.raises(command.RunError):
        command._stock_beside(run, stop, Console(quiet=True))
    for mode in (Mode(target=TARGET, portable=True), Mode(target=TARGET, invariant=True)):
        assert command._stock_beside(replace(run, mode=mode), stop, Console(quiet=True)) is NOT_RUN
    measures = checks.measure_in_engine(NOT_RUN, run, TOP_K)
    assert ({measure.stock for measure in measures}, all(checks.verdicts(measures).values())) == (
        {"not run"},
        True,
    )
    assert next(measure.ours for measure in measures if measure.name == "recall at 4K").endswith("%")


def test_fault_on_the_device_fails_reference(inspect, failures, ours):
    faulty = [(kind, layers, counters | {"bad_pages": 1}) for kind, layers, counters in ours]
    assert failures(inspect(faulty)) == {("reference", "faults counted on the device")}


@pytest.mark.parametrize(
    ("top_k", "recall", "passes"),
    [(2048, 0.976, True), (2048, 0.974, False), (64, 0.96, True), (64, 0.9, False)],
)
def test_recall_must_stay_near_that_of_stock(inspect, ours, top_k, recall, passes):
    def with_recall(value):
        run = inspect(ours)
        layer = run.steps[-1].layers[0]
        rows = [replace(layer.rows[0], tokens=4096, recall=value)] * 2
        return replace(run, steps=[replace(run.steps[-1], layers=[replace(layer, rows=rows)])])

    measures = checks.measure(with_recall(0.98), with_recall(recall), fused=True, top_k=top_k)
    assert [measure.passed for measure in measures if measure.name == "recall at 4K"] == [passes]


def test_differing_rerun_fails_repeatable(inspect, failures, ours, model, tmp_path, monkeypatch):
    class Drifting(Standalone):
        calls = 0

        def generate(self, prompts, new_tokens):
            replies = super().generate([PROMPT], new_tokens)
            self.calls += 1
            replies[0].logprobs[-1] += 1e-9 * (self.calls == 7)
            return replies

    monkeypatch.setattr(session, "_start", lambda *_: Drifting(model, Recorder()))
    folder = RunFolder(tmp_path)
    session.run("none", session.Launch(model), folder)
    answers = replace(folder.read().answers, gpu="none")
    assert (answers.identical_reruns, answers.reruns) == (7, 8)
    assert {check for check, _ in failures(replace(inspect(ours), answers=answers))} == {"repeatable"}


def rewrite_keys(layer):
    layer.cache.bitwise_xor_(1)
    return layer.picked


@pytest.mark.parametrize(
    ("eager", "difference"),
    [
        (lambda layer: layer.picked.clone(), None),
        (lambda layer: layer.picked + 1, "indices"),
        (lambda layer: None, "indices"),
        (lambda layer: layer.picked.flip(1), "order of indices"),
        (rewrite_keys, "cached keys"),
    ],
)
def test_differing_replay_names_the_first_layer_and_step(inspect, stock, ours, eager, difference):
    def replayed(layer):
        return replace(layer, recompute=lambda: eager(layer) if layer.layer > 0 else layer.picked)

    three_layers = [
        (kind, [replace(layers[0], layer=n) for n in range(3)], seen) for kind, layers, seen in ours
    ]
    measures = checks.measure(inspect(stock), inspect(three_layers, replayed), fused=True)
    assert checks.verdicts(measures)["graph_vs_eager"] is (difference is None)
    assert measures[-1].ours == (f"{difference}: layer 1, step 2 (prefill, prompt)" if difference else "none")


def test_losing_graphs_that_stock_replays_fails(inspect, stock, ours):
    graphed = inspect(stock, lambda layer: replace(layer, recompute=lambda: layer.picked))
    assert checks.verdicts(checks.measure(graphed, inspect(ours), fused=True))["graph_vs_eager"] is False


def test_failed_check_exits_1_and_still_writes_json(inspect, stock, model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "_run", lambda *_, enable: inspect(stock))
    output = tmp_path / "results.json"
    assert main(["verify", "--engine", "none", "--model", str(model), "--json", str(output)]) == 1
    assert "FAILED: reference" in capsys.readouterr().out
    assert json.loads(output.read_text())[0]["checks"] == {"reference": False, "repeatable": True}


def test_ranks_that_select_other_keys_for_the_same_rows_fail(inspect, ours, stock):
    def verdicts(*ranks):
        run = replace(ranks[0], steps=[step for rank in ranks for step in rank.steps])
        return checks.verdicts(checks.measure_in_engine(inspect(stock), run, TOP_K))

    first, other = inspect(ours), inspect(ours, lambda layer: replace(layer, picked=layer.picked.flip(0)))
    assert "ranks_agree" not in verdicts(first)
    assert (verdicts(first, first)["ranks_agree"], verdicts(first, other)["ranks_agree"]) == (True, False)
