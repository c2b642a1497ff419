"""Lets an engine's wheel import on a machine without its GPU dependencies."""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import sys
from unittest.mock import MagicMock

from indexfuse.verify import models

TOP_K = 64
TINY = {"hidden_size": 256, "q_lora_rank": 128, "index_topk": TOP_K, "max_position_embeddings": 8192}


class _AbsentPackage(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, name):
        self.name = name

    def find_spec(self, fullname, path, target=None):
        if fullname.partition(".")[0] == self.name:
            return importlib.machinery.ModuleSpec(fullname, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def allow_missing_torchvision():
    """SGLang imports it for images. transformers must learn first that it is really absent."""
    import transformers.utils

    if not transformers.utils.is_torchvision_available():
        sys.meta_path.append(_AbsentPackage("torchvision"))


def tiny_model(folder, name, *, fp8=False, **changes):
    config = models.small_config(models.find_config(name), fp8=fp8) | TINY | changes
    models.write_model(folder, config, indexers_only=True)
    return json.loads((folder / "config.json").read_text())
