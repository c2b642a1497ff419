"""Whole steps inside the real engine. Two engines, stock and patched, stay up and take turns."""

import contextlib
import importlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from indexfuse.patches.common.harness.driver import LOOPBACK, Driver, Launch
from indexfuse.tools.models import small as models
from indexfuse.tools.processes import log_tail, process_group

# With few layers, a decode step would time only the engine's Python.
LAYERS = 32
DECODE_STEPS = 48


class Workload(NamedTuple):
    context: int
    is_prefill: bool
    rounds: int


# The prefill comes first, and leaves the prompt in the prefix cache. The host's pace makes decode noisier.
CASES = {
    "prefill of 32K": Workload(32768, is_prefill=True, rounds=3),
    "decode step, 1x4K": Workload(4096, is_prefill=False, rounds=7),
    "decode step, 1x32K": Workload(32768, is_prefill=False, rounds=7),
}


def _microseconds(driver: Driver, prompt: list[int], new_tokens: int) -> float:
    started = time.perf_counter()
    driver.generate([prompt], new_tokens, logprobs=False)
    return (time.perf_counter() - started) * 1e6


def _one_round(driver: Driver, workload: Workload) -> float:
    prompt = random.Random(0).choices(range(2, 4096), k=workload.context)
    if workload.is_prefill:
        driver.clear_prefix_cache()
        return _microseconds(driver, prompt, 1)
    return (_microseconds(driver, prompt, 1 + DECODE_STEPS) - _microseconds(driver, prompt, 1)) / DECODE_STEPS


def _serve(engine: str, launch: Launch, parent: Connection) -> None:
    driver: Driver = importlib.import_module(f"indexfuse.patches.{engine}.harness.driver").Driver(launch)
    for workload in CASES.values():
        _one_round(driver, workload)
    parent.send(0.0)
    while True:
        parent.send(_one_round(driver, CASES[parent.recv()]))


@contextlib.contextmanager
def _started(
    engine: str, model: Path, arguments: Mapping[str, Any], enable: bool, deterministic: bool
) -> Iterator[tuple[Connection, Path]]:
    ours, theirs = multiprocessing.Pipe()
    log = model / f"{enable}.log"
    command = [
        sys.executable,
        "-m",
        __name__,
        engine,
        str(model),
        json.dumps([arguments, deterministic]),
        str(theirs.fileno()),
    ]
    variables = {**os.environ, **LOOPBACK, "INDEXFUSE_ENABLE": str(enable), "INDEXFUSE_STRICT": str(enable)}
    with ours, process_group(command, variables, log, pass_fds=[theirs.fileno()]):
        theirs.close()
        yield ours, log


def _receive(connection: Connection, log: Path) -> float:
    try:
        return float(connection.recv())
    except (EOFError, ConnectionError) as error:
        raise RuntimeError(f"{log_tail(log)}\n\nThe engine stopped. Its log ends above.") from error


def _ask(case: str, connection: Connection, log: Path) -> float:
    connection.send(case)
    return _receive(connection, log)


def measure(
    engine: str, source: Path, arguments: Mapping[str, Any], deterministic: bool
) -> dict[str, tuple[float, float]]:
    """Stock's median microseconds and ours, for each case. Stock refuses the deterministic mode."""
    with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder, contextlib.ExitStack() as stack:
        layers = {
            "num_hidden_layers": LAYERS,
            "first_k_dense_replace": LAYERS,
            "indexer_types": ["full"] * LAYERS,
        }
        models.write_model(Path(folder), models.small_config(source) | layers, engine)
        sides = [
            stack.enter_context(_started(engine, Path(folder), arguments, enable, deterministic and enable))
            for enable in (False, True)
        ]
        for side in sides:
            _receive(*side)
        rounds = {
            case: [[_ask(case, *side) for side in sides] for _ in range(workload.rounds)]
            for case, workload in CASES.items()
        }
    return {
        case: (statistics.median(pair[0] for pair in times), statistics.median(pair[1] for pair in times))
        for case, times in rounds.items()
    }


if __name__ == "__main__":
    engine_name, model_folder, options, descriptor = sys.argv[1:]
    # The engine's workers must not hold the pipe open after this process has died.
    os.set_inheritable(int(descriptor), False)
    _serve(engine_name, Launch(Path(model_folder), 0, *json.loads(options)), Connection(int(descriptor)))
