"""The check `sharded`: splitting every prefill by rows gives the bytes that splitting none does."""

from collections.abc import Iterator

from indexfuse.indexer.sharding.shards import GATHERS, SHARED_ATTENTIONS
from indexfuse.tools.verify.checks import Measure, exchanges_in, total
from indexfuse.tools.verify.records import LayerRecord, Run

CHECK = "sharded"


def _layers(run: Run, stage: str) -> list[LayerRecord]:
    return [layer for step in run.steps if step.stage == stage for layer in step.layers]


def _steps(run: Run, stage: str) -> set[str]:
    return {each.positions for each in _layers(run, stage)}


def _indices(run: Run, stage: str) -> set[tuple[int, str, str]]:
    return {(each.layer, each.positions, each.selections) for each in _layers(run, stage)}


def measure(always: Run, never: Run) -> Iterator[Measure]:
    """Both runs have the plugin, so stock's column is empty."""
    only_when_asked = any(map(exchanges_in, always.steps)) and not any(map(exchanges_in, never.steps))
    yield Measure(CHECK, "gathers of indices", "", str(total(always, GATHERS)), only_when_asked)
    yield Measure(CHECK, "attention layers split by rows", "", str(total(always, SHARED_ATTENTIONS)), None)
    answers = always.answers.stages
    # Requests that are sent together may be batched otherwise in another run, which changes answers anyway.
    stages = [each for each in answers if _steps(always, each) == _steps(never, each)]
    yield Measure(CHECK, "cases that were batched alike", "", f"{len(stages)} of {len(answers)}", bool(stages))
    alike = {
        "indices": sum(_indices(always, each) == _indices(never, each) for each in stages),
        "tokens, logprobs": sum(answers[each] == never.answers.stages[each] for each in stages),
    }
    for what, count in alike.items():
        yield Measure(
            CHECK, f"with the same {what} unsplit", "", f"{count} of {len(stages)}", count == len(stages)
        )
