# ruff: noqa: F811

import pytest

from tests.patches.vllm.support import start  # noqa: F401

# isort: split
from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc
from vllm.v1.executor.multiproc_executor import WorkerProc

from indexfuse.plugin.entry import startup_of
from indexfuse.tools.bench.serving import report_patch
from tests.patches.stack_support import skip_unless_python_thrashes, thrashes

LOOPS = {WorkerProc: "worker_busy_loop", EngineCoreProc: "run_busy_loop", DPEngineCoreProc: "run_busy_loop"}


@pytest.mark.parametrize(
    ("enable", "is_timed", "has_room"), [("1", False, True), ("0", False, False), ("0", True, True)]
)
def test_loops_have_room_with_the_plugin_and_in_the_benchmarks_stock(
    start, monkeypatch, enable, is_timed, has_room
):
    skip_unless_python_thrashes()
    for owner, name in LOOPS.items():
        monkeypatch.setattr(owner, name, thrashes)
    monkeypatch.setenv("INDEXFUSE_ENABLE", enable)
    monkeypatch.setattr(startup_of("vllm"), "observers", [report_patch(startup_of("vllm"))] * is_timed)
    start()
    assert {getattr(owner, name)(None) for owner, name in LOOPS.items()} == {not has_room}
