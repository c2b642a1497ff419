"""Each engine's cases run in a process of their own: two engines cannot share one."""

import importlib.util

import pytest

from tests.support import run_python


@pytest.mark.parametrize(
    ("engine", "subjects"),
    [
        ("sglang", "dsa invariant portable"),
        ("sglang", "grouped gather_clamp offset_width"),
        ("vllm", "dsa invariant portable"),
        ("vllm", "grouped"),
        ("vllm", "capture"),
    ],
)
def test_against_the_real_wheel(engine, subjects):
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"{engine} is not installed")
    cases = [f"tests/patches/{engine}/{subject}_cases.py" for subject in subjects.split()]
    variables = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", *cases, **variables).stdout
