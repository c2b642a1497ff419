# ruff: noqa: F811

from tests.patches.sglang.support import start  # noqa: F401

# isort: split
from sglang.srt.managers.scheduler import Scheduler

from tests.patches.stack_support import skip_unless_python_thrashes, thrashes


def test_no_call_in_the_schedulers_loop_maps_memory(start, monkeypatch):
    skip_unless_python_thrashes()
    monkeypatch.setattr(Scheduler, "run_event_loop", thrashes)
    start()
    assert Scheduler.run_event_loop(None) is False
