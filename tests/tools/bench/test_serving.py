import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from indexfuse.indexer.mode import Mode
from indexfuse.patches.common.harness.driver import for_each
from indexfuse.tools.bench import command, serving, workloads
from indexfuse.tools.models import small as models
from tests.support import TARGET

MICROSECONDS_A_STEP = 1000


class ToyDriver:
    """Its clock charges a microsecond for each prompt token that it has not cached, and a thousand a step."""

    def __init__(self, launch):
        self.launch, self.pace, self.cached = launch, launch.engine_arguments["pace"], []

    def clear_prefix_cache(self):
        self.cached = []

    def generate(self, prompts, new_tokens, logprobs=True):
        assert max(map(len, prompts)) + max(for_each(prompts, new_tokens)) <= self.launch.context_length
        # Bytes compare far faster than lists.
        packed = [array("H", prompt).tobytes() for prompt in prompts]
        hits = [max(map(len, filter(each.startswith, self.cached)), default=0) // 2 for each in packed]
        # An engine always computes a prompt's last token.
        hits = [min(hit, len(prompt) - 1) for hit, prompt in zip(hits, prompts, strict=True)]
        self.cached += packed
        return self.pace * (
            sum(map(len, prompts)) - sum(hits) + max(for_each(prompts, new_tokens)) * MICROSECONDS_A_STEP
        )


@pytest.fixture
def measure(monkeypatch):
    def serve_until_closed(connection):
        with contextlib.suppress(EOFError):
            serving._serve("toy", connection)

    @contextlib.contextmanager
    def started(engine, launch, enable, observer):
        ours, theirs = multiprocessing.Pipe()
        threading.Thread(target=serve_until_closed, args=[theirs]).start()
        with ours:
            ours.send(serving.replace(launch, engine_arguments={"pace": 1 if enable else 3}))
            yield lambda *request: ours.send(request) or ours.recv()

    monkeypatch.setitem(sys.modules, "indexfuse.patches.toy.harness.driver", SimpleNamespace(Driver=ToyDriver))
    monkeypatch.setattr(serving, "_started", started)
    monkeypatch.setattr(serving.RunFolder, "mode", lambda self: Mode(target=TARGET, scores=False))
    monkeypatch.setattr(workloads, "microseconds", ToyDriver.generate)
    monkeypatch.setattr(models, "write_model", lambda *_: None)
    return lambda model: list(serving.measure("toy", models.find_config(model), {}, False))


def test_every_data_parallel_rank_gets_the_cached_context(measure):
    driver, (ours, theirs) = MagicMock(), multiprocessing.Pipe()
    sys.modules["indexfuse.patches.toy.harness.driver"].Driver = lambda launch: driver
    ours.send(serving.Launch("model", engine_arguments={"tp_size": 8, "attn_dp_size": 4}))
    ours.send(("8K cached + 100 new", None))
    ours.send(("no such case", None))
    with pytest.raises(KeyError):
        serving._serve("toy", theirs)
    assert driver.generate.call_args.args[0] == [workloads.tokens(8192)] * 4


def test_each_case_times_only_what_its_name_says(measure):
    results = measure("glm-5")
    assert {(mode, timing.stock_us / timing.ours_us, timing.spread) for _, mode, timing in results} == {
        ("selection alone", 3, 0)
    }
    times, step = {case: timing.ours_us for case, _, timing in results}, MICROSECONDS_A_STEP
    assert 48 * 60 < times.pop("48 short turns") - 3 * 8 * step < 48 * 116
    assert times == {
        "8K cached + 100 new": 100 + step,
        "8K cached + 1000 new": 1000 + step,
        "128K cached + 512 new": 512 + step,
        "mixed traffic": 32 * 8 + 3 * 16384 + 48 * step,
        "decode 1x8K": step,
        "decode 32x32K": step,
        "prefill of 32K": 32768 + step,
    }


@pytest.mark.parametrize("model", ["glm-5.2", "deepseek-v4", "qwen-qsa"])
def test_other_models_take_one_case_of_each_kind(measure, model):
    assert [case for case, *_ in measure(model)] == list(workloads.BRIEF_CASES)


@pytest.mark.parametrize(("model", "heads"), [("deepseek-v3.2", 16), ("glm-5", 8)])
def test_the_model_is_one_rank_of_eight_in_block_fp8(model, heads):
    config = models.one_rank_config(models.find_config(model), 1)
    indexers = [name for name in models.tensor_shapes(config, "vllm") if name.endswith("indexer.wk.weight")]
    assert (config["num_attention_heads"], len(indexers), config["quantization_config"]["quant_method"]) == (
        heads,
        24,
        "fp8",
    )


@pytest.mark.parametrize(("bf16", "weights"), [(False, "random"), (True, "random bf16")])
def test_a_cell_names_the_weights_that_were_served(measure, monkeypatch, bf16, weights):
    written = []
    monkeypatch.setattr(models, "write_model", lambda *arguments: written.extend(arguments))
    monkeypatch.setattr(command, "_name_of", str)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H200")
    cells = list(command.run("toy", {"serving": ["glm-5.2"]}, {}, bf16=bf16))
    assert {cell["weights"] for cell in cells} == {weights}
    assert {"quantization_config" in each for each in written if isinstance(each, dict)} == {not bf16}


ENGINE_WITH_A_WORKER = """
import subprocess, sys
class Driver:
    def __init__(self, launch):
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (launch.model / "worker").write_text(str(worker.pid))
    def clear_prefix_cache(self): pass
import indexfuse.patches
sys.modules["indexfuse.patches.toy.harness.driver"] = sys.modules[__name__]
"""


def becomes(pid, states):
    def state():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        return "Z"

    return any(state() in states or time.sleep(0.02) for _ in range(1000))


def test_workers_are_paused_between_rounds_and_die_with_a_killed_benchmark(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(ENGINE_WITH_A_WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ours, theirs = multiprocessing.Pipe()
    monkeypatch.setattr(serving.multiprocessing, "Pipe", lambda: (ours, theirs))
    with serving._started("toy", serving.Launch(tmp_path), False, serving.report_patch) as ask:
        ask("prefill of 32K", None)
        worker = int((tmp_path / "worker").read_text())
        assert becomes(worker, "T")
        with serving._awake(os.getpgid(worker)):
            assert becomes(worker, "RS")
        ours.close()
        assert becomes(worker, "Z")


def test_an_interrupted_warm_up_does_not_wait_for_the_other_engine():
    killed, waited = threading.Event(), []

    def interrupted(case, number):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        serving.warm_up("any", [interrupted, lambda case, number: waited.append(killed.wait(10))])
    assert not waited
    killed.set()


def test_noisy_rounds_go_on_until_the_ratio_is_known_despite_a_drift():
    rng, clock = random.Random(0), itertools.count()

    def side(microseconds):
        return lambda case, number: microseconds * (1 + next(clock) / 500) * rng.gauss(1, 0.03)

    timing = serving.take_turns("any", side(110), side(100))
    assert timing.rounds > serving.MIN_ROUNDS
    assert timing.spread <= serving.WANTED_SPREAD
    assert timing.stock_us / timing.ours_us == pytest.approx(1.1, rel=0.02)
