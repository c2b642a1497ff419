"""The traffic of the serving suite. A round's tokens depend only on its number, so both sides get the same."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from indexfuse.patches.common.harness.driver import Driver

K = 1024
LONGEST_CONTEXT = 129 * K
DRAFTS = 3
DECODING_REQUESTS = 32
# Requests share these, or filling the cache would take longer than the whole suite.
MAX_DOCUMENTS = 4


def tokens(count: int, *seed: object) -> list[int]:
    return random.Random(repr(seed)).choices(range(2, 4096), k=count)


def microseconds(driver: Driver, prompts: Sequence[list[int]], new_tokens: int | Sequence[int]) -> float:
    started = time.perf_counter()
    driver.generate(prompts, new_tokens, logprobs=False)
    return (time.perf_counter() - started) * 1e6


@dataclass(frozen=True)
class Turns:
    """Requests that add `new` tokens each to a cached context, `at_once` at a time."""

    cached: int
    new: range
    requests: int = 1
    at_once: int = 1
    answer: int = 1

    @property
    def positions(self) -> int:
        return self.cached + self.new[-1] + self.answer

    def documents(self) -> list[list[int]]:
        return [tokens(self.cached)] if self.cached else []

    def time(self, driver: Driver, number: int) -> float:
        if not self.cached:
            driver.clear_prefix_cache()
        # The same lengths in every round, so that rounds are alike and nothing new compiles.
        context, lengths = tokens(self.cached), random.Random(0).choices(self.new, k=self.requests)
        prompts = [context + tokens(length, number, index) for index, length in enumerate(lengths)]
        starts = range(0, self.requests, self.at_once)
        return sum(microseconds(driver, prompts[start : start + self.at_once], self.answer) for start in starts)


@dataclass(frozen=True)
class Decode:
    """One step: what further tokens add to an answer's time."""

    requests: int
    context: int
    # Enough that the prefills' noise, which is in both times, is a small part of their difference.
    steps: int = 256

    @property
    def positions(self) -> int:
        return self.context + 3 + self.steps

    def documents(self) -> list[list[int]]:
        return [tokens(self.context, index) for index in range(min(self.requests, MAX_DOCUMENTS))]

    def time(self, driver: Driver, number: int) -> float:
        documents = self.documents()
        # With drafts, a step's yield follows the text, so each round writes another.
        prompts = [
            documents[index % len(documents)] + tokens(1, number, index) for index in range(self.requests)
        ]
        short, long = (microseconds(driver, prompts, count) for count in (2, 2 + self.steps))
        return (long - short) / self.steps


class Mixed:
    """The engine has room for one request beside those that decode, so each long prompt waits for the last."""

    CONTEXT, ANSWER, LONG_PROMPTS, LONG_PROMPT, LONG_ANSWER = 8 * K, 48, 3, 16 * K, 12
    positions = LONG_PROMPT + LONG_ANSWER

    def documents(self) -> list[list[int]]:
        return [tokens(self.CONTEXT, index) for index in range(MAX_DOCUMENTS)]

    def time(self, driver: Driver, number: int) -> float:
        documents = self.documents()
        prompts = [
            documents[index % len(documents)] + tokens(8, number, index) for index in range(DECODING_REQUESTS)
        ]
        prompts += [tokens(self.LONG_PROMPT, "long", number, index) for index in range(self.LONG_PROMPTS)]
        answers = [self.ANSWER] * DECODING_REQUESTS + [self.LONG_ANSWER] * self.LONG_PROMPTS
        return microseconds(driver, prompts, answers)


MIXED, SHORT_TURN = "mixed traffic", "128K cached + 512 new"
# Of the suite `ranks`.
PREFILLS = {
    **{f"prefill of {size}K": Turns(0, range(size * K, size * K + 1)) for size in (8, 32, 128)},
    SHORT_TURN: Turns(128 * K, range(512, 513)),
}
CASES: dict[str, Turns | Decode | Mixed] = {
    "8K cached + 100 new": Turns(8 * K, range(100, 101)),
    "8K cached + 1000 new": Turns(8 * K, range(1000, 1001)),
    SHORT_TURN: PREFILLS[SHORT_TURN],
    "48 short turns": Turns(8 * K, range(60, 117), requests=48, at_once=16, answer=8),
    MIXED: Mixed(),
    "decode 1x8K": Decode(1, 8 * K),
    "decode 32x32K": Decode(DECODING_REQUESTS, 32 * K),
    "prefill of 32K": PREFILLS["prefill of 32K"],
}
# For V4, QSA, and models whose layers share selections.
BRIEF_CASES = ("8K cached + 100 new", "decode 1x8K", "prefill of 32K")
