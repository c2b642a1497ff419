"""The command's A/B on a folder with weights, with toy engines in the place of real ones."""

import contextlib
import json
import random
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from indexfuse.hooks.patcher import Outcome, State
from indexfuse.indexer.mode import Mode
from indexfuse.patches.common.harness.driver import Reply
from indexfuse.plugin.report import Report
from indexfuse.tools.bench import command, quality, serving
from indexfuse.tools.cli import main
from indexfuse.tools.verify.records import RunFolder
from tests.support import TARGET
from tests.tools.verify.support import TOP_K, tiny_config, write_config

WORDS = ["a", "b", "c"]


class ToyEngine:
    """Stock's logprobs are noisy. Ours are not, and lie `harm` lower."""

    def __init__(self, enable, harm):
        self._enable, self._harm, self._rng = enable, harm, random.Random(0)

    def clear_prefix_cache(self):
        pass

    def prompt_logprobs(self, prompt, last):
        assert len(prompt) - last >= TOP_K
        return [-token - (self._harm if self._enable else self._rng.gauss(0, 0.1)) for token in prompt[-last:]]

    def generate(self, prompts, new_tokens, logprobs):
        return [Reply([0 if self._enable else self._rng.random()], [])]


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    (model := tmp_path / "my-glm").mkdir()
    write_config(model, tiny_config("glm-5") | {"max_position_embeddings": 202752})
    (model / "model.safetensors").write_bytes(b"weights")
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
    gpu = SimpleNamespace(name="H200", total_memory=141 << 30)

    @contextlib.contextmanager
    def started(engine, launch, enable, observer):
        assert (launch.model / "model.safetensors").read_bytes() == b"weights"
        run.events.append(f"{'ours' if enable else 'stock'} up")
        run.launch, toy = launch, ToyEngine(enable, run.harm)
        if enable:
            applied = Outcome("dsa-indexer", State.APPLIED, result=Mode(target=TARGET))
            RunFolder(launch.model).set_report(Report(engine, "1.0.1", (applied,)))
        yield (
            lambda case, given: quality.read(toy, given) if case == quality.QUALITY else 100 if enable else 125
        )
        run.events.append("down")

    def run(*arguments):
        before = sorted(model.iterdir())
        status = main(["bench", "--suite", "serving", "--model", str(model), *map(str, arguments)])
        assert sorted(model.iterdir()) == before
        output = capsys.readouterr()
        return status, output.out + output.err

    monkeypatch.setattr(command, "check_engine", lambda *_: "sglang")
    monkeypatch.setattr(command, "_name_of", lambda engine: "sglang 1.0.1")
    monkeypatch.setattr(serving, "_started", started)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: gpu.name)
    run.events, run.gpu, run.harm, run.model = [], gpu, 0, model
    return run


@pytest.fixture
def prompt(tmp_path):
    (path := tmp_path / "prompt.txt").write_text(" ".join(random.Random(0).choices(WORDS, k=3000)))
    return path


@pytest.mark.parametrize(
    ("gib", "events", "method"),
    [
        (141, ["ours up", "stock up", "down", "down"], "the sides taking turns"),
        (20, ["ours up", "down", "stock up", "down"], "one side after the other"),
    ],
)
def test_both_sides_serve_the_weights_and_the_verdict_ends_the_output(
    bench, prompt, tmp_path, gib, events, method
):
    bench.gpu.total_memory, results = gib << 30, tmp_path / "results.json"
    arguments = [
        "--engine-arg",
        "api_key=hunter2",
        "--engine-arg",
        "max_total_tokens=200000",
        "--json",
        results,
    ]
    status, output = bench("--prompts", prompt, *arguments)
    verdict = output.rpartition("\n\n")[2].splitlines()
    assert (status, bench.events, bench.launch.engine_arguments["tp_size"]) == (0, events, 8)
    assert verdict[0].endswith("in sglang 1.0.1: dsa-indexer applied (fused)")
    assert verdict[1].startswith("my-glm on 8 x H200")
    assert verdict[2] == "Arguments: tp_size=8, api_key=***, max_total_tokens=200000"
    assert verdict[3] == f"Speed: 1.25 times stock's, as the geometric mean of 8 cases, with {method}."
    assert verdict[5].startswith("Quality: no measurable change. Mean logprob of 2048 tokens")
    assert (
        verdict[8]
        == "  ours against itself: logprobs differ by 0.0000 on average; 1 of 1 greedy answers are the same."
    )
    measured = json.loads(results.read_text())["verdicts"][str(bench.model)]["quality"]
    distances = [measured[pair]["distance"] for pair in ("ours_from_stock", "stock_from_itself")]
    assert distances == pytest.approx([0.08, 0.113], rel=0.06)


def test_a_loss_below_stocks_noise_on_one_token_still_shows(bench, prompt):
    bench.harm = 0.02
    assert "Quality: WORSE." in bench("--prompts", prompt)[1]


def test_the_operators_arguments_choose_the_ranks_and_the_cases(bench):
    output = bench("--engine-arg", "pp_size=2", "--engine-arg", "context_length=20000")[1]
    assert "Arguments: tp_size=4, pp_size=2" in output
    assert ("of 5 cases" in output, "Quality: not measured" in output) == (True, True)


@pytest.mark.parametrize(("attention", "ranks"), [("false", 4), ("true", 8)])
def test_replicas_share_the_gpus_unless_only_attention_is_replicated(bench, attention, ranks):
    output = bench("--engine-arg", "dp_size=2", "--engine-arg", f"enable_dp_attention={attention}")[1]
    assert f"Arguments: tp_size={ranks}, dp_size=2" in output


def test_secrets_inside_an_argument_are_hidden_too(bench):
    output = bench("--engine-arg", 'loader={"stores": [{"SECRET_KEY": "hunter2", "region": "north"}]}')[1]
    assert ("hunter2" in output, "north" in output) == (False, True)


def test_the_cache_holds_the_context_that_the_operator_asks_for(bench):
    bench("--engine-arg", "context_length=202752")
    assert bench.launch.cache_tokens > bench.launch.context_length == 202752


def test_a_prompt_is_the_same_however_it_was_saved_and_is_cut_to_the_context(bench, prompt):
    saved = prompt.with_name("saved.txt")
    saved.write_bytes(prompt.read_text().replace(" ", "\r\n").encode("utf-8-sig"))
    clean, other = quality.read_prompts([prompt, saved], bench.model, budget=TOP_K, positions=1040)
    assert (clean == other, len(clean.tokens), clean.scored) == (True, 1000, 1000 - TOP_K)


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (b"a b c", [], "gives 3 tokens, but needs 576"),
        ("a b".encode("utf-16"), [], "is not UTF-8 text"),
        (None, [], "No such file"),
        (b"", ["--engine-arg", "context_length=4096"], "the shortest case needs"),
        (b"a b c " * 1000, ["--bf16"], "has its own"),
        (b"", ["--engine-arg", "pp_size=two"], "pp_size must be a positive integer"),
    ],
)
def test_bad_input_is_refused_before_an_engine_starts(bench, tmp_path, content, arguments, cause):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    status, output = bench("--prompts", tmp_path / "bad.txt", *arguments)
    assert (status, cause in output, bench.events) == (2, True, [])


def test_prompts_need_weights(bench, prompt):
    (bench.model / "model.safetensors").unlink()
    assert "--prompts needs" in bench("--prompts", prompt)[1]
