"""Files the JSON that `indexfuse bench`, `indexfuse verify` and the soak wrote into benchmarks/: `make record`.

A record takes the place of the one for the same set-up, on any card, whether it passed or not.
"""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
# The engine's arguments that the table of `verify` shows. Others only suit the machine.
CACHE_ARGUMENTS, RETURNS_TOP_K = ("kv_cache_dtype", "dsa_prefill_backend"), "enable_return_indexer_topk"


def _cell_setup(cell: Record) -> tuple[object, ...]:
    engine = cell["baseline"].split()[0]
    return engine, cell["suite"], cell["model"], cell["case"], *map(cell.get, ("mode", "weights", "attention"))


def _verify_setup(record: Record) -> tuple[object, ...]:
    """With the release, because each that the docs call served needs a record of its own."""
    options = frozenset((name, value) for name, value in record["options"].items() if value)
    arguments = map(record["engine_arguments"].get, (*CACHE_ARGUMENTS, RETURNS_TOP_K))
    return record["engine"], record["version"], record["model"], options, *arguments


def _soak_setup(record: Record) -> tuple[object, ...]:
    return record["engine"], record["model"], record["ranks"], record["stock"]


class Ledger(NamedTuple):
    name: str
    setup_of: Callable[[Record], tuple[object, ...]]
    frame: str = "[\n%s\n]\n"


CELLS = Ledger("results.json", _cell_setup, '{"cells": [\n%s\n]}\n')
VERIFIED = Ledger("verified.json", _verify_setup)
SOAKS = Ledger("soak.json", _soak_setup)


def _read(path: Path) -> tuple[Ledger, list[Record]]:
    content = json.loads(path.read_bytes())
    if isinstance(content, dict) and "cells" in content:
        return CELLS, content["cells"]
    records = content if isinstance(content, list) else [content]
    if any(record["gpu"] == "none" for record in records):
        raise SystemExit(f"{path} is from a run without a GPU, and benchmarks/ holds only runs on one.")
    return SOAKS if any("stock" in record for record in records) else VERIFIED, records


def file_records(paths: Iterable[Path], folder: Path = BENCHMARKS) -> None:
    """Writes nothing unless every file can be read."""
    ledgers: dict[Ledger, dict[tuple[object, ...], Record]] = {CELLS: {}, VERIFIED: {}, SOAKS: {}}
    for path in (*(folder / ledger.name for ledger in ledgers), *paths):
        try:
            ledger, records = _read(path)
            ledgers[ledger] |= {ledger.setup_of(record): record for record in records}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path} is not what bench, verify or the soak writes: {error!r}") from error
    for ledger, by_setup in ledgers.items():
        # One line for each record keeps a diff readable.
        lines = ",\n".join(f"  {json.dumps(record)}" for record in by_setup.values())
        (folder / ledger.name).write_text(ledger.frame % lines, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    file_records(parser.parse_args().files)
