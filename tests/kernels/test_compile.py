import json
import re

import pytest

from indexfuse.kernels.select.workspace import CELLS
from tests.kernels.offline import TARGETS
from tests.support import ROOT, run_python

# Triton asks for more than this only when its own buffers need it.
DEFAULT_SHARED_BYTES = 48 << 10
HOPPER_ONLY = {"_project_kernel", "_score_bundles_kernel", "_hopper_attention_kernel"}


def declared_kernels():
    sources = "".join(path.read_text() for path in (ROOT / "indexfuse/kernels").rglob("*.py"))
    return set(re.findall(r"^def (_\w+_kernel)\(", sources, flags=re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_once_and_fits_in_shared_memory(target):
    report = json.loads(run_python("-m", "tests.kernels.offline", target, TRITON_INTERPRET=None).stdout)
    assert {name for name, *_ in report["shared"]} == declared_kernels() - (
        set() if target == "sm90" else HOPPER_ONLY
    )
    for _, size, has_workspace in report["shared"]:
        ours = (4 * CELLS.value + 1024) * has_workspace
        assert size + ours <= (TARGETS[target][1] if size > DEFAULT_SHARED_BYTES else DEFAULT_SHARED_BYTES)
    assert "_select_kernel" in report["served"] or "_select_packed_kernel" in report["served"]
    assert report["compiled_after_warm_up"] == []
