"""The functions that the engines call, in every process, when they load their plugins."""

import functools
import os

from indexfuse.patches import ENGINES
from indexfuse.plugin.startup import Startup
from indexfuse.tools.verify import PROBE_VARIABLE


@functools.cache
def startup_of(engine: str) -> Startup:
    startup = Startup(ENGINES[engine], os.environ)
    startup.register()
    if folder := os.environ.get(PROBE_VARIABLE):
        from indexfuse.tools.verify.inspector import probe_patch

        startup.observers.append(probe_patch(engine, folder, startup.patcher.outcomes))
    return startup


def register_sglang() -> None:
    startup_of("sglang")


def register_vllm() -> None:
    startup_of("vllm")
