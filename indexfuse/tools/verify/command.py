"""Prepares the model, starts the two runs, and reports."""

import functools
import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from indexfuse import patches
from indexfuse.hooks.specs import check_skipped_names, plugin_manager
from indexfuse.indexer.config import family_of, positive_integer, read_config
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.patches import ENGINES
from indexfuse.patches.common.harness.driver import LOOPBACK, expert_ranks, parallelism
from indexfuse.plugin.entry import OBSERVER_VARIABLE
from indexfuse.settings import VARIABLES, Settings, ShardRows
from indexfuse.tools.models import small as models
from indexfuse.tools.processes import log_tail, process_group
from indexfuse.tools.verify import checks, invariance, parity, sharded, speculation
from indexfuse.tools.verify.records import FOLDER_VARIABLE, NOT_RUN, Run, RunFolder
from indexfuse.tools.verify.session import Purpose, positions_needed
from indexfuse.tools.verify.truth import check_indexer_tensors


class RunError(RuntimeError):
    """An engine stopped before it had answered."""


@dataclass(frozen=True, kw_only=True)
class Request:
    engine: str = "auto"
    model: str = "deepseek-v3.2"
    fp8: bool = False
    drafts: int = 0
    deterministic: bool = False
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)
    # Where the engines' logs stay. By default nothing stays.
    logs: Path | None = None


def choose_engine(wanted: str) -> str:
    installed = [name for name in ENGINES if importlib.util.find_spec(name)]
    has_gpu = torch.cuda.device_count() > 0
    if wanted == "auto":
        return installed[0] if installed and has_gpu else "none"
    if wanted != "none" and wanted not in installed:
        raise ValueError(f"{wanted} is not installed in this environment. --engine none needs no engine.")
    if wanted != "none" and not has_gpu:
        raise ValueError(f"{wanted} needs a GPU, and there is none. --engine none runs on the CPU.")
    return wanted


def check_request(request: Request) -> None:
    """Raises now what would otherwise stop a run minutes in, or make it meaningless."""
    check_skipped_names(Settings.from_environment(os.environ), plugin_manager(patches), ENGINES)
    engine = choose_engine(request.engine)
    if engine == "none" and (request.drafts or request.engine_arguments or request.deterministic):
        raise ValueError("--deterministic, --drafts and --engine-arg need an engine.")
    source = models.find_config(request.model)
    config = read_config(source)
    spec = IndexerSpec.from_config(config)
    if request.deterministic and spec.family is not Family.DSA:
        raise ValueError(f"--deterministic is for DeepSeek-V3.2 and GLM-5.x, not for {spec.family.value}.")
    if models.has_weights(source):
        if request.fp8:
            raise ValueError(f"--fp8 shapes random weights, but {source} has its own.")
        positive_integer(config, "vocab_size")
        needed = positions_needed(brief=torch.cuda.device_count() == 0)
        if spec.rope.max_positions < needed:
            raise ValueError(
                f"config: max_position_embeddings is {spec.rope.max_positions}, but the prompts need {needed}. "
                f"Name {source / 'config.json'} to use random weights and a longer context."
            )
        check_indexer_tensors(source, spec)
    else:
        models.tensor_shapes(_small_config(request, source), engine)


def _small_config(request: Request, source: Path) -> dict[str, Any]:
    # Experts do not touch the indexer, but `batch_invariant` is about the whole model.
    ranks = expert_ranks(request.engine_arguments) if request.deterministic else 0
    config = models.small_config(source, fp8=request.fp8, draft_layer=request.drafts > 0, expert_ranks=ranks)
    if "tp" in parallelism(request.engine_arguments) and family_of(config) is Family.DSA:
        # Split by rows, attention takes all heads at once, and V3.2 has twice the small model's.
        return models.with_real_heads(config)
    return config


def verify(request: Request, console: Console) -> dict[str, Any]:
    """Runs a checked request. Prints progress and the table, and returns the record that --json writes."""
    settings = Settings.from_environment(os.environ)
    engine = choose_engine(request.engine)
    source = models.find_config(request.model)
    spec = IndexerSpec.from_config(source)
    interpreted = torch.cuda.device_count() == 0
    if interpreted:
        console.print("No GPU: the kernels run in Triton's interpreter, at 4K only and without graphs.")
    elif engine == "none":
        console.print("No engine: the indexer module runs alone.")

    with tempfile.TemporaryDirectory(prefix="indexfuse-") as scratch:
        model = source.resolve()
        if not models.has_weights(source):
            narrow = " and narrow projections" if interpreted else ""
            console.print(f"Building a small {escape(request.model)} with random weights{narrow}")
            model = Path(scratch, "model")
            config = _small_config(request, source)
            config = models.narrowed(config) if interpreted else config
            models.write_model(model, config, engine, predictable=request.drafts > 0)
        run = functools.partial(_run, engine, model, request, Path(scratch), console)
        if request.deterministic:
            ours, restarted = (
                run(enable=True, purpose=purpose) for purpose in (Purpose.DETERMINISTIC, Purpose.RESTARTED)
            )
            if request.drafts:
                undrafted = run(enable=True, purpose=Purpose.UNDRAFTED)
            stock = _stock_beside(ours, functools.partial(run, purpose=Purpose.VARIED_BATCHES), console)
        else:
            ours = run(enable=True)
            if ours.splits_rows:
                unsharded = run(enable=True, purpose=Purpose.UNSHARDED)
            stock = _stock_beside(ours, run, console)

    if engine == "none":
        measures = checks.measure(stock, ours, fused=not settings.split, top_k=spec.top_k)
    else:
        measures = checks.measure_in_engine(stock, ours, spec.top_k)
    if request.deterministic:
        measures += [*invariance.measure(stock, ours, restarted), *parity.measure(ours)]
        if request.drafts:
            measures += speculation.measure(ours, undrafted)
    elif ours.splits_rows:
        measures += sharded.measure(ours, unsharded)
    record = {
        "engine": engine,
        "version": ours.answers.version,
        "gpu": ours.answers.gpu,
        "model": request.model,
        "checks": checks.verdicts(measures),
        "plan": str(ours.mode or ""),
        "options": {
            "split": settings.split,
            "selection alone": settings.selection_only,
            "portable": settings.portable,
            "fp8": request.fp8,
            "drafts": request.drafts,
            "deterministic": request.deterministic,
            "parallel": parallelism(request.engine_arguments),
        },
        "engine_arguments": dict(request.engine_arguments),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "measures": {m.name: {"stock": m.stock, "indexfuse": m.ours} for m in measures},
    }
    console.print(_table(record, measures))
    return record


def _stock_beside(ours: Run, run: Callable[..., Run], console: Console) -> Run:
    try:
        return run(enable=False)
    except RunError as error:
        if not (ours.mode and (ours.mode.portable or ours.mode.invariant)):
            raise
        expected = "That is expected on a GPU for which the engine has no DSA kernels."
        advice = (
            expected if ours.mode.portable else "Invariance is judged without stock, whose column stays empty."
        )
        console.print(f"{escape(str(error))}\n{advice}")
        return NOT_RUN


def _side(engine: str, enable: bool) -> str:
    return "indexfuse" if enable else "plain torch" if engine == "none" else "stock"


def _run(
    engine: str,
    model: Path,
    request: Request,
    scratch: Path,
    console: Console,
    *,
    enable: bool,
    purpose: Purpose = Purpose.PLAIN,
) -> Run:
    is_further = purpose in (Purpose.RESTARTED, Purpose.UNSHARDED, Purpose.UNDRAFTED)
    side = _side(engine, enable) + f" {purpose.value}" * is_further
    folder = RunFolder(scratch / side)
    folder.path.mkdir()
    log = folder.log if request.logs is None else request.logs / f"{engine}-{side.replace(' ', '-')}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    variables = {**LOOPBACK, FOLDER_VARIABLE: str(folder.path), "INDEXFUSE_ENABLE": str(enable)}
    variables[OBSERVER_VARIABLE] = f"{__package__}.inspector:probe_patch"
    # This run is what finds out whether a configuration is invariant.
    variables |= {"INDEXFUSE_STRICT": str(enable), "INDEXFUSE_ASSUME_INVARIANT": "1"}
    # So that the checks do not depend on this machine's links.
    never = purpose in (Purpose.UNSHARDED, Purpose.RESTARTED)
    never |= Settings.from_environment(os.environ).shard_rows is ShardRows.NEVER
    variables[VARIABLES["shard_rows"]] = ShardRows.NEVER if never else ShardRows.ALWAYS
    if torch.cuda.device_count() == 0:
        # The interpreter uses one core. More threads would only spin beside it.
        variables |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    arguments = (
        engine,
        model,
        request.drafts,
        json.dumps(request.engine_arguments),
        folder.path,
        purpose.value,
    )
    command = [sys.executable, "-m", "indexfuse.tools.verify.session", *map(str, arguments)]

    started, shown = time.monotonic(), ""
    with process_group(command, {**os.environ, **variables}, log) as process:
        while process.poll() is None and not folder.first_error():
            if (label := folder.stage().label) != shown:
                console.print(f"[dim]{time.monotonic() - started:4.0f} s[/] {side}: {label}", highlight=False)
                shown = label
            time.sleep(0.1)
    if error := folder.first_error():
        raise RunError(
            f"{error}\nA worker of the {side} run failed at '{folder.stage().label}', as shown above."
        )
    run = folder.read()
    if run is None:
        code = process.returncode
        cause = f"signal {-code}" if code < 0 else f"exit status {code}"
        summary = f"The {side} run stopped at '{folder.stage().label}' with {cause}. Its log ends above."
        raise RunError(f"{log_tail(log)}\n\n{summary}")
    return run


def _table(record: dict[str, Any], measures: list[checks.Measure]) -> Table:
    engine = "no engine" if record["engine"] == "none" else f"{record['engine']} {record['version']}"
    device = "CPU" if record["gpu"] == "none" else record["gpu"]
    title = escape(f"{record['model']}, {engine}, {device}")
    table = Table("check", "measure", _side(record["engine"], False), "indexfuse", "", title=title, box=None)
    table.caption = escape(record["plan"])
    marks = {True: "[green]ok", False: "[bold red]FAIL", None: ""}
    for previous, measure in zip([None, *measures], measures, strict=False):
        check = "" if previous and previous.check == measure.check else measure.check
        table.add_row(check, measure.name, measure.stock, measure.ours, marks[measure.passed])
    return table
