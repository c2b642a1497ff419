"""What an SGLang worker would know from a command line, by SGLang's own parser, without starting one."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from indexfuse.patches.common.harness import simulated_gpu

# The words before a server's arguments. `python` stands for any interpreter.
COMMANDS = (("sglang", "serve"), ("python", "-m", "sglang.launch_server"))


def simulate_gpu(arch: int) -> None:
    simulated_gpu.simulate(arch)
    simulated_gpu.stand_in_for(("sgl_kernel", "deep_gemm", "flashinfer"))


def default_arguments(model: Path) -> list[str]:
    return ["--model-path", str(model), "--skip-tokenizer-init"]


def launched_worker(arguments: list[str], on_parsed: Callable[[object], None]) -> object:
    """`on_parsed` gets the plugin's options, before the engine settles what the arguments leave open."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.cli import serve
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import prepare_server_args

    _, arguments = serve._extract_model_type_override(arguments)
    server_args = prepare_server_args(serve._normalize_positional_model_path(arguments)[0])
    on_parsed(None)
    server_args.resolve_once()
    publish(server_args, role="scheduler")
    return SimpleNamespace(is_draft_worker=False, model_config=ModelConfig.from_server_args(server_args))
