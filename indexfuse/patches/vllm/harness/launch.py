"""What a vLLM worker would know from a command line, by vLLM's own parser, without starting one."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import wrapt

from indexfuse.hooks.seams import make_seam
from indexfuse.patches.common.harness import simulated_gpu

# The words before a server's arguments. `python` stands for any interpreter.
COMMANDS = (
    ("vllm", "serve"),
    ("python", "-m", "vllm.entrypoints.cli.main", "serve"),
    ("python", "-m", "vllm.entrypoints.openai.api_server"),
)
# vLLM imports each model in a new process, to keep CUDA out of its own. That would triple doctor's time.
INSPECT = "vllm.model_executor.models.registry:_run_in_subprocess"
# vLLM asks its compiled code for these while it is imported.
_ASKED_OPERATORS = (
    *(f"cutlass_scaled_mm_supports_{kind}" for kind in ("fp8", "block_fp8", "fp4")),
    "cutlass_group_gemm_supported",
)


def simulate_gpu(arch: int) -> None:
    def choose_cuda(platforms: Any) -> None:
        # This class asks torch about the GPU, and not the driver.
        platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"

    def count_gpus(cuda: Any) -> None:
        cuda.NonNvmlCudaPlatform.device_count = staticmethod(torch.cuda.device_count)

    simulated_gpu.simulate(arch)
    simulated_gpu.stand_in_for(("vllm._C", "vllm._C_stable_libtorch", "vllm.vllm_flash_attn"))
    for name in _ASKED_OPERATORS:
        setattr(torch.ops._C, name, lambda capability: True)
    wrapt.register_post_import_hook(choose_cuda, "vllm.platforms")
    wrapt.register_post_import_hook(count_gpus, "vllm.platforms.cuda")


def default_arguments(model: Path) -> list[str]:
    return [str(model), "--skip-tokenizer-init"]


def launched_worker(arguments: list[str], on_parsed: Callable[[object], None]) -> object:
    """`on_parsed` gets the plugin's options, before the engine settles what the arguments leave open."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", *arguments])
    parsed.model = parsed.model_tag or parsed.model
    on_parsed((parsed.additional_config or {}).get("indexfuse"))
    undo = make_seam(INSPECT, lambda call, fn: fn(), ignores=None).install()
    try:
        engine_arguments = AsyncEngineArgs.from_cli_args(parsed)
        config = engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=parsed.headless)
    finally:
        undo()
    return SimpleNamespace(vllm_config=config)
