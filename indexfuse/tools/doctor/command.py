"""Collects the findings, and prints them."""

import contextlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from indexfuse.plugin.report import Report
from indexfuse.settings import Settings, SettingsError
from indexfuse.tools.doctor.preview import Answer
from indexfuse.tools.doctor.question import find_model, launch_module, read_arch, read_command, write_stand_in
from indexfuse.tools.models.small import find_config

TIMEOUT_SECONDS = 300
# One model of each family.
FAMILY_MODELS = ("deepseek-v3.2", "deepseek-v4", "qwen-qsa")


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
    with_command: bool = False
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


def run_preview(
    engine: str, launches: Sequence[Sequence[str]], arch: int | None, environment: Mapping[str, str]
) -> list[Answer]:
    variables = {**environment, **LOOPBACK, "HF_HUB_OFFLINE": environment.get("HF_HUB_OFFLINE", "0")}
    if arch:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
        question, answer = Path(folder, "doctor.json"), Path(folder, "doctor.answer")
        question.write_text(json.dumps([engine, arch, launches]))
        command = [sys.executable, "-m", "indexfuse.tools.doctor.preview", str(question)]
        try:
            process = subprocess.run(
                command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS,
                check=False,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return [Answer(error=f"it did not answer within {TIMEOUT_SECONDS} s")] * len(launches)
        if not answer.exists():
            return [Answer(error=_last_error(process.stderr) or f"exit status {process.returncode}")] * len(
                launches
            )
        return [Answer.from_json(each) for each in json.loads(answer.read_text())]


def _is_needed(outcome: Outcome) -> bool:
    return outcome.state is not State.NOT_NEEDED


def merged(reports: Iterable[Report]) -> list[Outcome]:
    """Each patch's outcome for the first model that needs it."""
    by_patch = zip(*(report.outcomes for report in reports), strict=True)
    return [next(filter(_is_needed, outcomes), outcomes[0]) for outcomes in by_patch]


@contextlib.contextmanager
def default_launches(engine: str, sources: Iterable[Path]) -> Iterator[list[list[str]]]:
    with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
        stand_ins = {Path(folder, str(number)): source for number, source in enumerate(sources)}
        for stand_in, source in stand_ins.items():
            write_stand_in(source, stand_in, engine)
        yield [launch_module(engine).default_arguments(each) for each in stand_ins]


def _judge(findings: EngineFindings, answers: Mapping[str, Answer], *, for_one_model: bool) -> Iterator[str]:
    """`answers` are by what was asked."""
    for asked, answer in answers.items():
        if answer.error:
            yield f"{findings.name} stopped before it would load a model, with {asked}: {answer.error}"
        if answer.refusal:
            yield f"{findings.name} would not start with {asked}: {answer.refusal}"
    reports = [answer.report for answer in answers.values() if answer.report]
    outcomes = merged(reports)
    needed = {each.patch for each in outcomes if _is_needed(each)}
    known = collect_patches(plugin_manager(patches), findings.name)
    findings.hazards = {patch.name: patch.why for patch in known if patch.is_fix and patch.name in needed}
    findings.patches = [each.to_json() for each in outcomes]
    if not any(answer.refusal for answer in answers.values()):
        failed = (each for each in outcomes if each.state is State.FAILED)
        yield from (f"{each.patch} could not apply in {findings.name}: {each.detail}." for each in failed)
    if for_one_model and outcomes:
        if (indexer := reports[0].indexer) is None:
            yield "This model runs stock: it has no sparse-attention indexer that indexfuse knows."
            return
        findings.model = f"{'replaced' if indexer.state is State.APPLIED else 'stock'} ({indexer.detail})"
        if indexer.state is State.LEFT_OUT:
            yield f"INDEXFUSE_SKIP leaves {indexer.patch} out, so this model runs stock."


def _early_problems(
    findings: Findings, config: Mapping[str, Any] | None, environment: Mapping[str, str]
) -> Iterator[str]:
    """These spare the engines' slow imports."""
    try:
        settings = Settings.from_environment(environment)
        check_skipped_names(settings, plugin_manager(patches), patches.ENGINES)
        findings.enabled = settings.enable
        if config is not None:
            check_model(config)
    except SettingsError as error:
        yield str(error)
    except Unsupported as error:
        yield f"This model runs stock: {error}."
    if findings.gpu is None:
        yield "There is no GPU here. To ask about another machine's, add --gpu sm90, for example."


def examine(model: str | None, gpu: str | None = None, words: Sequence[str] = ()) -> Findings:
    """A question that cannot be read raises at once."""
    command, arch = read_command(words) if words else None, None if gpu is None else read_arch(gpu)
    if command and model:
        raise ValueError("The command names its own model. Drop --model.")
    sources = {model: find_model(model)} if model else {name: find_config(name) for name in FAMILY_MODELS}
    config = read_config(sources[model]) if model else None
    environment = {**os.environ, **(command.variables if command else {})}
    findings = Findings(
        versions={
            "indexfuse": indexfuse.__version__,
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        },
        gpu=f"sm{arch}, simulated"
        if arch
        else torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else None,
        with_command=command is not None,
    )
    findings.problems += _early_problems(findings, config, environment)
    can_preview, wanted = not findings.problems, [command.engine] if command else [*patches.ENGINES]
    for name in wanted:
        try:
            findings.engines.append(engine := EngineFindings(name, importlib.metadata.version(name)))
        except importlib.metadata.PackageNotFoundError:
            continue
        findings.problems += (shut_out := [*_why_not_loaded(patches.ENGINES[name], environment)])
        if shut_out or not can_preview:
            continue
        if command:
            (answer,) = run_preview(name, [command.arguments], arch, environment)
            findings.enabled, answers = answer.enabled, {"this command": answer}
        else:
            with default_launches(name, sources.values()) as launches:
                answers = dict(zip(sources, run_preview(name, launches, arch, environment), strict=True))
        findings.problems += _judge(engine, answers, for_one_model=bool(command or model))
    if not findings.engines:
        absent = f"{wanted[0]} is not" if command else f"Neither {' nor '.join(wanted)} is"
        findings.problems.append(f"{absent} installed in this environment.")
    return findings


def show(findings: Findings, console: Console) -> None:
    asked = "this command" if findings.with_command else "default arguments"
    condition = "" if findings.enabled else ", if the plugin were on"

    def say(text: str) -> None:
        console.print(text, markup=False, highlight=False)

    say(
        ", ".join(
            [*(f"{name} {version}" for name, version in findings.versions.items()), findings.gpu or "no GPU"]
        )
    )
    for engine in findings.engines:
        say(f"\n{engine.name} {engine.version}, with {asked}{condition if engine.patches else ''}")
        table = Table(show_header=False, box=None)
        for each in engine.patches:
            state = "would apply" if each["state"] == State.APPLIED.value else each["state"]
            table.add_row(each["patch"], state + ", untested" * each["untested"], escape(each["detail"]))
        console.print(table)
        if engine.model:
            say(f"This model's indexer: {engine.model}")
        applied = {each["patch"] for each in engine.patches if each["state"] == State.APPLIED.value}
        for patch, hazard in engine.hazards.items():
            fate = f"{patch} removes" if patch in applied else f"remains without {patch}"
            say(f"A fault of stock's that {fate}: {hazard}")
    say("")
    for problem in findings.problems:
        say(f"PROBLEM: {problem}")
    if not findings.problems:
        say("OK" if findings.enabled else "OK. Turn the plugin on with INDEXFUSE_ENABLE=1 or --indexfuse.")
