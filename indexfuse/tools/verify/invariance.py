"""The check `batch_invariant`: two requests' answers alone, and under conditions that must not matter."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

from indexfuse.indexer.sharding.shards import GATHERS, SHARED_ATTENTIONS
from indexfuse.patches.common.harness.driver import Driver, Launch, Reply
from indexfuse.tools.verify.checks import Measure, our_attention, total
from indexfuse.tools.verify.records import Run

CHECK = "batch_invariant"
NEIGHBOURS = (1, 7, 32)
# Both subjects join each batch.
MAX_REQUESTS = max(NEIGHBOURS) + 2
NEW_TOKENS = 8
ALONE, CACHED, RESTARTED = "alone", "after a prefix-cache hit", "eager, in other chunks"
# No multiple of the first start's chunks, so that the long request is cut at other places.
OTHER_CHUNK_TOKENS = 768
# Stands for the digest of an answer that was meant to come from the cache, and did not.
NO_HIT = "no cache hit"

# For each condition, a digest of each subject's tokens and logprobs.
Digests = dict[str, list[str]]


def restarted(launch: Launch) -> Launch:
    return replace(launch, chunk_tokens=OTHER_CHUNK_TOKENS, graphs=False)


def digest(*replies: Reply) -> str:
    return hashlib.sha256(repr([(each.tokens, each.logprobs) for each in replies]).encode()).hexdigest()


def answer(driver: Driver, vocabulary: int, top_k: int, replicas: int, *, only_alone: bool = False) -> Digests:
    """Each of the data-parallel `replicas` has a prefix cache of its own."""
    rng = random.Random(1)

    def prompt(length: int) -> list[int]:
        return rng.choices(range(2, vocabulary), k=length)

    def from_scratch(prompts: list[list[int]]) -> list[Reply]:
        driver.clear_prefix_cache()
        return driver.generate(prompts, NEW_TOKENS)

    # Engines attend densely to the first when it comes alone, and sparsely beside the second.
    subjects = [prompt(top_k // 4 + 3), prompt(top_k + top_k // 2 + 5)]
    digests: Digests = {ALONE: [], CACHED: []}
    for subject in subjects:
        digests[ALONE] += map(digest, from_scratch([subject]))
        if not only_alone:
            hits = [each for each in driver.generate([subject] * replicas, NEW_TOKENS) if each.cached_tokens]
            digests[CACHED].append(digest(hits[0]) if hits else NO_HIT)
    if only_alone:
        return {ALONE: digests[ALONE]}
    for count in NEIGHBOURS:
        # A third are longer than top-k.
        others = [prompt(rng.randint(1, 200) + top_k * (index % 3 == 0)) for index in range(count)]
        place = rng.randint(0, count)
        replies = from_scratch([*others[:place], *subjects, *others[place:]])
        digests[f"among {count} other{'s' * (count > 1)}"] = [*map(digest, replies[place : place + 2])]
    return digests


def _same(digests: Mapping[str, list[str]], condition: str) -> str:
    if condition not in digests:
        return "not run"
    if NO_HIT in digests[condition]:
        return NO_HIT
    same = sum(ours == alone for ours, alone in zip(digests[condition], digests[ALONE], strict=True))
    return f"{same} of {len(digests[ALONE])}"


def measure(stock: Run, ours: Run, ours_restarted: Run) -> Iterator[Measure]:
    """Stock refuses its deterministic mode for these models, so it has run in its default one."""
    digests = {**ours.answers.digests, RESTARTED: ours_restarted.answers.digests[ALONE]}
    for condition in digests:
        if condition != ALONE:
            texts = _same(stock.answers.digests, condition), _same(digests, condition)
            yield Measure(CHECK, f"same answers {condition}", *texts, digests[condition] == digests[ALONE])
    yield our_attention(stock, ours, CHECK)
    if ours.splits_rows:
        # The second start splits none, so its answers cover that difference too.
        for name, what in (
            (GATHERS, "gathers of indices"),
            (SHARED_ATTENTIONS, "attention layers split by rows"),
        ):
            yield Measure(CHECK, what, "", str(total(ours, name)), None)
