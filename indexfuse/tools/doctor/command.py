"""Collects the findings, and prints them."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.markup import escape
from rich.table import Table

import indexfuse
from indexfuse import patches
from indexfuse.hooks import Unsupported
from indexfuse.hooks.engine import Engine
from indexfuse.hooks.patcher import Outcome, State
from indexfuse.hooks.specs import check_skipped_names, collect_patches, plugin_manager
from indexfuse.indexer.config import read_config
from indexfuse.patches.common.conditions import check_model
from indexfuse.patches.common.harness.driver import LOOPBACK
from indexfuse.patches.common.indexer_patch import INDEXER_PATCHES
from indexfuse.plugin.report import Report
from indexfuse.settings import Settings, SettingsError
from indexfuse.tools.doctor.preview import FAMILY_MODELS
from indexfuse.tools.models.small import find_config

TIMEOUT_SECONDS = 300


@dataclass
class EngineFindings:
    name: str
    version: str
    patches: list[dict[str, Any]] = field(default_factory=list)
    # By the patch that removes each.
    hazards: dict[str, str] = field(default_factory=dict)
    # What happens to the given model's indexer.
    model: str | None = None


@dataclass
class Findings:
    versions: dict[str, str]
    gpu: str | None
    enabled: bool = False
    engines: list[EngineFindings] = field(default_factory=list)
    # The plugin would work if there are none.
    problems: list[str] = field(default_factory=list)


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


def run_preview(engine: str, models: Sequence[str]) -> dict[str, Report]:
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
        return {model: Report.from_json(each) for model, each in json.loads(result.read_text()).items()}


def _is_needed(outcome: Outcome) -> bool:
    return outcome.state is not State.NOT_NEEDED


def merged(reports: Mapping[str, Report]) -> list[Outcome]:
    """Each patch's outcome for the first model that needs it."""
    by_patch = zip(*(report.outcomes for report in reports.values()), strict=True)
    return [next(filter(_is_needed, outcomes), outcomes[0]) for outcomes in by_patch]


def _examine_engine(findings: EngineFindings, model: str | None) -> Iterator[str]:
    try:
        reports = run_preview(findings.name, [*dict.fromkeys([*FAMILY_MODELS, *filter(None, [model])])])
    except RuntimeError as error:
        yield f"{findings.name} could not be examined: {error}"
        return
    needed = {each.patch for each in merged(reports) if _is_needed(each)}
    known = collect_patches(plugin_manager(patches), findings.name)
    findings.hazards = {patch.name: patch.why for patch in known if patch.is_fix and patch.name in needed}
    shown = reports[model].outcomes if model else merged(reports)
    findings.patches = [each.to_json() for each in shown]
    yield from (
        f"{each.patch} could not apply in {findings.name}: {each.detail}."
        for each in shown
        if each.state is State.FAILED
    )
    if model:
        name = INDEXER_PATCHES[check_model(read_config(find_config(model))).family]
        (indexer,) = (each for each in shown if each.patch == name)
        findings.model = f"{'replaced' if indexer.state is State.APPLIED else 'stock'} ({indexer.detail})"
        if indexer.state is State.LEFT_OUT:
            yield f"INDEXFUSE_SKIP leaves {name} out, so this model runs stock."


def examine(model: str | None) -> Findings:
    """A config that cannot be read raises at once. Bad settings and models spare the engines' slow imports."""
    config = None if model is None else read_config(find_config(model))
    findings = Findings(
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
        findings.enabled = settings.enable
        if config is not None:
            check_model(config)
    except SettingsError as error:
        findings.problems.append(str(error))
    except Unsupported as error:
        findings.problems.append(f"This model runs stock: {error}.")
    can_preview = not findings.problems
    for engine in patches.ENGINES.values():
        try:
            findings.engines.append(EngineFindings(engine.name, importlib.metadata.version(engine.name)))
        except importlib.metadata.PackageNotFoundError:
            continue
        findings.problems += _why_not_loaded(engine, os.environ)
        if can_preview:
            findings.problems += _examine_engine(findings.engines[-1], model)
    if not findings.engines:
        findings.problems.append(f"Neither {' nor '.join(patches.ENGINES)} is installed in this environment.")
    return findings


def show(findings: Findings, console: Console) -> None:
    def say(text: str) -> None:
        console.print(text, markup=False, highlight=False)

    say(
        ", ".join(
            [*(f"{name} {version}" for name, version in findings.versions.items()), findings.gpu or "no GPU"]
        )
    )
    for engine in findings.engines:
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
    for problem in findings.problems:
        say(f"PROBLEM: {problem}")
    if not findings.problems:
        say("OK" if findings.enabled else "OK. Turn the plugin on with INDEXFUSE_ENABLE=1 or --indexfuse.")
