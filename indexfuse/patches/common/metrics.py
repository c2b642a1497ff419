"""The metrics that both engines export, and the patch that counts them in each worker."""

import importlib
from typing import NamedTuple

from indexfuse.hooks import Patch, PatchContext
from indexfuse.hooks.engine import Engine
from indexfuse.patches.common.conditions import require_any_family

METRICS_PATCH = "metrics"
RANK_LABELS = ("dp_rank", "pp_rank", "tp_rank")


class Metric(NamedTuple):
    name: str
    labels: tuple[str, ...]
    meaning: str

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


INFO = Metric(
    "indexfuse_info", ("version", "mode", "deterministic"), "1 for each worker that loaded the plugin."
)
STEPS = Metric(
    "indexfuse_steps_total",
    ("path", "rows"),
    "Steps, by what served the indexer, and whether the ranks split their rows.",
)
LAUNCHES = Metric("indexfuse_launches_total", ("kernel",), "Launches of our kernels, also inside graphs.")
FAULTS = Metric("indexfuse_faults_total", ("kind",), "What the kernels stepped around. Answers may be wrong.")
SLOW_ROWS = Metric("indexfuse_slow_rows_total", ("cause",), "Query rows that got the right result more slowly.")
LATE_COMPILES = Metric("indexfuse_late_compiles_total", (), "Our kernels that were compiled after warm-up.")
METRICS = {each.name: each for each in (INFO, STEPS, LAUNCHES, FAULTS, SLOW_ROWS, LATE_COMPILES)}

# A metric's name, the values of the rank's labels and then of its own, and its value.
Sample = tuple[str, tuple[str, ...], int]


def metrics_patch(engine: Engine, step: str, tested: str) -> Patch:
    def apply(context: PatchContext) -> None:
        # It stays where the indexer could not be replaced, so that an alert can see that.
        require_any_family(context.host)
        importlib.import_module(f"indexfuse.patches.{engine.name}.metrics").declare(context)

    return Patch(
        name=METRICS_PATCH,
        engine=engine.name,
        target=step,
        tested=tested,
        why="An operator should see on /metrics what serves each rank's indexer, and whether it is well.",
        until="The indexer patches go.",
        apply=apply,
        is_fix=False,
    )
