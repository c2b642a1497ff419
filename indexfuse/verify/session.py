"""One run of one engine, stock or patched, in a process of its own: `python -m` this module."""

import importlib
import importlib.metadata
import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from indexfuse.indexer.config import positive_integer, read_config
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.harness import CONTEXT_LENGTH, Driver, Launch
from indexfuse.verify.records import Answers, RunFolder, Stage

RERUNS = 8
FIRST_PROMPT_TOKENS = 4096
# The interpreter pays by the launch, and with no graph a decode step only repeats the prefill's launches.
BRIEF_NEW_TOKENS = 1


@dataclass(frozen=True)
class Scenario:
    label: str
    prompts: list[list[int]]
    new_tokens: int


def positions_needed(*, brief: bool) -> int:
    return FIRST_PROMPT_TOKENS + BRIEF_NEW_TOKENS if brief else CONTEXT_LENGTH


def _scenarios(vocabulary: int, budget: int, *, brief: bool) -> list[Scenario]:
    """`budget` is top-k in tokens. The first scenario is also the one that is rerun."""
    rng = random.Random(0)

    def prompt(length: int) -> list[int]:
        return rng.choices(range(2, vocabulary), k=length)

    first = prompt(FIRST_PROMPT_TOKENS)
    if brief:
        return [Scenario("4K prompt", [first], BRIEF_NEW_TOKENS)]
    return [
        Scenario("4K prompt", [first], 24),
        Scenario("prefix-cache hit", [first + prompt(37)], 4),
        Scenario("key-only prefill, decoded past top-k", [prompt(max(1, budget - 48))], 100),
        Scenario("batch of 3", [prompt(length) for length in (70, 5003, 2500)], 12),
        Scenario("32K prompt", [prompt(32768)], 24),
    ]


def _start(engine: str, launch: Launch, folder: RunFolder) -> Driver:
    if engine == "none":
        from indexfuse.verify.inspector import Inspector
        from indexfuse.verify.standalone import Standalone

        return Standalone(launch.model, Inspector(folder))
    driver: Driver = importlib.import_module(f"indexfuse.patches.{engine}.driver").Driver(launch)
    return driver


def run(engine: str, launch: Launch, folder: RunFolder) -> None:
    config = read_config(launch.model)
    has_gpu = torch.cuda.device_count() > 0
    spec = IndexerSpec.from_config(config)
    budget = spec.top_k * spec.tokens_per_key
    scenarios = _scenarios(positive_integer(config, "vocab_size"), budget, brief=not has_gpu)
    driver = _start(engine, launch, folder)
    try:
        replies = []
        for scenario in scenarios:
            folder.set_stage(Stage(scenario.label, str(launch.model)))
            replies += driver.generate(scenario.prompts, scenario.new_tokens)
        identical = 0
        folder.set_stage(Stage(f"{RERUNS} reruns"))
        for _ in range(RERUNS):
            driver.clear_prefix_cache()
            identical += driver.generate(scenarios[0].prompts, scenarios[0].new_tokens) == replies[:1]
        folder.finish(
            Answers(
                version=importlib.metadata.version("indexfuse" if engine == "none" else engine),
                gpu=torch.cuda.get_device_name() if has_gpu else "none",
                identical_reruns=identical,
                reruns=RERUNS,
                cached_tokens=sum(reply.cached_tokens for reply in replies),
                returned_selections=bool(replies[0].selections),
            )
        )
    finally:
        driver.close()


if __name__ == "__main__":
    engine, model, drafts, engine_arguments, folder = sys.argv[1:]
    run(engine, Launch(Path(model), int(drafts), json.loads(engine_arguments)), RunFolder(Path(folder)))
