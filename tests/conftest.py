import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _fixed_seed_and_clean_switches(monkeypatch):
    torch.manual_seed(0)
    for name in list(os.environ):
        if name.startswith("INDEXFUSE_") or name.endswith("DISABLE_DSA_INDEXER_FUSION"):
            monkeypatch.delenv(name)
