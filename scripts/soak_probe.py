"""The soak's view into a worker: a third-party extension, which only the soak's own server loads."""

import functools
import json
import logging
import os
import threading
import time
from pathlib import Path

from indexfuse.hooks import Moment, Patch, hookimpl
from indexfuse.patches import ENGINES
from indexfuse.plugin.entry import startup_of

FOLDER_VARIABLE = "SOAK_PROBE_FOLDER"
CHECK = "indexfuse.hooks.patch:PatchContext.check"
POLL_SECONDS = 0.05
ANSWER_SECONDS = 30

_check_seconds = {"first": 0.0, "again": 0.0}


def install(folder):
    """Returns the variables that make a server load this module."""
    metadata = folder / "soak_probe-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: soak-probe\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[indexfuse]\nsoak_probe = {__name__}\n")
    paths = [os.environ.get("PYTHONPATH"), str(folder), str(Path(__file__).parents[1])]
    return {FOLDER_VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def read_worker(folder):
    answer, deadline = folder / "answer", time.monotonic() + ANSWER_SECONDS
    answer.unlink(missing_ok=True)
    (folder / "question").touch()
    while not answer.exists():
        if time.monotonic() > deadline:
            raise TimeoutError("The probe in the worker did not answer.")
        time.sleep(POLL_SECONDS)
    return json.loads(answer.read_text())


def _answer_questions(folder, engine):
    import torch

    from indexfuse.kernels.common.counters import read_counters
    from indexfuse.kernels.common.launch import compiled_variants

    question, levels = folder / "question", []
    logging.getLogger(ENGINES[engine].logger).addFilter(lambda record: levels.append(record.levelno) or True)
    while True:
        time.sleep(POLL_SECONDS)
        if question.exists():
            torch.cuda.synchronize()
            reading = {
                "report": startup_of(engine).report.to_json(),
                "warnings": sum(level >= logging.WARNING for level in levels),
                "counters": read_counters()._asdict(),
                "variants": compiled_variants(),
                "allocated": torch.cuda.memory_allocated(),
                "reserved": torch.cuda.memory_reserved(),
                # They show whose memory grew: our scratch is 16 MiB or its cap.
                "largest_segments_mib": sorted(
                    each["total_size"] >> 20 for each in torch.cuda.memory_snapshot()
                )[-12:],
                "self_check_seconds": _check_seconds,
            }
            # The rename shows the reader a whole answer or none.
            question.write_text(json.dumps(reading))
            question.replace(folder / "answer")


def _start_answering(engine, context):
    # An idle worker takes no step that a handler could run in.
    threading.Thread(
        target=_answer_questions, args=[Path(os.environ[FOLDER_VARIABLE]), engine], daemon=True
    ).start()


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
