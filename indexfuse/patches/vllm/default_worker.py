"""What a vLLM worker would know about a model served with default arguments, without starting one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from vllm.config import CUDAGraphMode, DeviceConfig, ModelConfig, VllmConfig

from indexfuse.patches.harness import CONTEXT_LENGTH


@contextlib.contextmanager
def default_worker(model: Path) -> Iterator[object]:
    model_config = ModelConfig(str(model), skip_tokenizer_init=True, max_model_len=CONTEXT_LENGTH)
    config = VllmConfig(model_config=model_config, device_config=DeviceConfig("cuda"))
    # Without a GPU, vLLM has just switched its default off.
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    yield SimpleNamespace(vllm_config=config)
