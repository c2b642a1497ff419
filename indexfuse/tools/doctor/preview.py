"""What a worker would decide for a command line. Engines cannot share a process, so `python -m` this module."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from indexfuse.hooks.patcher import Patcher
from indexfuse.plugin.entry import startup_of
from indexfuse.plugin.report import Report
from indexfuse.settings import SettingsError
from indexfuse.tools.doctor.question import launch_module


@dataclass(frozen=True)
class Answer:
    """It is for the plugin turned on, whether or not the command does that."""

    enabled: bool = False
    report: Report | None = None
    # Why the start would stop: in the plugin, or else in the engine's own handling of its arguments.
    refusal: str = ""
    error: str = ""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "report": self.report and self.report.to_json()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Answer":
        return cls(**{**values, "report": values["report"] and Report.from_json(values["report"])})


def preview(engine: str, arguments: Sequence[str]) -> Answer:
    answer, printed = Answer(), io.StringIO()

    def turn_on(options: object) -> None:
        nonlocal answer
        answer = Answer(enabled=startup_of(engine).settings(options).enable)
        startup_of(engine).enable()

    try:
        # Engines write a model's defaults into the environment.
        with mock.patch.dict(os.environ), contextlib.redirect_stderr(printed):
            engine_object = launch_module(engine).launched_worker(list(arguments), turn_on)
            worker = startup_of(engine).engine.describe_worker(engine_object)
            assert worker is not None
            settings = startup_of(engine).settings(worker.options)
            outcomes = startup_of(engine).decide(worker.host, settings, Patcher(install=False))
    except SettingsError as error:
        return replace(answer, refusal=str(error))
    except SystemExit as stop:
        # A parser prints its reason, after its usage.
        reason = stop.code if isinstance(stop.code, str) else printed.getvalue().rpartition("error: ")[2]
        return replace(answer, error=" ".join(reason.split()) or "it would only print its help")
    except Exception as error:
        return replace(answer, error=" ".join(f"{type(error).__name__}: {error}".split()))
    report = Report(engine, worker.host.version, tuple(outcomes))
    refusal = report.refusal(strict=settings.strict, deterministic=worker.host.deterministic)
    return replace(answer, report=report, refusal=refusal)


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    name, arch, launches = json.loads(exchange.read_text())
    if arch:
        launch_module(name).simulate_gpu(arch)
    exchange.with_suffix(".answer").write_text(json.dumps([preview(name, each).to_json() for each in launches]))
