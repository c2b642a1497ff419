"""The functions that the engines call, in every process, when they load their plugins."""

import functools
import os
import pkgutil

from indexfuse.patches import ENGINES
from indexfuse.plugin.startup import Startup

# Set by verify for the engines that it starts. It names a function from `Startup` to a patch that only watches.
OBSERVER_VARIABLE = "_INDEXFUSE_OBSERVER"


@functools.cache
def startup_of(engine: str) -> Startup:
    startup = Startup(ENGINES[engine], os.environ)
    startup.register()
    if observer := os.environ.get(OBSERVER_VARIABLE):
        startup.observers.append(pkgutil.resolve_name(observer)(startup))
    return startup


def register_sglang() -> None:
    startup_of("sglang")


def register_vllm() -> None:
    startup_of("vllm")
