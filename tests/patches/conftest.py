"""Each engine's folder runs in a child process, and its tests are items of this run like any other.

The engines cannot share a process, and importing one patches torch, Triton and logging. A child sees no GPU
and interprets kernels. It starts only if its folder is collected. This process too imports every `conftest.py`
and `__init__.py` in those folders, so they must not import the engine.

`--in-process=ENGINE` runs that engine's tests here instead, in the environment as it is. For a debugger, or
for the summary of warnings:

    CUDA_VISIBLE_DEVICES= pytest --in-process=vllm tests/patches/vllm --pdb

On a real GPU, with compiled kernels:

    pytest --in-process=sglang tests/patches/sglang/fixes/test_offset_width.py
"""

from pathlib import Path

import pytest

from tests.conftest import ENGINES
from tests.patches.children import Parent


def pytest_configure(config):
    config.pluginmanager.register(Parent(config, [Path(__file__).parent / engine for engine in ENGINES]))


@pytest.fixture(autouse=True)
def _loops_with_loaded_bounds(monkeypatch):
    """vLLM's metadata kernels have them, and Triton 3.6 cannot interpret them with a recent numpy."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
