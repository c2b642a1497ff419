"""What an SGLang worker would know about a model served with default arguments, without starting one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import get_context


@contextlib.contextmanager
def default_worker(model: Path) -> Iterator[object]:
    defaults = get_context().override_server_args(device="cuda")
    defaults.install()
    try:
        yield SimpleNamespace(is_draft_worker=False, model_config=ModelConfig(str(model)))
    finally:
        defaults.restore()
