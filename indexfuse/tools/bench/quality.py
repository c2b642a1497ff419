"""How far the plugin moves a model's predictions on the operator's own text, beside stock's own noise."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from indexfuse.patches.common.harness.driver import EngineDriver

QUALITY = "quality"
SCORED_TOKENS = 2048
ANSWER_TOKENS = 32
# Neighbouring tokens share their selections, so the error is estimated from runs of this many.
RUN = 64
# Enough runs for an estimate.
MIN_SCORED = 8 * RUN
MAX_PROMPT_BYTES = 64 << 20


class Prompt(NamedTuple):
    tokens: list[int]
    # Its last so many tokens are scored. All of them see more keys than the indexer keeps.
    scored: int


class Reading(NamedTuple):
    logprobs: list[float]
    answers: list[list[int]]


def read_prompts(files: Sequence[Path], model: Path, *, budget: int, positions: int) -> list[Prompt]:
    """Each file is one prompt, of which as much is used as fits in `positions`."""
    from transformers import AutoTokenizer

    texts = []
    for file in files:
        if file.stat().st_size > MAX_PROMPT_BYTES:
            raise ValueError(f"{file} is larger than {MAX_PROMPT_BYTES >> 20} MiB. Each file is one prompt.")
        try:
            texts.append(file.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text: {error.reason} at byte {error.start}.") from error
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"--prompts needs the tokenizer in {model}, which did not load: {error}") from error
    prompts = []
    for file, text in zip(files, texts, strict=True):
        tokens = tokenizer.encode(text)[: positions - ANSWER_TOKENS - 8]
        if len(tokens) < budget + MIN_SCORED:
            raise ValueError(
                f"{file} gives {len(tokens)} tokens, but needs {budget + MIN_SCORED}. The indexer "
                f"chooses nothing within the first {budget}."
            )
        prompts.append(Prompt(tokens, min(len(tokens) - budget, SCORED_TOKENS)))
    return prompts


def read(driver: EngineDriver, prompts: Sequence[Prompt]) -> Reading:
    reading = Reading([], [])
    for tokens, scored in prompts:
        driver.clear_prefix_cache()
        reading.logprobs.extend(driver.prompt_logprobs(tokens, scored))
        reading.answers.append(driver.generate([tokens], ANSWER_TOKENS, logprobs=False)[0].tokens)
    return reading


@dataclass(frozen=True)
class Difference:
    """Between two readings."""

    # The mean of each token's change of logprob, without its sign.
    distance: float
    same_answers: int

    @classmethod
    def of(cls, left: Reading, right: Reading) -> "Difference":
        pairs = zip(left.logprobs, right.logprobs, strict=True)
        same = sum(mine == theirs for mine, theirs in zip(left.answers, right.answers, strict=True))
        return cls(statistics.fmean(abs(mine - theirs) for mine, theirs in pairs), same)


@dataclass(frozen=True)
class Quality:
    prompts: int
    tokens: int
    ours_from_stock: Difference
    stock_from_itself: Difference
    ours_from_itself: Difference
    stock_logprob: float
    # Our mean logprob less stock's, and twice its standard error.
    change: float
    margin: float

    @classmethod
    def of(cls, stock: Sequence[Reading], ours: Sequence[Reading]) -> "Quality":
        """From two readings of each side."""
        for side, readings in (("Stock", stock), ("The plugin", ours)):
            values = itertools.chain(*(each.logprobs for each in readings))
            if not all(value is not None and math.isfinite(value) for value in values):
                raise RuntimeError(f"{side} gave logprobs that are not finite on these prompts.")
        changes = [mine - theirs for mine, theirs in zip(ours[0].logprobs, stock[0].logprobs, strict=True)]
        runs = [
            statistics.fmean(changes[start : start + RUN]) for start in range(0, len(changes) - RUN + 1, RUN)
        ]
        return cls(
            len(stock[0].answers), len(changes), Difference.of(ours[0], stock[0]), Difference.of(*stock),
            Difference.of(*ours), statistics.fmean(stock[0].logprobs), statistics.fmean(changes),
            2 * statistics.stdev(runs) / len(runs) ** 0.5,
        )  # fmt: skip

    def lines(self) -> list[str]:
        judgement = (
            "no measurable change"
            if abs(self.change) <= self.margin
            else "better"
            if self.change > 0
            else "WORSE"
        )
        pairs = {
            "ours against stock": self.ours_from_stock,
            "stock against itself": self.stock_from_itself,
            "ours against itself": self.ours_from_itself,
        }
        return [
            f"Quality: {judgement}. Mean logprob of {self.tokens} tokens: {self.stock_logprob:.4f} in stock, "
            f"{self.change:+.4f} ± {self.margin:.4f} in ours.",
            *(
                f"  {name}: logprobs differ by {each.distance:.4f} on average; "
                f"{each.same_answers} of {self.prompts} greedy answers are the same."
                for name, each in pairs.items()
            ),
        ]
