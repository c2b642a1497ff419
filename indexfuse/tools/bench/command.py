"""Runs suites against the installed engine, and reports."""

import functools
import importlib
import importlib.metadata
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import triton
from rich.table import Table

from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.kernels.common.launch import INTERPRETED
from indexfuse.patches.common.harness.driver import LOOPBACK
from indexfuse.tools.bench import attention, cells, groups, host, ranks, serving
from indexfuse.tools.bench.cases import (
    ATTENTION,
    DEFAULT_MODELS,
    ENGINE_SUITES,
    FAMILIES,
    HOST,
    RANKS,
    SERVING,
    SUITES,
)
from indexfuse.tools.bench.checkpoint import Comparison
from indexfuse.tools.bench.split import SplitBaseline
from indexfuse.tools.bench.timing import bytes_per_microsecond
from indexfuse.tools.models.small import find_config, has_weights
from indexfuse.tools.verify.command import choose_engine

Cell = dict[str, Any]

# For suites with a method of their own: the module of each engine's baseline, and what times a case.
_OWN_METHODS: dict[str, tuple[str, Callable[..., cells.Timing]]] = {
    HOST: ("baseline", host.measure),
    "v4": ("baseline", groups.measure),
    "qsa": ("qsa_baseline", groups.measure),
    ATTENTION: ("attention_baseline", attention.measure),
}

RANDOM, RANDOM_BF16 = "random", "random bf16"


def check_engine(wanted: str, suites: Sequence[str]) -> str:
    if not torch.cuda.is_available() or INTERPRETED:
        reason = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "there is none"
        raise ValueError(f"bench times compiled kernels on a GPU, but {reason}. verify runs without one.")
    engine = choose_engine(wanted)
    if engine == "none" and (whole := [each for each in suites if each in ENGINE_SUITES]):
        raise ValueError(f"The suite {whole[0]} needs an engine.")
    return engine


def choose_suites(suites: Sequence[str], models: Sequence[str]) -> dict[str, dict[str, IndexerSpec]]:
    """Each suite's models. With models given and no suites, the suites of their families run."""
    specs = {model: IndexerSpec.from_config(find_config(model)) for model in models}
    chosen = {}
    for suite in suites or SUITES:
        family = FAMILIES.get(suite, Family.DSA)
        families = {SERVING: [*Family], RANKS: [Family.DSA, Family.V4]}.get(suite, [family])
        members = {model: spec for model, spec in specs.items() if spec.family in families}
        if members or not models:
            # Attention is the same in both DSA models.
            defaults = DEFAULT_MODELS[family][: 1 if suite == ATTENTION else None]
            chosen[suite] = members or {name: IndexerSpec.from_config(find_config(name)) for name in defaults}
        elif suites:
            names = " and ".join(each.value for each in families)
            raise ValueError(f"The suite {suite} times {names}, and no --model is one.")
    if unused := [model for model in specs if not any(model in members for members in chosen.values())]:
        raise ValueError(f"No --suite times {unused[0]}, which is {specs[unused[0]].family.value}.")
    return chosen


def plan_comparisons(
    engine: str,
    models: Iterable[str],
    arguments: Mapping[str, Any],
    prompts: Sequence[Path],
    deterministic: bool,
) -> dict[str, Comparison]:
    """For those of the serving suite's models that have weights of their own."""
    folders = {model: folder for model in models if has_weights(folder := find_config(model))}
    if prompts and not folders:
        raise ValueError(f"--prompts needs --suite {SERVING}, and as --model a folder with safetensors.")
    return {
        model: Comparison(engine, each, arguments, prompts, deterministic) for model, each in folders.items()
    }


def run(
    engine: str,
    chosen: Mapping[str, Mapping[str, IndexerSpec]],
    engine_arguments: Mapping[str, Any],
    deterministic: bool = False,
    comparisons: Mapping[str, Comparison] = MappingProxyType({}),
    *,
    bf16: bool = False,
) -> Iterator[Cell]:
    if kernel_suites := {suite: specs for suite, specs in chosen.items() if suite not in ENGINE_SUITES}:
        yield from _run_kernels(engine, kernel_suites)
        torch.cuda.empty_cache()
    for model in chosen.get(SERVING, ()):
        if model in comparisons:
            weights, timings = "own", comparisons[model].measure()
        else:
            weights = RANDOM_BF16 if bf16 else RANDOM
            timings = serving.measure(engine, find_config(model), engine_arguments, deterministic, bf16)
        for case, mode, timing in timings:
            figures = {"mode": mode, "weights": weights, **timing._asdict()}
            yield _cell(SERVING, model, case, _name_of(engine), figures)
    for model in chosen.get(RANKS, ()):
        for case, figures in ranks.measure(engine, find_config(model), engine_arguments):
            yield _cell(RANKS, model, case, _name_of(engine), figures)


@functools.cache
def _load_baseline(engine: str, module: str) -> Any:
    if engine == "none":
        return attention.WholeRows() if module == "attention_baseline" else SplitBaseline()
    os.environ.update(LOOPBACK)
    return importlib.import_module(f"indexfuse.patches.{engine}.harness.{module}").Baseline()


def _name_of(engine: str) -> str:
    return "split path" if engine == "none" else f"{engine} {importlib.metadata.version(engine)}"


def _run_kernels(engine: str, chosen: Mapping[str, Mapping[str, IndexerSpec]]) -> Iterator[Cell]:
    bandwidth = bytes_per_microsecond()
    for suite, specs in chosen.items():
        module, measure = _OWN_METHODS.get(suite, ("baseline", cells.measure))
        baseline = _load_baseline(engine, module)
        for model, spec in specs.items():
            for case in SUITES[suite]:
                try:
                    timing = measure(spec, case, baseline, bandwidth)
                except cells.WrongResultError as error:
                    raise cells.WrongResultError(f"{suite}, {model}, {case.name}: {error}.") from error
                is_ours = case.against or (engine, suite) == ("none", ATTENTION)
                name = "indexfuse" if is_ours else _name_of(engine)
                yield _cell(suite, model, case.name, name, asdict(timing))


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


def _describe(cell: Cell) -> str:
    facts = [cell["case"], cell.get("attention")]
    if cell.get("projected"):
        facts += [f"projected, {cell['bytes_a_token'] >> 10} KiB a token"]
        facts += [cell["break_even_gb_s"] and f"no gain below {cell['break_even_gb_s']} GB/s"]
    return ", ".join(filter(None, facts))


def table(results: Sequence[Cell], engine: str) -> Table:
    baseline = "its split path" if engine == "none" else engine
    headings = (
        "suite",
        "model",
        "case",
        "stock µs",
        "ours µs",
        "ratio",
        "spread",
        "floor µs",
        "stock MiB",
        "ours MiB",
    )
    output = Table(*headings, title=f"indexfuse against {baseline}, {results[0]['gpu']}", box=None)
    for column in output.columns[3:]:
        column.justify = "right"
    for suite in dict.fromkeys(cell["suite"] for cell in results):
        members = [cell for cell in results if cell["suite"] == suite]
        for cell in members:
            times = (f"{cell['stock_us']:.1f}", f"{cell['ours_us']:.1f}", f"{ratio(cell):.2f}")
            spread = f"±{cell['spread']:.1%}" if "spread" in cell else ""
            sizes = (
                f"{cell[key]:.1f}" if key in cell else ""
                for key in ("floor_us", "stock_scratch_mib", "ours_scratch_mib")
            )
            output.add_row(suite, cell["model"], _describe(cell), *times, spread, *sizes)
        mean = statistics.geometric_mean(map(ratio, members))
        output.add_row(suite, "", "geometric mean", "", "", f"{mean:.2f}", style="bold")
    return output
