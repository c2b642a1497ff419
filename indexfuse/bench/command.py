"""Runs suites against the installed engine, and reports."""

import importlib
import importlib.metadata
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
import triton
from rich.table import Table

from indexfuse.bench import cells, serving
from indexfuse.bench.cases import SERVING, SUITES
from indexfuse.bench.split import SplitBaseline
from indexfuse.bench.timing import bytes_per_microsecond
from indexfuse.indexer.spec import IndexerSpec, dsa_spec
from indexfuse.kernels.launch import INTERPRETED
from indexfuse.patches.baseline import Baseline
from indexfuse.patches.harness import LOOPBACK
from indexfuse.verify.command import choose_engine
from indexfuse.verify.models import find_config

Cell = dict[str, Any]


def check_engine(wanted: str, suites: Sequence[str]) -> str:
    if not torch.cuda.is_available() or INTERPRETED:
        reason = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "there is none"
        raise ValueError(f"bench times compiled kernels on a GPU, but {reason}. verify runs without one.")
    engine = choose_engine(wanted)
    if engine == "none" and SERVING in suites:
        raise ValueError(f"The suite {SERVING} needs an engine.")
    return engine


def run(
    engine: str, suites: Sequence[str], models: Sequence[str], engine_arguments: Mapping[str, Any]
) -> Iterator[Cell]:
    specs = {model: dsa_spec(find_config(model)) for model in models}
    if kernel_suites := [suite for suite in suites if suite != SERVING]:
        yield from _run_kernels(_load_baseline(engine), kernel_suites, specs)
        torch.cuda.empty_cache()
    if SERVING in suites:
        yield from _run_serving(engine, models, engine_arguments)


def _load_baseline(engine: str) -> Baseline:
    if engine == "none":
        return SplitBaseline()
    os.environ.update(LOOPBACK)
    baseline: Baseline = importlib.import_module(f"indexfuse.patches.{engine}.baseline").Baseline()
    return baseline


def _run_kernels(baseline: Baseline, suites: Sequence[str], specs: Mapping[str, IndexerSpec]) -> Iterator[Cell]:
    bandwidth = bytes_per_microsecond()
    for suite in suites:
        for model, spec in specs.items():
            for case in SUITES[suite]:
                try:
                    timing = cells.measure(spec, case, baseline, bandwidth)
                except cells.WrongResultError as error:
                    raise cells.WrongResultError(f"{suite}, {model}, {case.name}: {error}.") from error
                yield _cell(
                    suite, model, case.name, "indexfuse" if case.against else baseline.name, asdict(timing)
                )


def _run_serving(engine: str, models: Sequence[str], engine_arguments: Mapping[str, Any]) -> Iterator[Cell]:
    baseline = f"{engine} {importlib.metadata.version(engine)}"
    for model in models:
        for case, (stock, ours) in serving.measure(engine, find_config(model), engine_arguments).items():
            yield _cell(
                SERVING, model, case, baseline, {"stock_us": round(stock, 1), "ours_us": round(ours, 1)}
            )


def _cell(suite: str, model: str, case: str, baseline: str, figures: Mapping[str, Any]) -> Cell:
    names = {
        "suite": suite,
        "model": model,
        "case": case,
        "baseline": baseline,
        "gpu": torch.cuda.get_device_name(),
    }
    return {**names, **figures, "torch": torch.__version__, "triton": triton.__version__}


def ratio(cell: Cell) -> float:
    return float(cell["stock_us"] / cell["ours_us"])


def table(results: Sequence[Cell], engine: str) -> Table:
    baseline = "its split path" if engine == "none" else engine
    headings = ("suite", "model", "case", "stock µs", "ours µs", "ratio", "floor µs", "stock MiB", "ours MiB")
    output = Table(*headings, title=f"indexfuse against {baseline}, {results[0]['gpu']}", box=None)
    for column in output.columns[3:]:
        column.justify = "right"
    for suite in dict.fromkeys(cell["suite"] for cell in results):
        members = [cell for cell in results if cell["suite"] == suite]
        for cell in members:
            times = (f"{cell['stock_us']:.1f}", f"{cell['ours_us']:.1f}", f"{ratio(cell):.2f}")
            sizes = (
                f"{cell[key]:.1f}" if key in cell else ""
                for key in ("floor_us", "stock_scratch_mib", "ours_scratch_mib")
            )
            output.add_row(suite, cell["model"], cell["case"], *times, *sizes)
        mean = statistics.geometric_mean(map(ratio, members))
        output.add_row(suite, "", "geometric mean", "", "", f"{mean:.2f}", style="bold")
    return output
