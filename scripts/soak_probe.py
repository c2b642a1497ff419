"""The soak's view into each worker: a third-party extension, which only the soak's own server loads."""

import functools
import json
import logging
import os
import threading
import time
from pathlib import Path

import indexfuse
from indexfuse.hooks import Moment, Patch, hookimpl
from indexfuse.patches import ENGINES
from indexfuse.plugin.entry import startup_of

FOLDER_VARIABLE = "SOAK_PROBE_FOLDER"
CHECK = "indexfuse.hooks.patch:PatchContext.check"
POLL_SECONDS = 0.05
ANSWER_SECONDS = 120
# Enough for the allocations between two readings.
EVENTS = 1_000_000
PACKAGE = Path(indexfuse.__file__).parent
TRACED_BYTES, FRAMES = 64 << 20, 6

_check_seconds = {"first": 0.0, "again": 0.0}


def install(folder):
    """Returns the variables that make a server load this module."""
    metadata = folder / "soak_probe-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: soak-probe\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[indexfuse]\nsoak_probe = {__name__}\n")
    paths = [os.environ.get("PYTHONPATH"), str(folder), str(Path(__file__).parents[1])]
    return {FOLDER_VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def read_workers(folder):
    """Each rank's reading, always in the same order."""
    workers, deadline = sorted(folder.glob("worker-*")), time.monotonic() + ANSWER_SECONDS
    for worker in workers:
        (worker / "answer").unlink(missing_ok=True)
        (worker / "question").touch()
    while not (workers and all((worker / "answer").exists() for worker in workers)):
        if time.monotonic() > deadline:
            raise TimeoutError("The probe in a worker did not answer.")
        time.sleep(POLL_SECONDS)
    return [json.loads((worker / "answer").read_text()) for worker in workers]


def new_segments(trace, known):
    """Who asked torch for each block that its pool has taken from the driver since the last reading."""
    taken = [each for each in trace if each["action"] == "segment_alloc"]
    fresh = [each for each in taken if (each["addr"], each["size"]) not in known]
    known.update((each["addr"], each["size"]) for each in fresh)
    return [
        {
            "mib": each["size"] >> 20,
            # Further out, every stack has our wrappers.
            "ours": any(Path(f["filename"]).is_relative_to(PACKAGE) for f in each["frames"][:FRAMES]),
            "stack": [f"{Path(f['filename']).name}:{f['line']} {f['name']}" for f in each["frames"][:FRAMES]],
        }
        for each in fresh
        if each["size"] >= TRACED_BYTES
    ]


def _answer_questions(folder, engine, device):
    import torch

    from indexfuse.kernels.common.counters import read_counters
    from indexfuse.kernels.common.launch import compiled_variants

    torch.cuda.set_device(device)
    question, levels, known = folder / "question", [], None
    logging.getLogger(ENGINES[engine].logger).addFilter(lambda record: levels.append(record.levelno) or True)
    while True:
        time.sleep(POLL_SECONDS)
        if question.exists():
            torch.cuda.synchronize()
            if known is None:
                # Not sooner: start-up's own allocations would only slow it.
                torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=EVENTS)
                known = set()
            reading = {
                "report": startup_of(engine).report.to_json(),
                "warnings": sum(level >= logging.WARNING for level in levels),
                "counters": read_counters()._asdict(),
                "variants": compiled_variants(),
                "allocated": torch.cuda.memory_allocated(),
                "reserved": torch.cuda.memory_reserved(),
                "new_segments": new_segments(torch.cuda.memory._snapshot()["device_traces"][device], known),
                "self_check_seconds": _check_seconds,
            }
            # The rename shows the reader a whole answer or none.
            question.write_text(json.dumps(reading))
            question.replace(folder / "answer")


def _start_answering(engine, context):
    import torch

    (folder := Path(os.environ[FOLDER_VARIABLE], f"worker-{os.getpid()}")).mkdir(exist_ok=True)
    # An idle worker takes no step that a handler could run in.
    arguments = [folder, engine, torch.cuda.current_device()]
    threading.Thread(target=_answer_questions, args=arguments, daemon=True).start()


def _time_self_checks(context):
    @context.wrap(CHECK)
    def check_twice(call, test):
        def timed():
            # Each check ends by reading its result, so the device's time is included.
            for run in _check_seconds:
                started = time.perf_counter()
                test()
                _check_seconds[run] += time.perf_counter() - started

        call(test=timed)


@hookimpl
def indexfuse_patches(engine):
    common = {"engine": engine, "tested": "", "why": "The soak measures it.", "until": "The soak ends."}
    return [
        # At import, so that it is in place before the built-in patches declare their checks.
        Patch(name="soak-timer", target=CHECK, apply=_time_self_checks, moment=Moment.IMPORT, **common),
        Patch(
            name="soak-probe",
            target=ENGINES[engine].load_target,
            apply=functools.partial(_start_answering, engine),
            **common,
        ),
    ]
