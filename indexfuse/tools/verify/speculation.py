"""The check `drafts_change_nothing`: in a deterministic mode, speculation must not change an answer."""

import random
from collections.abc import Iterator

from indexfuse.patches.common.harness.driver import Driver, Reply
from indexfuse.tools.verify.checks import Measure
from indexfuse.tools.verify.records import Run

CHECK = "drafts_change_nothing"
NEW_TOKENS = 48


def answer(driver: Driver, vocabulary: int, top_k: int) -> list[Reply]:
    """One answer stays below top-k, one crosses it, and one starts above it."""
    rng = random.Random(2)
    lengths = (top_k // 4 + 1, max(top_k - NEW_TOKENS // 2, 1), 2 * top_k)
    driver.clear_prefix_cache()
    return driver.generate([rng.choices(range(2, vocabulary), k=length) for length in lengths], NEW_TOKENS)


def measure(drafted: Run, undrafted: Run) -> Iterator[Measure]:
    pairs = list(zip(drafted.answers.greedy, undrafted.answers.greedy, strict=True))
    for part in ("tokens", "logprobs"):
        same = sum(getattr(left, part) == getattr(right, part) for left, right in pairs)
        name = f"answers with the same {part} as without drafts"
        yield Measure(CHECK, name, "not run", f"{same} of {len(pairs)}", 0 < same == len(pairs))
    # With none, every token would come from the first row of its step, as it does without drafts.
    accepted = sum(reply.accepted_drafts for reply in drafted.answers.greedy)
    tokens = sum(len(reply.tokens) for reply in drafted.answers.greedy)
    yield Measure(CHECK, "tokens that were accepted drafts", "not run", f"{accepted} of {tokens}", accepted > 0)
