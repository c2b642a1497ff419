"""The soak's verdicts, with a server that only answers and workers that only report."""

import functools
import http.server
import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from indexfuse.kernels.common.counters import Counters
from indexfuse.patches.common.harness.driver import Reply
from scripts import soak, soak_probe, soak_servers

KEY_WEIGHTS = "model.layers.0.self_attn.indexer.wk.weight"


@pytest.fixture
def failed_checks(monkeypatch, tmp_path):
    save_file({KEY_WEIGHTS: torch.ones(1)}, tmp_path / "model.safetensors")
    return functools.partial(soak_a_toy, monkeypatch, tmp_path)


def soak_a_toy(monkeypatch, model, *, growing=(), logprob=lambda: -1.0, **changes):
    """Each name in `growing` rises from one reading of the second rank to the next."""
    turns, lengths, loaded = itertools.count(1), [], [1]

    def reading(turn, rising):
        sizes = {
            name: (turn if name in rising else 1) << 30
            for name in ("variants", "allocated", "reserved", "warnings")
        }
        counters = {name: turn * (name in rising) for name in Counters._fields}
        return {
            **sizes,
            "counters": counters,
            "self_check_seconds": {},
            "report": {"mode": {}},
            "new_segments": [{"mib": 1024, "ours": "our blocks" in rising}] * ("traced" in rising),
        }

    def read_workers(folder):
        turn = next(turns)
        return [reading(turn, {*soak.LAUNCH_COUNTERS, *each}) for each in ((), growing)]

    def generate(request):
        lengths.append(len(request.prompt))
        token = 7 + loaded[-1] + len(loaded) * ("reloaded weights" in growing)
        return Reply([token] * request.new_tokens, [logprob()] * request.new_tokens, cached_tokens=1)

    monkeypatch.setattr(soak.soak_probe, "read_workers", read_workers)
    monkeypatch.setattr(soak, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(soak, "IDLE_SECONDS", 0)
    answers = {"verified_drafts": 1, "preemptions": 1, "running": 0, "has_aborted": True, "metric": 2}
    server = SimpleNamespace(
        generate=generate,
        abandon=lambda request, seconds: None,
        reload_weights=lambda folder: loaded.append(int(load_file(folder / "model.safetensors")[KEY_WEIGHTS])),
    )
    vars(server).update(
        {name: lambda *_, answer=answer: answer for name, answer in (answers | changes).items()}
    )
    count = server.metric
    server.metric = lambda name, label="": 0 if label and "whole steps" in growing else count()
    traffic = soak.Traffic({"vocab_size": 100, "index_topk": 64})
    checks, figures = soak.soak(server, traffic, 32, SimpleNamespace(map=map), None, model, splits_rows=True)
    assert figures["requests"] == 32 + soak.CLIENTS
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
        (["reserved", "traced"], set()),
        (["reserved", "traced", "our blocks"], {"flat_reserved"}),
        (["reloaded weights"], {"reload"}),
        (["whole steps"], {"rows_split"}),
    ],
)
def test_what_changes_in_any_worker_fails_its_own_check(failed_checks, growing, failed):
    assert failed_checks(growing=growing) == failed


@pytest.mark.parametrize(
    ("answer", "failed"),
    [
        ({"running": 1}, "aborts"),
        ({"has_aborted": False}, "aborts"),
        ({"reload_weights": None}, "reload"),
        ({"preemptions": 0}, "preemption"),
        ({"metric": 1}, "metrics"),
    ],
)
def test_what_did_not_happen_does_not_pass(failed_checks, answer, failed):
    assert failed_checks(**answer) == {failed}


def test_drifting_and_missing_logprobs_fail(failed_checks):
    assert failed_checks(logprob=itertools.count(-1, -1).__next__) == {"repeatable", "reload"}
    assert failed_checks(logprob=lambda: None) == {"answered", "repeatable"}


def test_a_client_hangs_up_and_metrics_are_summed_over_their_labels():
    hung_up = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                b'steps_total{path="the engine\'s front"} 2.0\nsteps_total 3\nsteps_total_more 9\n'
            )

        def do_POST(self):
            if b'"stream": true' in self.rfile.read():
                hung_up.set()

    with http.server.HTTPServer((soak_servers.HOST, 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        server = soak_servers.Vllm()
        server.port = listener.server_port
        assert (server.metric("steps_total"), server.metric("steps_total", "path=")) == (5, 2)
        server.abandon(soak_servers.Request([1], 1), 0.05)
        assert hung_up.wait(30)
        listener.shutdown()


@pytest.mark.parametrize(("folder", "ours"), [("/indexfuse/.venv/vllm", False), (soak_probe.PACKAGE, True)])
def test_each_large_new_block_is_named_once_by_who_asked_for_it(folder, ours):
    frames = [{"filename": f"{folder}/attention.py", "line": 7, "name": "forward"}]
    events = [("segment_alloc", 1 << 30), ("alloc", 1 << 30), ("segment_alloc", 2 << 20)]
    trace, known = (
        [{"action": action, "size": size, "addr": size, "frames": frames} for action, size in events],
        set(),
    )
    assert soak_probe.new_segments(trace, known) == [
        {"mib": 1024, "ours": ours, "stack": ["attention.py:7 forward"]}
    ]
    assert soak_probe.new_segments(trace, known) == []
