"""Runs suites against the installed engine, and reports."""

import importlib
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
import triton
from rich.table import Table

from indexfuse.bench import cells
from indexfuse.bench.cases import SUITES
from indexfuse.bench.split import SplitBaseline
from indexfuse.bench.timing import bytes_per_microsecond
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.launch import INTERPRETED
from indexfuse.patches.baseline import Baseline
from indexfuse.patches.harness import LOOPBACK
from indexfuse.verify.command import choose_engine
from indexfuse.verify.models import find_config

Cell = dict[str, Any]


def load_baseline(engine: str) -> Baseline:
    if not torch.cuda.is_available() or INTERPRETED:
        reason = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "there is none"
        raise ValueError(f"bench times compiled kernels on a GPU, but {reason}. verify runs without one.")
    if (engine := choose_engine(engine)) == "none":
        return SplitBaseline()
    os.environ.update(LOOPBACK)
    baseline: Baseline = importlib.import_module(f"indexfuse.patches.{engine}.baseline").Baseline()
    return baseline


def run_suites(baseline: Baseline, suites: Sequence[str], models: Sequence[str]) -> Iterator[Cell]:
    specs = {model: IndexerSpec.from_config(find_config(model)) for model in models}
    bandwidth = bytes_per_microsecond()
    for suite in suites:
        for model, spec in specs.items():
            for case in SUITES[suite]:
                try:
                    timing = cells.measure(spec, case, baseline, bandwidth)
                except cells.WrongResultError as error:
                    raise cells.WrongResultError(f"{suite}, {model}, {case.name}: {error}.") from error
                yield {
                    "suite": suite,
                    "model": model,
                    "case": case.name,
                    "baseline": "indexfuse" if case.against else baseline.name,
                    "gpu": torch.cuda.get_device_name(),
                    **asdict(timing),
                    "torch": torch.__version__,
                    "triton": triton.__version__,
                }


def ratio(cell: Cell) -> float:
    return float(cell["stock_us"] / cell["ours_us"])


def table(results: Sequence[Cell], baseline: str) -> Table:
    headings = ("suite", "model", "case", "stock µs", "ours µs", "ratio", "floor µs", "stock MiB", "ours MiB")
    output = Table(*headings, title=f"indexfuse against {baseline}, {results[0]['gpu']}", box=None)
    for column in output.columns[3:]:
        column.justify = "right"
    for suite in dict.fromkeys(cell["suite"] for cell in results):
        members = [cell for cell in results if cell["suite"] == suite]
        for cell in members:
            times = (f"{cell['stock_us']:.1f}", f"{cell['ours_us']:.1f}", f"{ratio(cell):.2f}")
            sizes = (f"{cell[key]:.1f}" for key in ("floor_us", "stock_scratch_mib", "ours_scratch_mib"))
            output.add_row(suite, cell["model"], cell["case"], *times, *sizes)
        mean = statistics.geometric_mean(map(ratio, members))
        output.add_row(suite, "", "geometric mean", "", "", f"{mean:.2f}", style="bold")
    return output
