"""One run of one engine, stock or patched, in a process of its own: `python -m` this module."""

import enum
import importlib
import importlib.metadata
import json
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from indexfuse.indexer.config import positive_integer, read_config
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.patches.common.harness.driver import CONTEXT_LENGTH, Driver, Launch, parallel_sizes, parallelism
from indexfuse.tools.verify import invariance, speculation
from indexfuse.tools.verify.records import Answers, RunFolder, Stage

RERUNS = 8
FIRST_PROMPT_TOKENS = 4096
# The interpreter pays by the launch, and with no graph a decode step only repeats the prefill's launches.
BRIEF_NEW_TOKENS = 1
# More rows than our GEMM takes, so that the graph holds the engine's GEMMs, on its streams.
WIDE_BATCH = 72


class Purpose(enum.Enum):
    PLAIN = "plain"
    # For `sharded`: the same prompts, with no prefill split by rows.
    UNSHARDED = "unsharded"
    # The rest serve `batch_invariant`. This one adds its requests, in the engine's default mode.
    VARIED_BATCHES = "varied"
    DETERMINISTIC = "deterministic"
    # Only that check's own requests, alone, in an engine that was set up otherwise and splits no rows.
    RESTARTED = "restarted"
    # Only the requests of `drafts_change_nothing`, in the deterministic mode without drafts.
    UNDRAFTED = "undrafted"


@dataclass(frozen=True)
class Scenario:
    label: str
    prompts: list[list[int]]
    new_tokens: int


def positions_needed(*, brief: bool) -> int:
    return FIRST_PROMPT_TOKENS + BRIEF_NEW_TOKENS if brief else CONTEXT_LENGTH


def _scenarios(vocabulary: int, budget: int, *, brief: bool, wide: bool, parallel: bool) -> list[Scenario]:
    """`budget` is top-k in tokens. The first scenario is also the one that is rerun."""
    rng = random.Random(0)

    def prompt(length: int) -> list[int]:
        return rng.choices(range(2, vocabulary), k=length)

    first = prompt(FIRST_PROMPT_TOKENS)
    if brief:
        return [Scenario("4K prompt", [first], BRIEF_NEW_TOKENS)]
    # Several ranks need a third run, and what they change is the prefill.
    answer = 3 if parallel else 24
    scenarios = [
        Scenario("4K prompt", [first], answer),
        Scenario("prefix-cache hit", [first + prompt(37)], 4),
        Scenario("key-only prefill, decoded past top-k", [prompt(max(1, budget - 2 * answer))], 4 * answer + 4),
        Scenario("batch of 3", [prompt(length) for length in (70, 5003, 2500)], max(answer // 2, 4)),
        Scenario("32K prompt", [prompt(32768)], answer),
    ]
    if parallel:
        # Fewer rows than ranks.
        scenarios += [Scenario(f"{new} new on a cached 4K", [first + prompt(new)], 2) for new in (1, 3)]
    if wide:
        lengths = [budget + 100, *[5] * (WIDE_BATCH - 3)]
        scenarios.append(Scenario(f"batch of {len(lengths)}", [*map(prompt, lengths)], 6))
    return scenarios


def _start(engine: str, launch: Launch, folder: RunFolder) -> Driver:
    if engine == "none":
        from indexfuse.tools.verify.inspector import Inspector
        from indexfuse.tools.verify.standalone import Standalone

        return Standalone(launch.model, Inspector(folder))
    driver: Driver = importlib.import_module(f"indexfuse.patches.{engine}.harness.driver").Driver(launch)
    return driver


def _launch_for(purpose: Purpose, launch: Launch) -> Launch:
    if purpose in (Purpose.PLAIN, Purpose.UNSHARDED):
        return launch
    most_requests = max(launch.max_requests, invariance.MAX_REQUESTS)
    launch = replace(launch, max_requests=most_requests, deterministic=purpose is not Purpose.VARIED_BATCHES)
    if purpose is Purpose.UNDRAFTED:
        return replace(launch, drafts=0)
    return invariance.restarted(launch) if purpose is Purpose.RESTARTED else launch


def run(engine: str, launch: Launch, folder: RunFolder, purpose: Purpose = Purpose.PLAIN) -> None:
    config = read_config(launch.model)
    has_gpu = torch.cuda.device_count() > 0
    spec, vocabulary = IndexerSpec.from_config(config), positive_integer(config, "vocab_size")
    budget = spec.top_k * spec.tokens_per_key
    wide = engine != "none" and spec.family is Family.DSA
    if wide:
        launch = replace(launch, max_requests=WIDE_BATCH)
    parallel = bool(parallelism(launch.engine_arguments))
    scenarios = _scenarios(vocabulary, budget, brief=not has_gpu, wide=wide, parallel=parallel)
    if purpose in (Purpose.RESTARTED, Purpose.UNDRAFTED):
        scenarios = []
    driver = _start(engine, _launch_for(purpose, launch), folder)
    try:
        replies, stages = [], {}
        for scenario in scenarios:
            folder.set_stage(Stage(scenario.label, str(launch.model)))
            replies += (answered := driver.generate(scenario.prompts, scenario.new_tokens))
            stages[scenario.label] = invariance.digest(*answered)
        identical = 0
        for scenario in scenarios[:1] * RERUNS * (purpose is not Purpose.UNSHARDED):
            folder.set_stage(Stage(f"{RERUNS} reruns"))
            driver.clear_prefix_cache()
            identical += driver.generate(scenario.prompts, scenario.new_tokens) == replies[:1]
        digests, greedy = {}, []
        if launch.drafts and purpose in (Purpose.DETERMINISTIC, Purpose.UNDRAFTED):
            folder.set_stage(Stage("speculation"))
            greedy = speculation.answer(driver, vocabulary, budget)
        if purpose not in (Purpose.PLAIN, Purpose.UNSHARDED, Purpose.UNDRAFTED):
            folder.set_stage(Stage("batch invariance"))
            replicas, only_alone = parallel_sizes(launch.engine_arguments)["dp"], purpose is Purpose.RESTARTED
            digests = invariance.answer(driver, vocabulary, budget, replicas, only_alone=only_alone)
        folder.finish(
            Answers(
                version=importlib.metadata.version("indexfuse" if engine == "none" else engine),
                gpu=torch.cuda.get_device_name() if has_gpu else "none",
                identical_reruns=identical,
                reruns=RERUNS,
                cached_tokens=sum(reply.cached_tokens for reply in replies),
                returned_selections=any(reply.selections for reply in replies),
                digests=digests,
                stages=stages,
                greedy=greedy,
            )
        )
    finally:
        driver.close()


if __name__ == "__main__":
    engine, model, drafts, engine_arguments, folder, purpose = sys.argv[1:]
    run(
        engine,
        Launch(Path(model), int(drafts), json.loads(engine_arguments)),
        RunFolder(Path(folder)),
        Purpose(purpose),
    )
