"""The soak's verdicts, with a server that only answers and a worker that only reports."""

import itertools
from types import SimpleNamespace

import pytest

from indexfuse.kernels.common.counters import Counters
from indexfuse.patches.common.harness.driver import Reply
from scripts import soak


def failed_checks(monkeypatch, *, growing=(), logprob=lambda: -1.0):
    """Each name in `growing` rises from one reading of the worker to the next."""
    turns, lengths = itertools.count(1), []

    def read_worker(folder):
        turn, rising = next(turns), {*soak.LAUNCH_COUNTERS, *growing}
        sizes = {
            name: (turn if name in rising else 1) << 30
            for name in ("variants", "allocated", "reserved", "warnings")
        }
        counters = {name: turn * (name in rising) for name in Counters._fields}
        return {**sizes, "counters": counters, "self_check_seconds": {}, "report": {"mode": {}}}

    def generate(request):
        lengths.append(len(request.prompt))
        return Reply([7] * request.new_tokens, [logprob()] * request.new_tokens, cached_tokens=1)

    monkeypatch.setattr(soak.soak_probe, "read_worker", read_worker)
    monkeypatch.setattr(soak, "SETTLE_SECONDS", 0)
    server = SimpleNamespace(generate=generate, verified_drafts=lambda: 1)
    traffic = soak.Traffic({"vocab_size": 100, "index_topk": 64})
    checks, figures = soak.soak(server, traffic, 32, SimpleNamespace(map=map), None)
    assert figures["requests"] == 32
    assert {1, 2, 3, soak.LONGEST_PROMPT} <= set(lengths)
    return {name for name, passed in checks.items() if not passed}


@pytest.mark.parametrize(
    ("growing", "failed"),
    [
        ([], set()),
        (["nan_rows"], {"no_fault"}),
        (["warnings"], {"no_warning"}),
        (["variants"], {"no_late_compile"}),
        (["allocated", "reserved"], {"flat_allocated", "flat_reserved"}),
    ],
)
def test_what_grows_in_the_worker_fails_its_own_check(monkeypatch, growing, failed):
    assert failed_checks(monkeypatch, growing=growing) == failed


def test_drifting_and_missing_logprobs_fail(monkeypatch):
    assert failed_checks(monkeypatch, logprob=itertools.count(-1, -1).__next__) == {"repeatable"}
    assert failed_checks(monkeypatch, logprob=lambda: None) == {"answered", "repeatable"}
