"""Loads the plugin through SGLang's own loader, and starts a worker."""
# ruff: noqa: E402

import pytest

from tests.patches.support import TINY_GROUPED, allow_missing_torchvision, tiny_grouped_model, tiny_model

allow_missing_torchvision()

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.model_runner import ModelRunner

from indexfuse.plugin.entry import startup_of


class ReachedStockLoader(Exception):
    pass


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the real ModelRunner.load_model up to its first statement that needs a GPU."""

    def stop(*_):
        raise ReachedStockLoader

    monkeypatch.setattr("sglang.srt.model_executor.model_runner.get_available_gpu_memory", stop)
    monkeypatch.setattr("sglang.srt.layers.rotary_embedding.rope_variant.get_device", lambda: "cpu")
    monkeypatch.setattr(dsa_indexer, "_is_cuda", True)
    monkeypatch.setattr(dsa_indexer, "resolve_num_sms", lambda: 132, raising=False)
    monkeypatch.setenv("INDEXFUSE_ENABLE", "1")

    def start_worker(model="deepseek-v3.2", *, config=(), fp8=False, **arguments):
        if model in TINY_GROUPED:
            tiny_grouped_model(tmp_path, model, "sglang")
        else:
            tiny_model(tmp_path, model, fp8=fp8, **dict(config))
        override = runtime_context.get_context().override_server_args(device="cuda", **arguments)
        override.install()
        restores.append(override.restore)
        runner = object.__new__(ModelRunner)
        vars(runner).update(
            is_draft_worker=False, device="cpu", gpu_id=0, model_config=ModelConfig(str(tmp_path))
        )
        with pytest.raises(ReachedStockLoader):
            runner.load_model()
        return runner

    restores = []
    with runtime_context.get_parallel().override(tp_rank=0, attn_tp_rank=0, attn_dcp_rank=0):
        yield start_worker
    startup_of("sglang").patcher.undo()
    for restore in reversed(restores):
        restore()
