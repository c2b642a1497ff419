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
from typing import Any

from indexfuse.patches.harness import LOOPBACK, Driver, Launch
from indexfuse.verify import models
from indexfuse.verify.processes import log_tail, process_group

# Enough layers that the GPU sets the pace of a decode step, and not the engine's Python.
LAYERS = 32
DECODE_STEPS = 64
ROUNDS = 3
CASES = ("decode step, 1x4K", "decode step, 1x32K", "prefill of 32K")


def _microseconds(driver: Driver, prompt: list[int], new_tokens: int) -> float:
    started = time.perf_counter()
    driver.generate([prompt], new_tokens, logprobs=False)
    return (time.perf_counter() - started) * 1e6


def _one_round(driver: Driver, prompt: list[int]) -> list[float]:
    """The times of CASES. Decode is timed with its prompt in the prefix cache."""
    driver.clear_prefix_cache()
    prefill = _microseconds(driver, prompt, 1)
    steps = [
        (_microseconds(driver, context, 1 + DECODE_STEPS) - _microseconds(driver, context, 1)) / DECODE_STEPS
        for context in (prompt[:4096], prompt)
    ]
    return [*steps, prefill]


def _serve(engine: str, launch: Launch, parent: Connection) -> None:
    driver: Driver = importlib.import_module(f"indexfuse.patches.{engine}.driver").Driver(launch)
    prompt = random.Random(0).choices(range(2, 4096), k=32768)
    _one_round(driver, prompt)
    parent.send([])
    while parent.recv():
        parent.send(_one_round(driver, prompt))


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


def _receive(connection: Connection, log: Path) -> list[float]:
    try:
        times: list[float] = connection.recv()
    except (EOFError, ConnectionError) as error:
        raise RuntimeError(f"{log_tail(log)}\n\nThe engine stopped. Its log ends above.") from error
    return times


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
        rounds: list[list[list[float]]] = [[], []]
        for _ in range(ROUNDS):
            for times, side in zip(rounds, sides, strict=True):
                side[0].send(True)
                times.append(_receive(*side))
    stock, ours = ([statistics.median(case) for case in zip(*times, strict=True)] for times in rounds)
    return dict(zip(CASES, zip(stock, ours, strict=True), strict=True))


if __name__ == "__main__":
    engine_name, model_folder, options, descriptor = sys.argv[1:]
    # The engine's workers must not hold the pipe open after this process has died.
    os.set_inheritable(int(descriptor), False)
    _serve(engine_name, Launch(Path(model_folder), 0, *json.loads(options)), Connection(int(descriptor)))
