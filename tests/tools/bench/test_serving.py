import contextlib
import multiprocessing
import sys
import threading
from types import SimpleNamespace

from indexfuse.patches.common.harness.driver import Launch
from indexfuse.tools.bench import serving
from indexfuse.tools.models import small as models

MICROSECONDS_A_TOKEN, MICROSECONDS_A_STEP = 2, 100


class ToyDriver:
    """Its clock charges for prompt tokens that it has not cached, and for each step."""

    def __init__(self, launch):
        self.pace, self.cached = launch.engine_arguments["pace"], 0

    def clear_prefix_cache(self):
        self.cached = 0

    def microseconds(self, prompt, new_tokens):
        uncached, self.cached = max(len(prompt) - self.cached, 0), max(self.cached, len(prompt))
        return self.pace * (uncached * MICROSECONDS_A_TOKEN + new_tokens * MICROSECONDS_A_STEP)


def test_prefill_is_timed_without_the_prefix_cache_and_decode_without_its_prefill(monkeypatch):
    def serve_until_closed(launch, connection):
        with contextlib.suppress(EOFError):
            serving._serve("toy", launch, connection)

    @contextlib.contextmanager
    def started(engine, model, arguments, enable, deterministic):
        ours, theirs = multiprocessing.Pipe()
        launch = Launch(model, engine_arguments={"pace": 1 if enable else 3})
        threading.Thread(target=serve_until_closed, args=(launch, theirs)).start()
        with ours:
            yield ours, model

    monkeypatch.setitem(sys.modules, "indexfuse.patches.toy.harness.driver", SimpleNamespace(Driver=ToyDriver))
    monkeypatch.setattr(serving, "_started", started)
    monkeypatch.setattr(serving, "_microseconds", ToyDriver.microseconds)
    monkeypatch.setattr(models, "write_model", lambda *_: None)
    prefill, step = 32768 * MICROSECONDS_A_TOKEN + MICROSECONDS_A_STEP, MICROSECONDS_A_STEP
    assert serving.measure("toy", models.find_config("glm-5"), {}, False) == {
        "prefill of 32K": (3 * prefill, prefill),
        "decode step, 1x4K": (3 * step, step),
        "decode step, 1x32K": (3 * step, step),
    }
