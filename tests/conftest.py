import importlib
import os
import sys
import textwrap
import uuid

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Only now: Triton reads the variable when it is imported.
    from tests.interpreter import skip_idle_work

    skip_idle_work()

# Tests run one to a core, where more threads would only spin. Child processes inherit the variable.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

ENGINES = ("sglang", "vllm")


def pytest_addoption(parser):
    parser.addoption(
        "--in-process", choices=ENGINES, help="run this engine's tests in pytest's own process, not in a child"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _usual_rope_table():
    """A table lives only while it is held, and building this one takes longer than most tests."""
    from indexfuse import IndexerSpec
    from tests.indexer.support import SMALL
    from tests.support import DEVICE

    return IndexerSpec.from_config(SMALL).cos_sin(DEVICE)


@pytest.fixture(autouse=True)
def _fixed_seed_and_clean_switches(monkeypatch):
    torch.manual_seed(0)
    for name in list(os.environ):
        if name.startswith("INDEXFUSE_") or name.endswith("DISABLE_DSA_INDEXER_FUSION"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _no_plans_or_scratch_from_other_tests():
    """Both outlive what a test has patched."""
    if scratch := sys.modules.get("indexfuse.kernels.common.scratch"):
        scratch._held.clear()
    if plans := sys.modules.get("indexfuse.kernels.common.plans"):
        plans.known_plans.clear()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into a folder on `sys.path`. What was imported from there is forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)

    def write_file(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    imported_before = set(sys.modules)
    yield write_file
    written = {path.stem for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules.keys() - imported_before if name.partition(".")[0] in written]:
        del sys.modules[name]


@pytest.fixture
def unique_name():
    """Import hooks outlive a test, so no two tests may share a module's name."""
    return f"toy_{uuid.uuid4().hex}"


@pytest.fixture
def install(write):
    """Makes a distribution visible to `importlib.metadata`, with an extension if `source` is given."""

    def install_distribution(name, source=None):
        write(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        if source is not None:
            write(f"{name}-1.0.dist-info/entry_points.txt", f"[indexfuse]\n{name} = {name}\n")
            write(f"{name}.py", source)

    return install_distribution
