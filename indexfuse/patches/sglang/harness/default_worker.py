"""What an SGLang worker would know about a model served with default arguments, without starting one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import get_context

from indexfuse.indexer.config import Family, family_of, read_config

# SGLang settles these only while it resolves a real server's arguments.
DSA_ARGUMENTS = {
    "attention_backend": "dsa",
    "dsa_prefill_backend": "flashmla_sparse",
    "dsa_decode_backend": "fa3",
    "page_size": 64,
}


@contextlib.contextmanager
def default_worker(model: Path) -> Iterator[object]:
    resolved = DSA_ARGUMENTS if family_of(read_config(model)) is Family.DSA else {}
    defaults = get_context().override_server_args(device="cuda", **resolved)
    defaults.install()
    try:
        yield SimpleNamespace(is_draft_worker=False, model_config=ModelConfig(str(model)))
    finally:
        defaults.restore()
