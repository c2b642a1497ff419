import json
import re

import pytest

from tests.kernels.offline import TARGETS
from tests.support import ROOT, run_python

WORKSPACE_BYTES = 8192


def declared_kernels():
    sources = "".join(path.read_text() for path in (ROOT / "indexfuse/kernels").glob("*.py"))
    return set(re.findall(r"^def (_\w+_kernel)\(", sources, flags=re.MULTILINE))


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_once_and_fits_in_shared_memory(target):
    report = json.loads(run_python("-m", "tests.kernels.offline", target, TRITON_INTERPRET=None).stdout)
    assert {name for name, _ in report["shared"]} == declared_kernels()
    assert max(size for _, size in report["shared"]) + WORKSPACE_BYTES <= TARGETS[target][1]
    assert report["compiled_after_warm_up"] == 0
