"""`batch_invariant` must catch each way in which an engine's answer can depend on more than its prompt."""

import itertools

import pytest

from indexfuse.patches.common.harness.driver import CHUNK_TOKENS, Launch, Reply
from indexfuse.tools.models import small as models
from indexfuse.tools.verify import checks, invariance, session
from indexfuse.tools.verify.records import RunFolder, StepRecord
from indexfuse.tools.verify.session import Purpose
from tests.tools.verify.support import tiny_config


class ToyDriver:
    def __init__(self, launch, flaw):
        self._launch, self._flaw, self._seen = launch, flaw, set()
        self._replicas = itertools.cycle(range(launch.engine_arguments.get("attn_dp_size", 1)))

    def generate(self, prompts, new_tokens):
        assert len(prompts) <= self._launch.max_requests
        return [self._reply(prompt, prompts) for prompt in prompts]

    def _reply(self, prompt, batch):
        place = next(self._replicas), *prompt
        hit, top_k = place in self._seen, tiny_config()["index_topk"]
        self._seen.add(place)
        drifts = {
            "large batches": len(batch) > 32,
            "dense attention": max(map(len, batch)) <= top_k,
            "the cache": hit,
            "chunks": self._launch.chunk_tokens != CHUNK_TOKENS,
            "graphs": not self._launch.graphs,
            "the mode": not self._launch.deterministic and len(batch) > 1,
        }
        cached = len(prompt) * (hit and self._flaw != "no cache")
        return Reply([sum(prompt)], [-1 - 2**-30 * drifts.get(self._flaw, False)], cached)

    def clear_prefix_cache(self):
        self._seen.clear()

    def close(self):
        pass


@pytest.fixture
def measures(tmp_path, monkeypatch):
    models.write_config(tmp_path, tiny_config(), "none")

    def run(mode, launches, arguments):
        folder = RunFolder(tmp_path / mode.value)
        folder.path.mkdir()
        session.run("none", Launch(tmp_path, engine_arguments=arguments), folder, mode)
        folder.add_step(StepRecord("any", 0, "decode", {"attention_launches": launches}, []))
        return folder.read()

    def measure(flaw, launches=1, **arguments):
        monkeypatch.setattr(session, "_start", lambda engine, launch, folder: ToyDriver(launch, flaw))
        purposes = {Purpose.VARIED_BATCHES: 0, Purpose.DETERMINISTIC: launches, Purpose.RESTARTED: 0}
        return list(invariance.measure(*(run(*each, arguments) for each in purposes.items())))

    return measure


def test_only_stock_runs_outside_the_deterministic_mode(measures):
    measured = measures("the mode")
    assert checks.verdicts(measured) == {"batch_invariant": True}
    assert [(each.stock, each.ours) for each in measured if "among" in each.name] == [("0 of 2", "2 of 2")] * 3


@pytest.mark.parametrize(
    ("flaw", "failures"),
    [
        ("large batches", {"among 32 others": "0 of 2"}),
        (
            "dense attention",
            {"among 1 other": "1 of 2", "among 7 others": "1 of 2", "among 32 others": "1 of 2"},
        ),
        ("the cache", {invariance.CACHED: "0 of 2"}),
        ("no cache", {invariance.CACHED: invariance.NO_HIT}),
        ("chunks", {invariance.RESTARTED: "0 of 2"}),
        ("graphs", {invariance.RESTARTED: "0 of 2"}),
    ],
)
def test_a_flaw_fails_its_own_condition(measures, flaw, failures):
    failed = {each.name.removeprefix("same answers "): each.ours for each in measures(flaw) if not each.passed}
    assert failed == failures


def test_a_cache_hit_is_found_among_replicas_that_take_turns(measures):
    assert checks.verdicts(measures(None, tp_size=4, attn_dp_size=4)) == {"batch_invariant": True}


def test_stock_attention_does_not_pass_for_ours(measures):
    assert checks.verdicts(measures(None, launches=0)) == {"batch_invariant": False}
