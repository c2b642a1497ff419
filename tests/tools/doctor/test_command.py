"""The findings, with each engine's outcomes taken from their record. `make releases` runs the real preview."""

import importlib.metadata
import json
import os

import pytest
import torch

from indexfuse.hooks.patcher import Outcome, State
from indexfuse.plugin.report import Report
from indexfuse.tools.cli import main
from indexfuse.tools.doctor import command, question
from indexfuse.tools.doctor.preview import Answer
from indexfuse.tools.models import small as models
from tests.indexer.support import V32
from tests.support import ROOT

RECORDS = {
    (each["engine"], each["version"]): each
    for each in json.loads((ROOT / "benchmarks/releases.json").read_text())
}
CLEAN = json.loads(models.find_config("glm-5").read_text())


@pytest.fixture
def doctor(monkeypatch, capsys):
    installed, changes, answers, version = {"vllm": "0.32.0"}, {}, {}, importlib.metadata.version

    def version_of(name):
        if name in ("vllm", "sglang") and name not in installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed.get(name) or version(name)

    def recorded(engine, launches, arch, environment):
        patches = RECORDS[engine, installed[engine]]["patches"] | changes
        outcomes = tuple(Outcome(name, State(each["state"]), each["detail"]) for name, each in patches.items())
        run.asked = (launches, arch, environment)
        answer = Answer(report=Report(engine, installed[engine], outcomes))
        return [answers.get(number, answer) for number in range(len(launches))]

    def run(*arguments):
        status = main(["doctor", "--gpu", "sm90", *map(str, arguments)])
        output = capsys.readouterr()
        return status, " ".join((output.out + output.err).split())

    monkeypatch.setattr(importlib.metadata, "version", version_of)
    monkeypatch.setattr(command, "run_preview", recorded)
    run.installed, run.changes, run.answers = installed, changes, answers
    return run


def test_a_healthy_installation_passes_and_lists_its_releases_hazards(doctor):
    status, output = doctor("--model", "glm-5")
    assert status == 0
    assert "This model's indexer: replaced (fused" in output
    assert "with default arguments, if the plugin were on" in output
    assert "that v4-compressor-boundary removes" in output
    doctor.changes["v4-compressor-boundary"] = {"state": "could not apply", "detail": "its target has moved"}
    assert "that remains without v4-compressor-boundary" in doctor("--model", "glm-5")[1]
    doctor.changes.clear()
    doctor.installed["vllm"] = "0.33.0"
    assert "v4-compressor-boundary removes" not in doctor()[1]


def test_a_patch_that_could_not_apply_fails_with_its_reason(doctor):
    doctor.changes["dsa-indexer"] = {"state": "could not apply", "detail": "there is no GPU"}
    status, output = doctor("--json", "--model", "glm-5")
    report = json.loads(output)
    assert (status, report["problems"]) == (1, ["dsa-indexer could not apply in vllm: there is no GPU."])
    assert report["engines"][0]["model"] == "stock (there is no GPU)"


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("VLLM_PLUGINS", "", "VLLM_PLUGINS is '', which shuts"),
        ("VLLM_PLUGINS", "other, indexfuse", "which shuts"),
        ("VLLM_PLUGINS", "other,indexfuse", None),
        ("SGLANG_PLUGINS", "", None),
        ("SGLANG_PLUGINS", "other, indexfuse", None),
        ("SGLANG_PLUGINS", "other", "SGLANG_PLUGINS is 'other', which shuts"),
        ("INDEXFUSE_ENABLED", "1", "Did you mean INDEXFUSE_ENABLE?"),
        ("INDEX_FUSE_ENABLE", "1", "Did you mean INDEXFUSE_ENABLE?"),
        ("indexfuse_strict", "1", "Did you mean INDEXFUSE_STRICT?"),
        ("DISABLE_DSA_INDEX_FUSION", "1", "set DISABLE_DSA_INDEXER_FUSION to 1"),
        ("SGLANG_DISABLE_DSA_INDEXER_FUSION", "1", None),
        ("INDEXFUSE_SKIP", "dsa_indexer", "Did you mean 'dsa-indexer'?"),
    ],
)
def test_variables_that_defeat_the_plugin_are_named(doctor, monkeypatch, name, value, problem):
    doctor.installed["sglang"] = "1.0.1"
    monkeypatch.setenv(name, value)
    status, output = doctor()
    assert (status, (problem or "OK") in output) == (int(problem is not None), True)


def test_no_engine_is_a_problem(doctor):
    doctor.installed.clear()
    status, output = doctor()
    assert (status, "Neither sglang nor vllm is installed" in output) == (1, True)


def test_an_engine_that_cannot_be_imported_is_reported_by_its_error(tmp_path):
    (tmp_path / "vllm.py").write_text(r"raise ImportError('1 error\n  libcuda.so.1 is missing')")
    (answer,) = command.run_preview("vllm", [["any"]], None, {**os.environ, "PYTHONPATH": str(tmp_path)})
    assert answer.error == "ImportError: 1 error libcuda.so.1 is missing"


def test_only_the_models_own_family_is_asked_about_and_one_failure_spares_the_others(doctor):
    doctor.answers[1] = Answer(error="no TileLang")
    assert (doctor("--model", "glm-5")[0], len(doctor.asked[0])) == (0, 1)
    status, output = doctor()
    assert (status, "with deepseek-v4: no TileLang" in output, "dsa-indexer would apply" in output) == (
        1,
        True,
        True,
    )


def test_without_a_gpu_it_says_how_to_name_one(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (main(["doctor"]), "add --gpu sm90" in capsys.readouterr().out) == (1, True)


@pytest.mark.parametrize(
    "words",
    [
        ["A=b c", "vllm", "serve", "m", "-tp", "8"],
        ["env", "A=b c", "/opt/venv/bin/vllm", "serve", "m", "-tp", "8"],
        ["A=b c", "python3.12", "-m", "vllm.entrypoints.openai.api_server", "m", "-tp", "8"],
        ["A='b c' vllm serve m \\\n  -tp 8"],
    ],
)
def test_a_command_reaches_its_engine_however_it_is_written(doctor, words):
    doctor.installed["sglang"] = "1.0.1"
    status, output = doctor("--", *words)
    launches, arch, environment = doctor.asked
    assert (status, launches, arch, environment["A"]) == (0, [["m", "-tp", "8"]], 90, "b c")
    assert ("vllm 0.32.0, with this command" in output, "sglang" in output) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--", "docker", "run", "vllm"], 2, "must run one of `sglang serve`"),
        (["--", "vllm serve 'm"], 2, "No closing quotation"),
        (["--model", "glm-5", "--", "vllm", "serve", "m"], 2, "Drop --model"),
        (["--gpu", "gfx942"], 2, "must be one of sm80"),
        (["--", "sglang", "serve", "m"], 1, "sglang is not installed"),
        (["--", "INDEXFUSE_ENABLED=1", "vllm", "serve", "m"], 1, "Did you mean INDEXFUSE_ENABLE?"),
        (["--", "VLLM_PLUGINS=", "vllm", "serve", "m"], 1, "shuts the plugin out"),
    ],
)
def test_a_bad_question_is_named_before_any_engine_is_imported(doctor, arguments, status, cause):
    actual, output = doctor(*arguments)
    assert (actual, cause in output, hasattr(doctor, "asked")) == (status, True, False)


@pytest.mark.parametrize(
    ("gpu", "arch"),
    [
        ("SM_90", 90),
        ("sm90a", 90),
        ("9.0", 90),
        ("NVIDIA H200", 90),
        ("NVIDIA H100 80GB HBM3", 90),
        ("a100-sxm4", 80),
        ("sm100", 100),
        ("12.0", 120),
    ],
)
def test_a_gpu_may_be_named_in_the_usual_ways(gpu, arch):
    assert question.read_arch(gpu) == arch


@pytest.mark.parametrize(
    "line",
    [
        "$ A=1 uv run vllm serve ~/m",
        "export A=1 && nohup vllm serve ~/m > log 2>&1 &",
        "A=1 python3 -u -m vllm.entrypoints.cli.main serve ~/m 2>&1 | tee log",
    ],
)
def test_what_surrounds_a_pasted_command_is_left_out(line, monkeypatch):
    monkeypatch.setenv("HOME", "/home/operator")
    assert question.read_command([line]) == ("vllm", ["/home/operator/m"], {"A": "1"})


def test_a_hub_id_fetches_only_the_config_files(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        if name != "zai-org/GLM-5":
            raise OSError("404 Client Error.\nRepository Not Found")
        assert allow_patterns == ["config.json", "hf_quant_config.json"]
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert question.find_model("zai-org/GLM-5") == tmp_path
    with pytest.raises(ValueError, match=r"models/glm is no path here, and the hub did not .* 404"):
        question.find_model("models/glm")


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(CLEAN, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CLEAN).encode("utf-16"),
        json.dumps({"architectures": CLEAN["architectures"], "text_config": CLEAN}).encode(),
    ],
    ids=["BOM and CRLF", "UTF-16", "nested"],
)
def test_the_engine_sees_the_same_config_however_it_was_saved(tmp_path, saved):
    (tmp_path / "config.json").write_bytes(saved)
    (tmp_path / "hf_quant_config.json").write_bytes(
        '{"quantization": {"quant_algo": "NVFP4"}}'.encode("utf-16")
    )
    for name, source in {"saved": tmp_path, "clean": models.find_config("glm-5")}.items():
        question.write_stand_in(source, tmp_path / name, "vllm")
    assert (tmp_path / "saved/config.json").read_text() == (tmp_path / "clean/config.json").read_text()
    assert "NVFP4" in (tmp_path / "saved/hf_quant_config.json").read_text()


@pytest.mark.parametrize(("saved", "seen"), [({}, None), ({"torch_dtype": "float16"}, "float16")])
def test_the_engine_sees_the_configs_own_dtype_or_none(tmp_path, saved, seen):
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in CLEAN.items() if k != "dtype"} | saved))
    question.write_stand_in(tmp_path, tmp_path / "stand-in", "sglang")
    assert json.loads((tmp_path / "stand-in/config.json").read_text()).get("dtype") == seen


def test_a_bad_setting_is_not_taken_for_a_plugin_that_is_off(doctor):
    status, output = doctor("--", "INDEXFUSE_ENABLE=1", "INDEXFUSE_SCRATCH_MIB=1Gi", "vllm", "serve", "model")
    assert status == 1
    assert "INDEXFUSE_SCRATCH_MIB" in output
    assert "if the plugin were on" not in output


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        ("{", 2, "is not valid JSON"),
        (" " * (16 << 20) + "{}", 2, "larger than 16 MiB"),
        ('{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}', 1, "no sparse-attention indexer"),
        (json.dumps(V32 | {"index_topk": 4096}), 1, "the limit is 2048"),
    ],
    ids=["broken", "oversized", "not sparse", "past a limit"],
)
def test_a_bad_config_is_named_before_any_engine_is_imported(
    doctor, tmp_path, monkeypatch, content, status, cause
):
    monkeypatch.setattr(command, "run_preview", lambda *_: pytest.fail("an engine was imported"))
    (tmp_path / "config.json").write_text(content)
    actual, output = doctor("--model", tmp_path)
    assert (actual, cause in output) == (status, True)
