"""What each patch would do in one engine. Two engines cannot share a process, so `python -m` this module."""

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from indexfuse import patches as built_in
from indexfuse.hooks.patcher import Patcher
from indexfuse.hooks.seams import resolve
from indexfuse.hooks.specs import collect_patches, plugin_manager
from indexfuse.indexer.config import read_config
from indexfuse.plugin.report import Report
from indexfuse.settings import Settings
from indexfuse.tools.models import small as models

# One model of each family.
FAMILY_MODELS = ("deepseek-v3.2", "deepseek-v4", "qwen-qsa")
# What a patch looks at beside the indexer's own keys.
_KEPT_KEYS = ("dtype", "quantization_config")


def _engine_config(model: str) -> dict[str, Any]:
    """The engine reads a small, clean config with the same indexer, however the file was saved."""
    source = models.find_config(model)
    real = read_config(source)
    real["dtype"] = real.get("dtype") or real.get("torch_dtype")
    return models.small_config(source) | {key: real[key] for key in _KEPT_KEYS if real.get(key)}


def preview(engine_name: str, model_names: Sequence[str]) -> dict[str, Report]:
    engine, settings = built_in.ENGINES[engine_name], Settings.from_environment(os.environ)
    default_worker = importlib.import_module(
        f"indexfuse.patches.{engine_name}.harness.default_worker"
    ).default_worker
    resolve(engine.load_target)
    patches, reports = collect_patches(plugin_manager(built_in), engine_name), {}
    for model in model_names:
        with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
            models.write_config(Path(folder), _engine_config(model), engine_name)
            with default_worker(Path(folder)) as engine_object:
                worker = engine.describe_worker(engine_object)
                assert worker is not None
                patcher = Patcher(install=False)
                outcomes = tuple(patcher.apply(patch, worker.host, settings) for patch in patches)
        reports[model] = Report(engine_name, worker.host.version, outcomes)
    return reports


if __name__ == "__main__":
    result, name, *names = sys.argv[1:]
    Path(result).write_text(json.dumps({model: each.to_json() for model, each in preview(name, names).items()}))
