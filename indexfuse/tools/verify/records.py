"""What one run of an engine leaves in its folder. Several processes write it, and the command reads it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from indexfuse.hooks.patcher import State
from indexfuse.indexer.mode import Mode
from indexfuse.patches.common.harness.driver import Reply
from indexfuse.patches.common.row_shards import ROW_SHARDS
from indexfuse.plugin.report import Report

# Names the folder of one run, in the engines that verify starts.
FOLDER_VARIABLE = "_INDEXFUSE_PROBE"
OTHER_ORDER = "order of indices"


@dataclass(frozen=True)
class Stage:
    label: str
    # The model's folder, while the probe should inspect every step.
    probed_model: str | None = None


@dataclass(frozen=True)
class Row:
    """One query row with more keys than top-k. Errors are in standard deviations of its scores."""

    tokens: int
    # How far the best key left out beats the worst key picked, from the same FP8 inputs.
    shortfall: float
    # Scores from the FP8 inputs against unquantised ones, as a root mean square.
    score_error: float
    recall: float


@dataclass(frozen=True)
class LayerRecord:
    layer: int
    malformed_rows: int
    unordered_rows: int
    rows: list[Row]
    scored: bool
    replayed: bool
    # What an eager recomputation changed, if anything.
    replay_difference: str = ""
    # Digests of the step's positions and of all its selections, unless this rank has only some.
    positions: str = ""
    selections: str = ""
    # What the public module does otherwise. None if it was not asked.
    parity: str | None = None


@dataclass(frozen=True)
class StepRecord:
    stage: str
    number: int
    kind: str
    counters: dict[str, int]
    layers: list[LayerRecord]


@dataclass(frozen=True)
class Answers:
    version: str
    gpu: str
    # Of the reruns, how many repeated the first answer bit for bit.
    identical_reruns: int
    reruns: int
    cached_tokens: int
    returned_selections: bool
    # For `batch_invariant`: under each condition, a digest of each answer.
    digests: dict[str, list[str]] = field(default_factory=dict)
    # For `sharded`: a digest of each stage's answers.
    stages: dict[str, str] = field(default_factory=dict)
    # For `drafts_change_nothing`.
    greedy: list[Reply] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    answers: Answers
    steps: list[StepRecord] = field(default_factory=list)
    # From the worker's report. None where no indexer was replaced.
    mode: Mode | None = None
    splits_rows: bool = False


# Stands for a stock engine that cannot start on this GPU.
NOT_RUN = Run(Answers("", "", 0, 0, 0, False))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "engine.log"
        self._report = path / "report.json"

    def set_stage(self, stage: Stage) -> None:
        draft = self.path / "stage.new"
        draft.write_text(json.dumps(asdict(stage)))
        draft.replace(self.path / "stage.json")

    def stage(self) -> Stage:
        path = self.path / "stage.json"
        return Stage(**json.loads(path.read_text())) if path.exists() else Stage("starting")

    def set_report(self, report: Report) -> None:
        """Every rank writes one, and they agree."""
        draft = self.path / f"report-{os.getpid()}.new"
        draft.write_text(json.dumps(report.to_json()))
        draft.replace(self._report)

    def report(self) -> Report | None:
        return Report.from_json(json.loads(self._report.read_text())) if self._report.exists() else None

    def mode(self) -> Mode | None:
        return report.mode if (report := self.report()) else None

    def add_step(self, step: StepRecord) -> None:
        with (self.path / f"steps-{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(asdict(step)) + "\n")

    def add_error(self, text: str) -> None:
        draft = self.path / f"error-{os.getpid()}.new"
        draft.write_text(text)
        draft.replace(draft.with_suffix(".txt"))

    def first_error(self) -> str:
        """One rank's error makes the others fail too."""
        first = min(self.path.glob("error-*.txt"), key=lambda path: path.stat().st_mtime_ns, default=None)
        return "" if first is None else first.read_text()

    def finish(self, answers: Answers) -> None:
        (self.path / "answers.json").write_text(json.dumps(asdict(answers)))

    def read(self) -> Run | None:
        """None if the run did not finish."""
        answers = self.path / "answers.json"
        if not answers.exists():
            return None
        lines = (line for path in self.path.glob("steps-*.jsonl") for line in path.read_text().splitlines())
        steps = sorted((_step(json.loads(line)) for line in lines), key=lambda step: step.number)
        mode, outcomes = (report.mode, report.outcomes) if (report := self.report()) else (None, ())
        splits_rows = any((each.patch, each.state) == (ROW_SHARDS, State.APPLIED) for each in outcomes)
        values = json.loads(answers.read_text())
        values["greedy"] = [Reply(**each) for each in values["greedy"]]
        return Run(Answers(**values), steps, mode, splits_rows)


def _step(values: dict[str, Any]) -> StepRecord:
    layers = [
        LayerRecord(**{**layer, "rows": [Row(**row) for row in layer["rows"]]}) for layer in values["layers"]
    ]
    return StepRecord(**{**values, "layers": layers})
