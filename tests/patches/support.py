"""Lets an engine's wheel import on a machine without its GPU dependencies."""

import json
import os
import statistics
import sys
from unittest.mock import MagicMock

from indexfuse.patches.common.harness.simulated_gpu import stand_in_for
from indexfuse.tools.doctor.command import run_preview
from indexfuse.tools.models import small as models
from indexfuse.tools.verify import checks
from indexfuse.tools.verify.inspector import Inspector
from indexfuse.tools.verify.records import Answers, RunFolder, Stage
from tests.support import ROOT

TOP_K = 64
TINY = {"hidden_size": 256, "q_lora_rank": 128, "index_topk": TOP_K, "max_position_embeddings": 8192}


def allow_missing_torchvision():
    """SGLang imports it for images. transformers must learn first that it is really absent."""
    import transformers.utils

    if not transformers.utils.is_torchvision_available():
        stand_in_for(["torchvision"])
        sys.modules.setdefault("sglang.srt.multimodal.exact_gpu_image_preprocess", MagicMock())


def allow_missing_flash_attention():
    """FlashAttention's binaries need a GPU. Our attention takes their place, so nothing calls them."""
    for module in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        sys.modules.setdefault(module, MagicMock())


def use_vllms_gpu_models():
    """On a CPU, vLLM would pick generic ones. Given as classes, they are also inspected in this process."""
    from vllm import ModelRegistry
    from vllm.models.deepseek_v4 import DeepseekV4ForCausalLM
    from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
    from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpForCausalLM

    for model in (DeepseekV32ForCausalLM, DeepseekV4ForCausalLM, Qwen4ExpForCausalLM):
        ModelRegistry.register_model(model.__name__, model)


def ask_doctor(folder, engine, launches, arch=90):
    """In doctor's own process, which must do without torchvision here too."""
    (folder / "sitecustomize.py").write_text(f"import {__name__} as s; s.allow_missing_torchvision()")
    paths = os.pathsep.join(map(str, (folder, ROOT)))
    variables = {name: value for name, value in os.environ.items() if "INDEXFUSE" not in name}
    return run_preview(engine, launches, arch, variables | {"PYTHONPATH": paths, "TRITON_INTERPRET": "0"})


def tiny_model(folder, name, *, fp8=False, **changes):
    config = models.small_config(models.find_config(name), fp8=fp8) | TINY | changes
    models.write_model(folder, config, "none")
    return json.loads((folder / "config.json").read_text())


GROUPS = 4
TINY_GROUPED = {
    "deepseek-v4": {
        **{"q_lora_rank": 128, "index_topk": GROUPS, "index_n_heads": 4, "num_hidden_layers": 2},
        **{"num_attention_heads": 8, "o_groups": 2, "o_lora_rank": 128, "compress_ratios": [4, 128]},
    },
    "qwen-qsa": {
        **{"indexer_budget": 4 * GROUPS, "num_hidden_layers": 2, "num_attention_heads": 2},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        "layer_types": ["linear_attention", "full_attention"],
    },
}


def tiny_grouped_model(folder, name, engine, **changes):
    small = {"hidden_size": 256, "vocab_size": 128, "max_position_embeddings": 8192}
    config = models.small_config(models.find_config(name)) | small | TINY_GROUPED[name] | changes
    models.write_model(folder, config, engine)


class Watched:
    """Runs steps under verify's own probe and inspector."""

    def __init__(self, model):
        self._folder = RunFolder(model)
        self._folder.set_stage(Stage("test", str(model)))
        self.inspector = Inspector(self._folder)

    def records(self):
        self._folder.finish(Answers("", "none", 0, 0, 0, False))
        return self._folder.read().steps

    def finish(self, max_error=checks.MAX_SCORE_ERROR):
        """Asserts that every step selected exactly what the checkpoint's formula asks for."""
        steps = self.steps = self.records()
        layers = [layer for step in steps for layer in step.layers]
        rows = [row for layer in layers for row in layer.rows]
        faults = [
            each for each in layers if each.malformed_rows or each.unordered_rows or each.replay_difference
        ]
        assert not faults, faults
        assert max(row.shortfall for row in rows) < 1e-5, rows
        # A few keys give a noisy figure, but a wrong formula is far off in every row.
        assert statistics.median(row.score_error for row in rows) < max_error, rows
        assert not any(step.counters[name] for step in steps for name in checks.FAULT_COUNTERS)
        return steps
