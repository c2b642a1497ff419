"""Turns two runs, stock and patched, into measures and verdicts."""

import collections
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from indexfuse.indexer.mode import Front
from indexfuse.indexer.sharding.shards import GATHERS, SHARED_ATTENTIONS
from indexfuse.kernels.common.layout import MAX_TOP_K
from indexfuse.patches.common.fault_log import MEANINGS
from indexfuse.tools.verify.records import NOT_RUN, OTHER_ORDER, Row, Run, StepRecord

# Hopper's FP8 dot products accumulate in about 14 bits.
MAX_SHORTFALL = 0.005
# FP8 rounding gives about 0.05. A wrong RoPE layout or a mixed cache basis gives 0.5 or more.
MAX_SCORE_ERROR = 0.15
MAX_RECALL_LOSS = 0.005
# With a small top-k and few rows, rounding alone moves more than that share of the picks.
PICKS_LOST_TO_ROUNDING = 4
CONTEXTS = {"4K": range(3072, 5121), "32K": range(28672, 36865)}
FAULT_COUNTERS = tuple(MEANINGS)


@dataclass(frozen=True)
class Measure:
    check: str
    name: str
    stock: str
    ours: str
    # None if this line only informs.
    passed: bool | None


def verdicts(measures: list[Measure]) -> dict[str, bool]:
    """A check that could not be measured has no entry."""
    results: dict[str, bool] = {}
    for measure in measures:
        if measure.passed is not None:
            results[measure.check] = results.get(measure.check, True) and measure.passed
    return results


def measure(stock: Run, ours: Run, *, fused: bool, top_k: int = MAX_TOP_K) -> list[Measure]:
    """`fused` says whether our query and key kernels must have run, or must not."""
    return [*_reference(stock, ours, fused, top_k), *_repeatable(stock, ours), *_graph_vs_eager(stock, ours)]


def _rows(run: Run) -> list[Row]:
    return [row for step in run.steps for layer in step.layers for row in layer.rows]


def total(run: Run, counter: str) -> int:
    return sum(step.counters[counter] for step in run.steps)


def exchanges_in(step: StepRecord) -> int:
    return step.counters.get(GATHERS, 0) + step.counters.get(SHARED_ATTENTIONS, 0)


def _worst(run: Run, error: Callable[[Row], float]) -> float:
    return max(map(error, _rows(run)), default=float("inf"))


def _reference(stock: Run, ours: Run, fused: bool, top_k: int) -> Iterator[Measure]:
    def both(name: str, value: Callable[[Run], float], style: str, passed: bool | None) -> Measure:
        return Measure("reference", name, format(value(stock), style), format(value(ours), style), passed)

    def at_most(name: str, value: Callable[[Run], float], style: str, limit: float) -> Measure:
        return both(name, value, style, value(ours) <= limit)

    def layers_total(name: str) -> Callable[[Run], int]:
        return lambda run: sum(getattr(layer, name) for step in run.steps for layer in step.layers)

    def selected_by_us(run: Run) -> int:
        # A rank that gets none of a step's rows only takes part in the exchanges.
        return sum(
            min(s.counters["select_launches"] or exchanges_in(s), sum(layer.scored for layer in s.layers))
            for s in run.steps
        )

    yield both("rows compared", lambda run: len(_rows(run)), "d", bool(_rows(ours)))
    yield at_most("malformed rows", layers_total("malformed_rows"), "d", 0)
    yield at_most("unordered rows", layers_total("unordered_rows"), "d", 0)
    yield at_most(
        "worst pick, same FP8 inputs", lambda run: _worst(run, lambda r: r.shortfall), ".4f", MAX_SHORTFALL
    )
    yield at_most("worst score error", lambda run: _worst(run, lambda r: r.score_error), ".3f", MAX_SCORE_ERROR)
    for label, lengths in CONTEXTS.items():
        theirs, mine = ([row.recall for row in _rows(run) if row.tokens in lengths] for run in (stock, ours))
        if theirs and mine:
            expected, recall = statistics.mean(theirs), statistics.mean(mine)
            passed = recall >= expected - max(MAX_RECALL_LOSS, PICKS_LOST_TO_ROUNDING / (len(mine) * top_k))
            yield Measure("reference", f"recall at {label}", f"{expected:.2%}", f"{recall:.2%}", passed)
        elif mine and stock is NOT_RUN:
            # The score error still bounds it.
            yield Measure("reference", f"recall at {label}", "not run", f"{statistics.mean(mine):.2%}", None)
        else:
            in_interpreter = ours.answers.gpu == "none"
            yield Measure(
                "reference", f"recall at {label}", "not run", "not run", None if in_interpreter else False
            )
    all_ours = selected_by_us(ours) == layers_total("scored")(ours) and selected_by_us(stock) == 0
    yield both("selections by our kernels", selected_by_us, "d", all_ours)
    front_as_chosen = (total(ours, "prepare_launches") > 0) == fused
    yield both("fused query and key launches", lambda run: total(run, "prepare_launches"), "d", front_as_chosen)
    yield at_most(
        "faults counted on the device", lambda run: sum(total(run, c) for c in FAULT_COUNTERS), "d", 0
    )
    yield both("tokens from the prefix cache", lambda run: run.answers.cached_tokens, "d", None)


def _counted(stock: Run, ours: Run, counter: str, check: str, name: str, *, expected: bool = True) -> Measure:
    """Passes if our run counted any, or with `expected` off, none."""
    theirs, mine = (total(run, counter) for run in (stock, ours))
    return Measure(check, name, str(theirs), str(mine), (mine != 0) == expected)


def our_attention(stock: Run, ours: Run, check: str) -> Measure:
    return _counted(stock, ours, "attention_launches", check, "launches of our attention")


def measure_in_engine(stock: Run, ours: Run, top_k: int) -> list[Measure]:
    """The kernels that must have run are those of the worker's mode. Without one, all of them must."""
    mode = ours.mode
    scores, fused = (mode.scores, mode.front is Front.FUSED or mode.queries) if mode else (True, True)
    measures = [_counted(stock, ours, "score_launches", "reference", "launches of our scorer", expected=scores)]
    if mode and mode.portable:
        measures.append(our_attention(stock, ours, "reference"))
    measures += measure(stock, ours, fused=fused, top_k=top_k)
    measures += _ranks_agree(stock, ours)
    # An engine's warm-up must leave nothing to compile on the request path.
    measures.append(
        _counted(stock, ours, "compiles", "warm_up", "our kernels compiled while serving", expected=False)
    )
    return [replace(each, stock="not run") for each in measures] if stock is NOT_RUN else measures


def _agreement(run: Run) -> tuple[int, int]:
    """Of the layer steps that several ranks took, on how many they selected alike, and how many there are."""
    selections = collections.defaultdict(list)
    for step in run.steps:
        for layer in step.layers:
            if layer.selections:
                selections[step.stage, step.number, layer.layer, layer.positions].append(layer.selections)
    shared = [set(each) for each in selections.values() if len(each) > 1]
    return sum(len(each) == 1 for each in shared), len(shared)


def _ranks_agree(stock: Run, ours: Run) -> Iterator[Measure]:
    theirs, (alike, shared) = _agreement(stock), _agreement(ours)
    if shared:
        name = "layer steps with the same indices on all ranks"
        yield Measure("ranks_agree", name, "{} of {}".format(*theirs), f"{alike} of {shared}", alike == shared)


def _repeatable(stock: Run, ours: Run) -> Iterator[Measure]:
    answers = ours.answers
    name = "reruns with the same tokens, logprobs" + (", indices" if answers.returned_selections else "")
    counts = (f"{run.answers.identical_reruns} of {run.answers.reruns}" for run in (stock, ours))
    yield Measure("repeatable", name, next(counts), next(counts), answers.identical_reruns == answers.reruns)


def _replays(run: Run, kind: str) -> str:
    layers = [layer for step in run.steps if step.kind == kind for layer in step.layers if layer.replayed]
    return f"{sum(not layer.replay_difference for layer in layers)} of {len(layers)}"


def _first_difference(run: Run) -> str:
    """Stock's order always differs, and must not hide a graph that selects other keys."""
    differences = [
        f"{layer.replay_difference}: layer {layer.layer}, step {step.number} ({step.kind}, {step.stage})"
        for step in run.steps
        for layer in step.layers
        if layer.replay_difference
    ]
    return min(differences, key=lambda difference: difference.startswith(OTHER_ORDER), default="")


def _replayed_kinds(run: Run) -> list[str]:
    return list(dict.fromkeys(step.kind for step in run.steps for layer in step.layers if layer.replayed))


def _graph_vs_eager(stock: Run, ours: Run) -> Iterator[Measure]:
    kinds = _replayed_kinds(ours)
    # Whether a step mixes prefill and decode depends on timing.
    for kind in _replayed_kinds(stock):
        if kind not in (*kinds, "mixed"):
            yield Measure("graph_vs_eager", f"graphs for {kind}", "replayed", "none replayed", False)
    if not kinds:
        yield Measure("graph_vs_eager", "no graph replayed", "not run", "not run", None)
        return
    for kind in kinds:
        yield Measure(
            "graph_vs_eager", f"equal layer replays, {kind}", _replays(stock, kind), _replays(ours, kind), None
        )
    theirs, mine = _first_difference(stock), _first_difference(ours)
    yield Measure("graph_vs_eager", "first difference", theirs or "none", mine or "none", not mine)
