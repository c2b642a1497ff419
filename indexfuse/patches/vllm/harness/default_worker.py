"""What a vLLM worker would know about a model served with default arguments, without starting one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from vllm.config import CUDAGraphMode, DeviceConfig, ModelConfig, VllmConfig

from indexfuse.hooks.seams import make_seam
from indexfuse.patches.common.harness.driver import CONTEXT_LENGTH

# vLLM imports each model in a new process, to keep CUDA out of its own. That would triple doctor's time.
INSPECT = "vllm.model_executor.models.registry:_run_in_subprocess"


@contextlib.contextmanager
def default_worker(model: Path) -> Iterator[object]:
    with contextlib.ExitStack() as stack:
        stack.callback(make_seam(INSPECT, lambda call, fn: fn(), ignores=None).install())
        model_config = ModelConfig(str(model), skip_tokenizer_init=True, max_model_len=CONTEXT_LENGTH)
        config = VllmConfig(model_config=model_config, device_config=DeviceConfig("cuda"))
        # Without a GPU, vLLM has just switched its default off.
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        yield SimpleNamespace(vllm_config=config)
