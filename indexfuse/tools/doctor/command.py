"""Collects the findings, and prints them."""

import difflib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

import torch
import triton
from rich.console import Console
from rich.markup import escape
from rich.table import Table

import indexfuse
from indexfuse import patches
from indexfuse.hooks import Unsupported
from indexfuse.hooks.engine import Engine
from indexfuse.hooks.patcher import State
from indexfuse.hooks.specs import check_skipped_names, plugin_manager
from indexfuse.indexer.config import read_config
from indexfuse.patches.common.conditions import check_model
from indexfuse.patches.common.harness.driver import LOOPBACK
from indexfuse.settings import PREFIX, SPLIT_VARIABLE, Settings, SettingsError
from indexfuse.tools.doctor.preview import FAMILY_MODELS, Preview
from indexfuse.tools.models.small import find_config

TIMEOUT_SECONDS = 300
_VARIABLES = [
    SPLIT_VARIABLE,
    *(PREFIX + each.name.upper() for each in fields(Settings) if each.name != "split"),
]


@dataclass
class EngineReport:
    name: str
    version: str
    patches: list[Preview] = field(default_factory=list)
    # By the patch that removes each.
    hazards: dict[str, str] = field(default_factory=dict)
    # What happens to the given model's indexer.
    model: str | None = None


@dataclass
class Report:
    versions: dict[str, str]
    gpu: str | None
    enabled: bool = False
    engines: list[EngineReport] = field(default_factory=list)
    # The plugin would work if there are none.
    problems: list[str] = field(default_factory=list)


def _near_misses(environment: Mapping[str, str]) -> Iterator[str]:
    """Names that lack our exact prefix, and that the plugin therefore never sees."""
    for name in environment:
        is_read = name.startswith(PREFIX) or name.removeprefix("SGLANG_") == SPLIT_VARIABLE
        if not is_read and (close := difflib.get_close_matches(name.upper(), _VARIABLES, n=1, cutoff=0.85)):
            yield f"{name} is not a setting. Did you mean {close[0]}?"


def _why_not_loaded(engine: Engine, environment: Mapping[str, str]) -> Iterator[str]:
    if "indexfuse" not in importlib.metadata.entry_points(group=engine.plugin_group).names:
        yield f"indexfuse is not installed as a package, so {engine.name} cannot find it. Install it with pip."
    listed = environment.get(engine.allow_list)
    if listed is not None and (listed.strip() or engine.empty_list_allows_none):
        # vLLM keeps the spaces around a name.
        names = (
            listed.split(",") if engine.empty_list_allows_none else [name.strip() for name in listed.split(",")]
        )
        if "indexfuse" not in names:
            yield f"{engine.allow_list} is {listed!r}, which shuts the plugin out. Add indexfuse to it."


def _last_error(stderr: bytes) -> str:
    """With the line after it, if that is indented: pydantic puts the cause there."""
    text = stderr.decode(errors="replace").strip()
    errors = re.findall(r"^\S*Error.*(?:\n +\S.*)?", text, flags=re.MULTILINE)
    return " ".join((errors or text.splitlines() or [""])[-1].split())


def run_preview(engine: str, models: Sequence[str]) -> dict[str, list[Preview]]:
    with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "indexfuse.tools.doctor.preview", str(result), engine, *models]
        variables = {**os.environ, **LOOPBACK, "INDEXFUSE_ENABLE": "0"}
        try:
            process = subprocess.run(
                command, env=variables, capture_output=True, timeout=TIMEOUT_SECONDS, check=False
            )
        except subprocess.TimeoutExpired as error:
            raise RuntimeError(f"it did not answer within {TIMEOUT_SECONDS} s") from error
        if not result.exists():
            raise RuntimeError(_last_error(process.stderr) or f"exit status {process.returncode}")
        previews: dict[str, list[Preview]] = json.loads(result.read_text())
        return previews


def _is_needed(preview: Preview) -> bool:
    return bool(preview["state"] != State.NOT_NEEDED.value)


def merged(previews: Mapping[str, list[Preview]]) -> list[Preview]:
    """Each patch's outcome for the first model that needs it."""
    return [
        next(filter(_is_needed, outcomes), outcomes[0]) for outcomes in zip(*previews.values(), strict=True)
    ]


def _examine_engine(report: EngineReport, model: str | None) -> Iterator[str]:
    try:
        previews = run_preview(report.name, [*dict.fromkeys([*FAMILY_MODELS, *filter(None, [model])])])
    except RuntimeError as error:
        yield f"{report.name} could not be examined: {error}"
        return
    report.hazards = {
        each["patch"]: each["hazard"] for each in merged(previews) if _is_needed(each) and each["hazard"]
    }
    shown = previews[model] if model else merged(previews)
    report.patches = [{key: value for key, value in each.items() if key != "hazard"} for each in shown]
    yield from (
        f"{each['patch']} could not apply in {report.name}: {each['detail']}."
        for each in shown
        if each["state"] == State.FAILED.value
    )
    if model:
        indexer = next(each for each in shown if each["patch"].endswith("-indexer") and _is_needed(each))
        replaced = indexer["state"] == State.APPLIED.value
        report.model = ("replaced" if replaced else "stock") + (
            f" ({indexer['detail']})" if indexer["detail"] else ""
        )
        if indexer["state"] == State.LEFT_OUT.value:
            yield f"INDEXFUSE_SKIP leaves {indexer['patch']} out, so this model runs stock."


def examine(model: str | None) -> Report:
    """A config that cannot be read raises at once. Bad settings and models spare the engines' slow imports."""
    config = None if model is None else read_config(find_config(model))
    report = Report(
        versions={
            "indexfuse": indexfuse.__version__,
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        },
        gpu=torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    )
    try:
        settings = Settings.from_environment(os.environ)
        check_skipped_names(settings, plugin_manager(patches), patches.ENGINES)
        report.enabled = settings.enable
        if config is not None:
            check_model(config)
    except SettingsError as error:
        report.problems.append(str(error))
    except Unsupported as error:
        report.problems.append(f"This model runs stock: {error}.")
    can_preview = not report.problems
    report.problems += _near_misses(os.environ)
    for engine in patches.ENGINES.values():
        try:
            report.engines.append(EngineReport(engine.name, importlib.metadata.version(engine.name)))
        except importlib.metadata.PackageNotFoundError:
            continue
        report.problems += _why_not_loaded(engine, os.environ)
        if can_preview:
            report.problems += _examine_engine(report.engines[-1], model)
    if not report.engines:
        report.problems.append(f"Neither {' nor '.join(patches.ENGINES)} is installed in this environment.")
    return report


def show(report: Report, console: Console) -> None:
    def say(text: str) -> None:
        console.print(text, markup=False, highlight=False)

    say(
        ", ".join([*(f"{name} {version}" for name, version in report.versions.items()), report.gpu or "no GPU"])
    )
    for engine in report.engines:
        say(f"\n{engine.name} {engine.version}, with default arguments")
        table = Table(show_header=False, box=None)
        for each in engine.patches:
            state = "would apply" if each["state"] == State.APPLIED.value else each["state"]
            table.add_row(each["patch"], state + ", untested" * each["untested"], escape(each["detail"]))
        console.print(table)
        if engine.model:
            say(f"This model's indexer: {engine.model}")
        for patch, hazard in engine.hazards.items():
            say(f"Known hazard, for {patch}: {hazard}")
    say("")
    for problem in report.problems:
        say(f"PROBLEM: {problem}")
    if not report.problems:
        say("OK" if report.enabled else "OK. Turn the plugin on with INDEXFUSE_ENABLE=1 or --indexfuse.")
