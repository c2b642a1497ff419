"""Each engine's cases run in a process of their own: two engines cannot share one."""

import importlib.util

import pytest

from tests.support import run_python


@pytest.mark.parametrize(
    ("engine", "subject"), [("sglang", "sglang"), ("sglang", "qsa"), ("vllm", "vllm"), ("vllm", "capture")]
)
def test_against_the_real_wheel(engine, subject):
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"{engine} is not installed")
    cases = f"tests/engines/{subject}_cases.py"
    variables = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases, **variables).stdout
