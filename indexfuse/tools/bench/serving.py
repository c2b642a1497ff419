"""Whole steps inside the real engine. Two engines, stock and patched, stay up and take turns."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from indexfuse.hooks import Patch, PatchContext
from indexfuse.indexer.config import Family, family_of
from indexfuse.patches.common.harness.driver import LOOPBACK, EngineDriver, Launch, parallel_sizes
from indexfuse.patches.common.stack_room import STACK_ROOM
from indexfuse.plugin.entry import OBSERVER_VARIABLE
from indexfuse.plugin.startup import Startup
from indexfuse.tools.bench import quality
from indexfuse.tools.bench.workloads import (
    BRIEF_CASES,
    CASES,
    DECODING_REQUESTS,
    DRAFTS,
    LONGEST_CONTEXT,
    MIXED,
    PREFILLS,
    K,
)
from indexfuse.tools.models import small as models
from indexfuse.tools.processes import log_tail, process_group
from indexfuse.tools.verify.records import FOLDER_VARIABLE, RunFolder

FULL, SELECTION_ALONE, DETERMINISTIC = "full", "selection alone", "deterministic"
# A case ends once its spread is this small, or its time is up.
WANTED_SPREAD, MIN_ROUNDS, CASE_SECONDS = 0.01, 5, 20.0
WARM_ROUNDS = 2
# For an engine that has been woken to finish with its last round.
SETTLING_SECONDS = 0.02

# Asks one engine for a round of a case, or with None to fill its cache for it. QUALITY takes prompts instead.
Side = Callable[[str, Any], Any]
Observer = Callable[[Startup], Patch]


class Timing(NamedTuple):
    stock_us: float
    ours_us: float
    # Half the width of the ratio's 95% confidence interval, as a share of the ratio.
    spread: float
    rounds: int


def _serve(engine: str, parent: Connection) -> None:
    module = importlib.import_module(f"indexfuse.patches.{engine}.harness.driver")
    launch: Launch = parent.recv()
    driver: EngineDriver = module.Driver(launch)
    # Each has a prefix cache of its own, and gets one of a batch's copies.
    replicas = parallel_sizes(launch.engine_arguments)["dp"]
    while True:
        case, number = parent.recv()
        if case == quality.QUALITY:
            parent.send(quality.read(driver, number))
            continue
        workload = CASES.get(case) or PREFILLS[case]
        if number is None:
            driver.clear_prefix_cache()
            for document in workload.documents():
                driver.generate([document] * replicas, 1, logprobs=False)
        parent.send(0.0 if number is None else workload.time(driver, number))


def report_patch(startup: Startup) -> Patch:
    """In both engines' workers."""

    def apply(context: PatchContext) -> None:
        if startup.report:
            RunFolder(Path(os.environ[FOLDER_VARIABLE])).set_report(startup.report)
        else:
            # Without it, stock's time would depend on how deep this benchmark's own stack happens to be.
            next(patch for patch in startup.patches if patch.name == STACK_ROOM).apply(context)

    return Patch(
        name="bench-report",
        engine=startup.engine.name,
        target=startup.engine.load_target,
        tested="",
        why="indexfuse bench names the mode that it timed, and gives stock room on Python's stack.",
        until="The run ends.",
        apply=apply,
    )


@contextlib.contextmanager
def _awake(group: int) -> Iterator[None]:
    """An idle scheduler spins, and would slow the other engine whenever the two share a core."""
    os.killpg(group, signal.SIGCONT)
    time.sleep(SETTLING_SECONDS)
    yield
    os.killpg(group, signal.SIGSTOP)
    # The leader only waits for us, and must see it if we die.
    os.kill(group, signal.SIGCONT)


@contextlib.contextmanager
def _started(engine: str, launch: Launch, enable: bool, observer: Observer) -> Iterator[Side]:
    ours, theirs = multiprocessing.Pipe()
    log, command = (
        launch.model / f"{enable}.log",
        [sys.executable, "-m", __name__, engine, str(theirs.fileno())],
    )
    variables = {
        **os.environ,
        **LOOPBACK,
        "INDEXFUSE_ENABLE": str(enable),
        "INDEXFUSE_STRICT": str(enable),
        OBSERVER_VARIABLE: f"{observer.__module__}:{observer.__name__}",
        FOLDER_VARIABLE: str(launch.model),
    }

    def ask(case: str, number: Any) -> Any:
        try:
            with _awake(process.pid):
                ours.send((case, number))
                return ours.recv()
        except (EOFError, ConnectionError, ProcessLookupError) as error:
            raise RuntimeError(f"{log_tail(log)}\n\nThe engine stopped. Its log ends above.") from error

    with ours, process_group(command, variables, log, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        ours.send(launch)
        yield ask


def summarise(pairs: Sequence[Sequence[float]]) -> Timing:
    """Each round gives a ratio, in which slow drifts cancel. Ours is stock's time over their median."""
    ratios = sorted(stock / ours for stock, ours in pairs)
    # The ranks between which a median lies, whatever the distribution.
    rank = max(round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5), 0)
    ratio, stock_us = statistics.median(ratios), statistics.median(stock for stock, _ in pairs)
    spread = (ratios[-1 - rank] - ratios[rank]) / 2 / ratio
    return Timing(round(stock_us, 1), round(stock_us / ratio, 1), round(spread, 4), len(pairs))


def warm_up(case: str, sides: Sequence[Side]) -> None:
    pool = ThreadPoolExecutor()
    try:
        for number in (None, *range(-WARM_ROUNDS, 0)):
            for answer in [pool.submit(side, case, number) for side in sides]:
                answer.result()
    finally:
        # After Ctrl-C, these threads end only once their engines have been killed.
        pool.shutdown(wait=False)


def take_turns(case: str, stock: Side, ours: Side) -> Timing:
    pairs: list[list[float]] = []
    deadline = time.monotonic() + CASE_SECONDS
    while len(pairs) < MIN_ROUNDS or (summarise(pairs).spread > WANTED_SPREAD and time.monotonic() < deadline):
        # Whoever goes second finds the GPU awake.
        order = -1 if len(pairs) % 2 else 1
        pairs.append([side(case, len(pairs)) for side in (stock, ours)[::order]][::order])
    return summarise(pairs)


def started_side(
    engine: str, launch: Launch, *, enable: bool, observer: Observer = report_patch
) -> contextlib.AbstractContextManager[Side]:
    """An `observer` must do what `report_patch` does."""
    # Stock refuses the deterministic mode.
    return _started(engine, launch if enable else replace(launch, deterministic=False), enable, observer)


@contextlib.contextmanager
def started_pair(engine: str, launch: Launch, observer: Observer = report_patch) -> Iterator[tuple[Side, Side]]:
    with (
        started_side(engine, launch, enable=False, observer=observer) as stock,
        started_side(engine, launch, enable=True, observer=observer) as ours,
    ):
        yield stock, ours


def mode_name(launch: Launch) -> str:
    """Of the patched worker, once it has answered."""
    mode = RunFolder(launch.model).mode()
    if mode is None:
        raise RuntimeError("The plugin replaced no indexer in this engine, so there is nothing to time.")
    return DETERMINISTIC if mode.invariant else FULL if mode.scores else SELECTION_ALONE


def _measure_pair(
    engine: str, config: Mapping[str, Any], launch: Launch, cases: Sequence[str]
) -> Iterator[tuple[str, str, Timing]]:
    models.write_model(launch.model, config, engine)
    with started_pair(engine, launch) as sides:
        for case in cases:
            warm_up(case, sides)
            yield case, mode_name(launch), take_turns(case, *sides)


def measure(
    engine: str, source: Path, arguments: Mapping[str, Any], deterministic: bool, bf16: bool = False
) -> Iterator[tuple[str, str, Timing]]:
    """Each case's name, the patched worker's mode, and the times."""
    config = models.one_rank_config(source, LONGEST_CONTEXT, bf16=bf16)
    is_brief = family_of(config) is not Family.DSA or "shared" in config["indexer_types"]
    with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
        launch = Launch(
            Path(folder),
            engine_arguments=arguments,
            deterministic=deterministic,
            max_requests=4 if is_brief else DECODING_REQUESTS,
            context_length=33 * K if is_brief else LONGEST_CONTEXT,
            cache_tokens=64 * K if is_brief else 160 * K,
            prefill_graph_tokens=(128,) if is_brief else (128, 512, 1024, 1536),
            smaller_graphs=(1,) if is_brief else (1, 16),
        )
        yield from _measure_pair(
            engine, config, launch, BRIEF_CASES if is_brief else [each for each in CASES if each != MIXED]
        )
        if not is_brief:
            launch = replace(
                launch, drafts=DRAFTS, max_requests=DECODING_REQUESTS + 1, smaller_graphs=(1, DECODING_REQUESTS)
            )
            yield from _measure_pair(engine, config | {"num_nextn_predict_layers": 1}, launch, [MIXED])


if __name__ == "__main__":
    engine_name, descriptor = sys.argv[1:]
    # The engine's workers must not hold the pipe open after this process has died.
    os.set_inheritable(int(descriptor), False)
    try:
        _serve(engine_name, Connection(int(descriptor)))
    except (EOFError, BrokenPipeError):
        traceback.print_exc()
        # The benchmark was killed, and paused workers would hold the GPU for ever.
        os.killpg(0, signal.SIGKILL)
