"""Load the plugin in SGLang's Ray actors, which load none by themselves and inherit no variables."""

import importlib.metadata
import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from indexfuse.hooks import Call, Moment, NotNeeded, Patch, PatchContext
from indexfuse.hooks.seams import resolve
from indexfuse.patches.sglang.engine import ENGINE, TESTED
from indexfuse.patches.sglang.targets import RAY_ACTOR, RAY_MODULE
from indexfuse.settings import SPLIT_VARIABLES, VARIABLES

# SGLang's deterministic mode sets these in the launcher, for workers that inherit them.
_DETERMINISTIC_VARIABLES = (
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE",
    "SGLANG_FLASHINFER_MOE_FUSED_FINALIZE",
    "NCCL_ALGO",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MAX_NCHANNELS",
)


def _arrive(variables: Mapping[str, str], server_args: Any) -> Any:
    for name, value in variables.items():
        if os.environ.get(name, value) != value:
            logging.getLogger(ENGINE.logger).warning(
                "indexfuse: %s differs from the launcher's, which holds.", name
            )
    os.environ.update(variables)
    (plugin,) = importlib.metadata.entry_points(group=ENGINE.plugin_group, name="indexfuse")
    plugin.load()()
    return server_args


@dataclass
class _WithPlugin:
    """Ray unpickles an actor's arguments in its process, before it runs. A node that lacks us fails there."""

    server_args: Any

    def __reduce__(self) -> tuple[Any, ...]:
        from sglang.srt.environ import envs

        names = [*VARIABLES.values(), *SPLIT_VARIABLES]
        if envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get():
            names += _DETERMINISTIC_VARIABLES
        return _arrive, ({name: os.environ[name] for name in names if name in os.environ}, self.server_args)


def _apply(context: PatchContext) -> None:
    if RAY_MODULE not in sys.modules:
        raise NotNeeded("Ray is not in use")

    @context.wrap(RAY_ACTOR)
    def bring_the_plugin(call: Call, server_args: Any) -> Any:
        return call(server_args=_WithPlugin(server_args))


def reaches_every_worker(server_args: Any) -> bool:
    """Resolving the target imports its module, which applies this patch unless it is left out."""
    return not (server_args.use_ray or RAY_MODULE in sys.modules) or hasattr(resolve(RAY_ACTOR), "__wrapped__")


PATCH = Patch(
    name="ray-actors",
    engine="sglang",
    target=RAY_ACTOR,
    tested=TESTED,
    why="With --use-ray, the schedulers load no plugin, and would serve stock in silence.",
    until="SGLang's actors load plugins.",
    apply=_apply,
    moment=Moment.IMPORT,
    is_fix=False,
)
