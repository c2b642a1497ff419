# ruff: noqa: F811

import json

import pytest

from tests.patches.vllm.support import start  # noqa: F401

# isort: split
from vllm.config import CUDAGraphMode, LoRAConfig

from indexfuse.plugin.entry import startup_of
from tests.patches.support import ask_doctor, tiny_model

pytestmark = pytest.mark.slow


def ranks(config):
    config.parallel_config.tensor_parallel_size = 8


CHANGES = {
    "--indexfuse -tp 8": ranks,
    "--enable-lora": lambda config: setattr(config, "lora_config", LoRAConfig()),
    "--additional-config.indexfuse.split 1": lambda config: config.additional_config.update(
        indexfuse={"split": 1}
    ),
}


def test_doctor_decides_as_a_worker_does(start, tmp_path):
    reports = []
    for change in CHANGES.values():
        start(change=lambda config, change=change: (change(config), graphs_on(config)))
        reports.append(startup_of("vllm").report)
    tiny_model(shared := tmp_path / "shared", "glm-5.2")
    tiny_model(modelopt := tmp_path / "modelopt", "glm-5")
    quantisation = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": []}
    (modelopt / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": quantisation})
    )
    lines = [
        *(f"{tmp_path} {flags}" for flags in CHANGES),
        f"{tmp_path} --tensor-parallel-size eight",
        f"{shared} --ubatch-size 2 -dp 2 --enable-expert-parallel --all2all-backend deepep_low_latency",
        f"{modelopt} --additional-config.indexfuse.portable 1 --additional-config.indexfuse.strict 1",
    ]
    answers = ask_doctor(tmp_path, "vllm", [[*line.split(), "--skip-tokenizer-init"] for line in lines])
    *alike, mistyped, mixed_up, quantised = answers
    assert [each.report for each in alike] == reports
    assert len({each.headline() for each in reports}) == len(CHANGES)
    assert [each.enabled for each in alike] == [True, False, True]
    assert "--tensor-parallel-size" in mistyped.error
    assert "Drop --enable-dbo" in mixed_up.refusal, mixed_up
    assert "a KV cache other than bf16). Strict mode" in quantised.refusal, quantised


def graphs_on(config):
    """Without a GPU, vLLM has switched its default off."""
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
