"""Gives a process eight GPUs of one kind, real enough for an engine to settle its arguments.

Nothing can be computed on them, and nothing is undone. So only a process that was started for this uses it.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Collection
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
from triton.backends.compiler import GPUTarget

COUNT = 8
MEMORY_BYTES = 80 << 30


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: Collection[str]) -> None:
        self._prefixes = tuple(f"{name}." for name in packages)

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        is_ours = f"{fullname}.".startswith(self._prefixes)
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True) if is_ours else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: ModuleType) -> None:
        pass


def stand_in_for(packages: Collection[str]) -> None:
    """For compiled packages, which would ask the real driver as they load."""
    sys.meta_path.insert(0, _StandIns(packages))


def simulate(arch: int) -> None:
    """Call it before the engine is imported."""
    capability = divmod(arch, 10)
    properties = SimpleNamespace(
        name=f"NVIDIA sm{arch}", major=capability[0], minor=capability[1], total_memory=MEMORY_BYTES,
        multi_processor_count=132, shared_memory_per_block_optin=227 << 10, is_integrated=False, uuid="",
    )  # fmt: skip
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": COUNT,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_capability": capability,
        "get_device_name": properties.name,
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.version.cuda = torch.version.cuda or "13.0"
    triton.runtime.driver.set_active(MagicMock(get_current_target=lambda: GPUTarget("cuda", arch, 32)))
