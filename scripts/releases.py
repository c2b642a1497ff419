"""Checks every patch against the engines' real wheels, and records the result for the docs: `make releases`.

With --check it takes only each engine's oldest and newest release, and compares them with the record.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from indexfuse.hooks.patcher import State
from indexfuse.patches.common.harness.driver import LOOPBACK
from indexfuse.patches.common.harness.simulated_gpu import stand_in_for

ROOT = Path(__file__).parents[1]
RECORD, WHEELS = ROOT / "benchmarks/releases.json", ROOT / ".venv/releases"
RELEASES = {
    "sglang": ["0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1"],
    "vllm": ["0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0"],
}
DETERMINISTIC = {
    "sglang": (["--enable-deterministic-inference"], {}),
    "vllm": ([], {"VLLM_BATCH_INVARIANT": "1"}),
}


def unpacked(engine, version):
    """A folder with the wheel's files, less its binaries. It shadows the installed release."""
    folder = WHEELS / f"{engine}-{version}"
    if version != importlib.metadata.version(engine) and not folder.exists():
        WHEELS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WHEELS) as scratch:
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
            subprocess.run([sys.executable, "-m", "pip", *download, f"{engine}=={version}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(
                    f"{scratch}/files", [name for name in wheel.namelist() if not name.endswith(".so")]
                )
            Path(scratch, "files").rename(folder)
    return folder


def preview_here(engine):
    """In a process of its own: each patch's outcome, in every mode that has seams of its own."""
    from tests.patches.support import allow_missing_torchvision

    allow_missing_torchvision()
    # The command line of older vLLMs imports this for SageMaker.
    stand_in_for(["model_hosting_container_standards"])

    from indexfuse.patches.common.invariance import ATTENTION_PATCH
    from indexfuse.patches.common.row_shards import ROW_SHARDS
    from indexfuse.tools.doctor.command import FAMILY_MODELS, default_launches, merged
    from indexfuse.tools.doctor.preview import preview
    from indexfuse.tools.doctor.question import launch_module
    from indexfuse.tools.models.small import find_config

    def outcomes_of(models, *flags, **variables):
        with (
            default_launches(engine, map(find_config, models)) as launches,
            mock.patch.dict(os.environ, variables),
        ):
            answers = [preview(engine, [*arguments, *flags]) for arguments in launches]
        if errors := [answer.error or answer.refusal for answer in answers if not answer.report]:
            sys.exit("\n".join(errors))
        return {each.patch: each for each in merged(answer.report for answer in answers)}

    launch_module(engine).simulate_gpu(90)
    version, dsa = importlib.metadata.version(engine), FAMILY_MODELS[:1]
    outcomes = outcomes_of(FAMILY_MODELS)
    outcomes[ROW_SHARDS] = outcomes_of(dsa, "--tensor-parallel-size", "2")[ROW_SHARDS]
    # Older releases refuse the portable path by design.
    for switch in ["INDEXFUSE_SELECTION_ONLY", *["INDEXFUSE_PORTABLE"] * (version == RELEASES[engine][-1])]:
        switched = outcomes_of(FAMILY_MODELS, **{switch: "1"})
        outcomes |= {name: each for name, each in switched.items() if each.state is State.FAILED}
    if not outcomes[ATTENTION_PATCH].detail.startswith("only for"):
        flags, variables = DETERMINISTIC[engine]
        outcomes[ATTENTION_PATCH] = outcomes_of(dsa, *flags, **variables)[ATTENTION_PATCH]
    patches = {
        name: {"state": each.state, "detail": each.detail} | ({"path": each.result.path} if each.result else {})
        for name, each in outcomes.items()
    }
    return {"engine": engine, "version": version, "patches": patches}


def examine(release):
    paths = os.pathsep.join([str(unpacked(*release)), str(ROOT)])
    variables = {name: value for name, value in os.environ.items() if "INDEXFUSE" not in name}
    variables |= LOOPBACK | {
        "PYTHONPATH": paths,
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "scripts.releases", "--inside", release[0]]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{result.stderr}\n{' '.join(release)} could not be examined.")
    record = json.loads(result.stdout.splitlines()[-1])
    assert record["version"] == release[1], f"{record['version']} was imported in the place of {release[1]}"
    return record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        print(json.dumps(preview_here(arguments.inside)))
        return
    wanted = [
        (engine, version)
        for engine, versions in RELEASES.items()
        for version in ([versions[0], versions[-1]] if arguments.check else versions)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        records = list(pool.map(examine, wanted))
    problems = [
        f"{record['engine']} {record['version']}: {name} could not apply: {outcome['detail']}"
        for record in records
        for name, outcome in record["patches"].items()
        if outcome["state"] == "could not apply"
    ]
    if not arguments.check:
        RECORD.write_text(json.dumps(records, indent=1) + "\n")
    elif stale := [record for record in records if record not in json.loads(RECORD.read_text())]:
        problems.append(f"{RECORD.name} lacks {stale}. Run `make releases`.")
    if problems:
        sys.exit("\n".join(problems))
    print(f"Every patch binds to, or is not needed by: {', '.join(map(' '.join, wanted))}")


if __name__ == "__main__":
    main()
