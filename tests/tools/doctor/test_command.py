"""The findings, with each engine's outcomes taken from their record. `make releases` runs the real preview."""

import importlib.metadata
import json

import pytest

from indexfuse.hooks.patcher import Outcome, State
from indexfuse.plugin.report import Report
from indexfuse.tools.cli import main
from indexfuse.tools.doctor import command, preview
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
    installed, changes, version = {"vllm": "0.32.0"}, {}, importlib.metadata.version

    def version_of(name):
        if name in ("vllm", "sglang") and name not in installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed.get(name) or version(name)

    def recorded(engine, names):
        patches = RECORDS[engine, installed[engine]]["patches"] | changes
        outcomes = tuple(Outcome(name, State(each["state"]), each["detail"]) for name, each in patches.items())
        return dict.fromkeys(names, Report(engine, installed[engine], outcomes))

    def run(*arguments):
        status = main(["doctor", *map(str, arguments)])
        output = capsys.readouterr()
        return status, " ".join((output.out + output.err).split())

    monkeypatch.setattr(importlib.metadata, "version", version_of)
    monkeypatch.setattr(command, "run_preview", recorded)
    run.installed, run.changes = installed, changes
    return run


def test_a_healthy_installation_passes_and_lists_its_releases_hazards(doctor):
    status, output = doctor("--model", "glm-5")
    assert status == 0
    assert "This model's indexer: replaced (fused" in output
    assert "Known hazard, for v4-compressor-boundary" in output
    doctor.installed["vllm"] = "0.33.0"
    assert "for v4-compressor-boundary" not in doctor()[1]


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


def test_an_engine_that_cannot_be_imported_is_reported_by_its_error(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(
        r"raise ImportError('1 error\n  libcuda.so.1 is missing\nSee the manual')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"libcuda\.so\.1 is missing"):
        command.run_preview("vllm", ["glm-5"])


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
    assert preview._engine_config(str(tmp_path)) == preview._engine_config("glm-5")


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
