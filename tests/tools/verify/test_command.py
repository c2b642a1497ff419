import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from safetensors.torch import load_file, save_file

from indexfuse.patches.common.harness.driver import parallelism
from indexfuse.tools.cli import main
from indexfuse.tools.models import small as models
from indexfuse.tools.verify import command
from tests.support import ROOT
from tests.tools.verify.support import tiny_config, write_config

VERIFY = [sys.executable, "-m", "indexfuse", "verify"]
WK = "model.layers.0.self_attn.indexer.wk.weight"
SWALLOWING_WORKER = """
import contextlib, pathlib, sys, time
from indexfuse.tools.verify.inspector import Inspector, RunFolder
with contextlib.suppress(IndexError):
    Inspector(RunFolder(pathlib.Path(sys.argv[-2]))).reporting_errors()(lambda: [][0])()
time.sleep(600)
"""


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The message of a command that must stop with status 2 before it starts a run."""
    monkeypatch.setattr(command, "verify", lambda *_: pytest.fail("a run started"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def refusal(*arguments):
        try:
            status = main([*map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        assert status == 2
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def checkpoint(tmp_path):
    models.write_model(tmp_path, tiny_config(), "none")
    return tmp_path


@pytest.fixture
def new_user(tmp_path):
    """An environment with no GPU, in which nobody has heard of the interpreter."""
    (tmp_path / "scratch").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return environment | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path / "scratch")}


# Only once the kernels are imported, so that the command must still choose the interpreter by itself.
FASTER_INTERPRETER = """
import importlib, wrapt
speed_up = lambda _: importlib.import_module("tests.interpreter").skip_idle_work()
wrapt.register_post_import_hook(speed_up, "indexfuse.kernels.common.launch")
"""


@pytest.mark.slow
def test_passes_without_a_gpu(tmp_path, new_user):
    (tmp_path / "sitecustomize.py").write_text(FASTER_INTERPRETER)
    output, new_user["PYTHONPATH"] = tmp_path / "results.json", f"{tmp_path}{os.pathsep}{ROOT}"
    result = subprocess.run([*VERIFY, "--json", output], env=new_user, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Triton's interpreter" in result.stdout
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "check measure plain torch indexfuse" in lines
    assert "repeatable reruns with the same tokens, logprobs 8 of 8 8 of 8 ok" in lines
    assert "graph_vs_eager no graph replayed not run not run" in lines
    assert lines[-1] == "PASSED"

    (record,) = json.loads(output.read_text())
    measures = record.pop("measures")
    assert record == {
        "engine": "none",
        "version": record["version"],
        "gpu": "none",
        "model": "deepseek-v3.2",
        "checks": {"reference": True, "repeatable": True},
        "plan": "",
        "options": {
            "split": False,
            "selection alone": False,
            "portable": False,
            "fp8": False,
            "drafts": 0,
            "deterministic": False,
            "parallel": "",
        },
        "engine_arguments": {},
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    assert {tuple(sides) for sides in measures.values()} == {("stock", "indexfuse")}
    assert measures["selections by our kernels"] == {"stock": "0", "indexfuse": "1"}
    assert measures["rows compared"] == {"stock": "2", "indexfuse": "2"}
    assert float(measures["recall at 4K"]["indexfuse"].rstrip("%")) > 95
    assert not list((tmp_path / "scratch").glob("indexfuse-*"))


@pytest.mark.slow
def test_ctrl_c_stops_the_run_and_cleans_up(tmp_path, new_user):
    arguments = [*VERIFY, "--model", write_config(tmp_path, tiny_config())]
    with subprocess.Popen(
        arguments,
        env=new_user,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if "starting" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == 130
        assert process.stderr.read() == "indexfuse: interrupted\n"
    assert not list((tmp_path / "scratch").glob("indexfuse-*"))


def test_an_error_that_a_worker_swallows_ends_the_run_and_is_shown(checkpoint, monkeypatch, capsys):
    worker = checkpoint / "worker"
    worker.write_text(f"#!{sys.executable}\n{SWALLOWING_WORKER}")
    worker.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(worker))
    assert main(["verify", "--engine=none", f"--model={checkpoint / 'config.json'}"]) == 2
    assert "IndexError: list index out of range" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"tensor_parallel_size": 4}, "tp4"),
        ({"tp_size": 2, "attn_dp_size": 2}, "dp2"),
        ({"tp_size": 8, "dp_size": 2, "enable_dp_attention": True}, "tp4 dp2"),
        ({"tensor_parallel_size": 1, "pipeline_parallel_size": 2}, "pp2"),
    ],
)
def test_a_parallel_setup_is_named(arguments, name):
    assert parallelism(arguments) == name


def test_crashed_run_shows_its_log(checkpoint, monkeypatch, capsys):
    crash = checkpoint / "crash"
    crash.write_text("#!/bin/sh\necho out of memory\nexit 3\n")
    crash.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(crash))
    logs = checkpoint / "new" / "logs"
    assert main(["verify", "--engine=none", f"--model={checkpoint / 'config.json'}", f"--logs={logs}"]) == 2
    message = capsys.readouterr().err
    assert "out of memory" in message
    assert "stopped at 'starting' with exit status 3" in message
    assert (logs / "none-indexfuse.log").read_text() == "out of memory\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model zai-org/GLM-5", "Download a hub model"),
        ("--model deepseek-v32", "Did you mean 'deepseek-v3.2'?"),
        ("--model glm-5 --model glm5.2", "Did you mean 'glm-5.2'?"),
        ("--engine tgi", "invalid choice: 'tgi'"),
        ("--drafts 9", "--drafts: invalid choice"),
        ("--drafts 1", "need an engine"),
        ("--deterministic", "need an engine"),
        ("--engine-arg tp_size=2", "need an engine"),
        ("--engine-arg tp_size", "not KEY=VALUE"),
        ("--fast", "unrecognized arguments: --fast"),
        ("--json .", "not a file in an existing folder"),
        ("--json no/such/folder.json", "not a file in an existing folder"),
        ("--json ~no-such-user/out.json", "not a file in an existing folder"),
        ("--model ~no-such-user/model", "neither a path nor"),
        (f"--json {'x' * 300}", "File name too long"),
    ],
)
def test_bad_arguments(refusal, arguments, cause):
    assert cause in refusal("verify", *arguments.split())


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs a folder that even root cannot write in")
def test_unwritable_json(refusal):
    assert "cannot write /proc/results.json" in refusal("verify", "--json", "/proc/results.json")


def test_logs_must_be_a_folder(refusal):
    assert "Not a directory" in refusal("verify", "--logs", __file__)


def test_refused_command_keeps_earlier_results(refusal, tmp_path):
    output = tmp_path / "results.json"
    output.write_text("earlier")
    refusal("verify", "--json", output, "--model", "unknown")
    assert output.read_text() == "earlier"


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "not valid JSON"), ("[]", "JSON object"), ('{"model_type": "llama"}', "(llama) has no index_topk")],
)
def test_bad_config(refusal, tmp_path, content, cause):
    (tmp_path / "config.json").write_text(content)
    assert cause in refusal("verify", "--model", tmp_path)


def test_engine_needs_attention_sizes(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "choose_engine", lambda wanted: "vllm")
    config = write_config(tmp_path, tiny_config(), without=["v_head_dim"])
    assert "v_head_dim is missing" in refusal("verify", "--model", config)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": None}, "vocab_size is missing"),
        (
            {"max_position_embeddings": 4096, "rope_scaling": None},
            "max_position_embeddings is 4096, but the prompts need 4097",
        ),
        ({"index_n_heads": 8}, "but the config asks for"),
        ({"index_topk": 1 << 20}, "index_topk is 1048576"),
    ],
)
def test_checkpoint_with_an_unfit_config(refusal, checkpoint, changes, cause):
    write_config(checkpoint, tiny_config() | changes)
    assert cause in refusal("verify", "--model", checkpoint)


@pytest.mark.parametrize(("dropped", "cause"), [(".indexer.", "none named layers.N"), (WK, "lacks wk.weight")])
def test_checkpoint_without_indexer_tensors(refusal, checkpoint, dropped, cause):
    path = checkpoint / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(path).items() if dropped not in name}
    save_file(kept | {"model.norm.weight": torch.ones(256)}, path)
    assert cause in refusal("verify", "--model", checkpoint)


def test_truncated_checkpoint(refusal, checkpoint):
    os.truncate(checkpoint / "model.safetensors", 5000)
    assert "model.safetensors cannot be read" in refusal("verify", "--model", checkpoint)


def test_fp8_is_only_for_random_weights(refusal, checkpoint):
    assert "has its own" in refusal("verify", "--fp8", "--model", checkpoint)


@pytest.mark.parametrize(("installed", "cause"), [(False, "vllm is not installed"), (True, "vllm needs a GPU")])
def test_engine_that_cannot_run(refusal, monkeypatch, installed, cause):
    monkeypatch.setattr(command.importlib.util, "find_spec", lambda name: installed)
    assert cause in refusal("verify", "--engine", "vllm")
    assert command.choose_engine("auto") == "none"


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("INDEXFUSE_ENABEL", "1", "Did you mean INDEXFUSE_ENABLE?"),
        ("INDEXFUSE_SKIP", "nothing", "which is no patch"),
        ("INDEXFUSE_HADAMARD", "maybe", "INDEXFUSE_HADAMARD is 'maybe'"),
        ("INDEXFUSE_SCRATCH_MIB", "1", "INDEXFUSE_SCRATCH_MIB is '1'"),
    ],
)
def test_bad_variable(refusal, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    assert cause in refusal("verify")


def test_bench_refuses_without_a_gpu(refusal, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "on a GPU, but there is none" in refusal("bench")
