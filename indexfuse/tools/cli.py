"""The `indexfuse` command. Exit status: 0 passed, 1 failed, 2 could not run, 130 interrupted."""

import argparse
import dataclasses
import json
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

import indexfuse
from indexfuse.indexer.config import expand_home
from indexfuse.patches import ENGINES
from indexfuse.tools.bench.cases import ENGINE_SUITES, SERVING, SUITES


def _engine_argument(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key.replace("-", "_"), json.loads(value)
    except ValueError:
        return key.replace("-", "_"), value


def _output_file(text: str) -> Path:
    """Checked now, so that minutes of results are not lost to a typing error."""
    path = expand_home(text)
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif not path.is_fifo():
            path.open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text}: {error.strerror}") from error
    return path


def _output_folder(text: str) -> Path:
    path = expand_home(text)
    try:
        # The folder itself is made only when a run starts.
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write in {text}: {error.strerror}") from error
    return path


def add_engine_arguments(
    parser: argparse.ArgumentParser,
    description: str = "an argument for the engine, as JSON or plain text; repeatable",
) -> None:
    parser.add_argument(
        "--engine-arg",
        type=_engine_argument,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=description,
    )


def _add_verify(commands: Any) -> None:
    parser = commands.add_parser("verify", help="check the plugin against stock on this machine")
    parser.set_defaults(run=_verify)
    parser.add_argument("--engine", choices=["auto", *ENGINES, "none"], default="auto")
    parser.add_argument(
        "--model",
        action="append",
        metavar="NAME|PATH",
        help="deepseek-v3.2 (default), glm-5, glm-5.2, deepseek-v4, qwen-qsa, a config.json, "
        "or a model's folder; repeatable",
    )
    parser.add_argument("--fp8", action="store_true", help="store the random weights as block-FP8")
    parser.add_argument(
        "--drafts", type=int, choices=range(8), default=0, metavar="N", help="speculate N tokens with MTP"
    )
    parser.add_argument(
        "--deterministic", action="store_true", help="use the engine's deterministic mode; adds batch_invariant"
    )
    add_engine_arguments(parser)
    parser.add_argument("--logs", type=_output_folder, metavar="FOLDER", help="keep the engine's logs here")
    parser.add_argument("--json", type=_output_file, metavar="FILE", help="write the results here")


def _verify(arguments: argparse.Namespace, console: Console) -> int:
    from indexfuse.tools.verify.command import Request, check_request, verify

    requests = [
        Request(
            engine=arguments.engine,
            model=model,
            fp8=arguments.fp8,
            drafts=arguments.drafts,
            deterministic=arguments.deterministic,
            engine_arguments=dict(arguments.engine_arg),
            logs=arguments.logs,
        )
        for model in arguments.model or [Request.model]
    ]
    for request in requests:
        check_request(request)
    records, failed = [], []
    for request in requests:
        records.append(verify(request, console))
        failed += [f"{check} ({request.model})" for check, ok in records[-1]["checks"].items() if not ok]
        if arguments.json:
            arguments.json.write_text(json.dumps(records, indent=2) + "\n")
    console.print(f"FAILED: {', '.join(failed)}" if failed else "PASSED", markup=False, highlight=False)
    return 1 if failed else 0


def _add_bench(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time the kernels beside the installed engine's")
    parser.set_defaults(run=_bench)
    parser.add_argument("--engine", choices=["auto", *ENGINES, "none"], default="auto")
    parser.add_argument(
        "--suite",
        choices=[*SUITES, *ENGINE_SUITES],
        nargs="+",
        action="extend",
        help=f"default: all but {' and '.join(ENGINE_SUITES)}",
    )
    parser.add_argument(
        "--deterministic",
        action="store_true",
        help=f"in {SERVING}, run our side in the engine's deterministic mode",
    )
    parser.add_argument(
        "--bf16", action="store_true", help=f"in {SERVING}, random weights are bf16, not block-FP8"
    )
    add_engine_arguments(parser)
    parser.add_argument(
        "--model", nargs="+", action="extend", metavar="NAME|PATH", help="default: those of each suite"
    )
    parser.add_argument(
        "--prompts", type=expand_home, nargs="+", action="extend", default=[], metavar="FILE",
        help=f"in {SERVING}, with a model's own weights: long texts on which to compare logprobs, one a file",
    )  # fmt: skip
    parser.add_argument("--json", type=_output_file, metavar="FILE", help="write the results here")
    parser.add_argument("--plot", type=_output_file, metavar="FILE", help="draw the ratios; needs matplotlib")


def _bench(arguments: argparse.Namespace, console: Console) -> int:
    from indexfuse.tools.bench import chart, command
    from indexfuse.tools.bench.cells import WrongResultError

    chosen = command.choose_suites(arguments.suite or [], arguments.model or [])
    for option in ("deterministic", "bf16"):
        if getattr(arguments, option) and SERVING not in chosen:
            raise ValueError(f"--{option} needs --suite {SERVING}.")
    engine = command.check_engine(arguments.engine, [*chosen])
    if arguments.plot:
        chart.check_destination(arguments.plot)
    if engine == "none":
        console.print(
            "No engine: stock here is indexfuse's own split path, and for attention its kernel for whole rows."
        )
    engine_arguments, deterministic = dict(arguments.engine_arg), arguments.deterministic
    own = command.plan_comparisons(
        engine, chosen.get(SERVING, ()), engine_arguments, arguments.prompts, deterministic
    )
    if arguments.bf16 and own:
        raise ValueError(f"--bf16 shapes random weights, but {next(iter(own))} has its own.")
    cells: list[command.Cell] = []

    def save(**others: object) -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps({"cells": cells, **others}, indent=1) + "\n")

    try:
        for cell in command.run(engine, chosen, engine_arguments, deterministic, own, bf16=arguments.bf16):
            cells.append(cell)
            progress = f"{cell['suite']}, {cell['model']}, {cell['case']}: {command.ratio(cell):.2f}x"
            console.print(progress, style="dim", markup=False, highlight=False)
            save()
    except WrongResultError as error:
        console.print(f"FAILED: {error}", markup=False, highlight=False)
        return 1
    console.print(command.table(cells, engine))
    for comparison in own.values():
        print(f"\n{comparison.verdict}")
    if own:
        save(verdicts={model: dataclasses.asdict(each.verdict) for model, each in own.items()})
    if arguments.plot:
        chart.draw(cells, arguments.plot)
    return 0


def _add_doctor(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="say whether the plugin would work here, and why not")
    parser.set_defaults(run=_doctor)
    parser.add_argument(
        "--model", metavar="PATH|ID", help="a config.json, a model's folder, a hub id, or a name of verify's"
    )
    parser.add_argument("--gpu", metavar="CARD", help="answer for eight of these, such as sm90 or H100")
    parser.add_argument(
        "command",
        nargs="*",
        metavar="-- COMMAND",
        help="your launch command, such as: -- vllm serve MODEL -tp 8",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _doctor(arguments: argparse.Namespace, console: Console) -> int:
    from indexfuse.tools.doctor import command

    findings = command.examine(arguments.model, arguments.gpu, arguments.command)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(findings), indent=2))
    else:
        command.show(findings, console)
    return 1 if findings.problems else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="indexfuse", description="Fused, repeatable indexer kernels.")
    parser.add_argument("--version", action="version", version=f"indexfuse {indexfuse.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_doctor(commands)
    _add_verify(commands)
    _add_bench(commands)
    arguments = parser.parse_args(argv)
    # As an exception, a termination also stops the engines that were started.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status: int = arguments.run(arguments, Console(width=None if sys.stdout.isatty() else 140))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"indexfuse: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("indexfuse: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return status
