"""Rewrites the generated tables and the chart from the patches and the JSON files here: `make docs`."""

import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from indexfuse import patches
from indexfuse.indexer.config import Family, family_of, read_config
from indexfuse.patches.common.metrics import METRICS
from indexfuse.tools.bench import chart
from indexfuse.tools.bench.cases import DEFAULT_MODELS, SERVING
from indexfuse.tools.bench.command import RANDOM
from indexfuse.tools.bench.serving import DETERMINISTIC, FULL
from indexfuse.tools.models.small import find_config
from scripts.record import BENCHMARKS, CACHE_ARGUMENTS, RETURNS_TOP_K, Record

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SUMMARISED = ("front", "decode", "drafts", "prefill")
# The text around a serving table says these.
_UNSAID = (FULL, DETERMINISTIC, RANDOM)
_BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _load(name: str) -> Any:
    return json.loads((BENCHMARKS / name).read_text(encoding="utf-8"))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """Columns after the first `labels` hold figures, and are right-aligned."""
    rule = ["---"] * labels + ["--:"] * (len(headings) - labels)
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *rows))


def _ratio(cell: Record) -> float:
    return float(cell["stock_us"] / cell["ours_us"])


def _marked(ratio: float) -> str:
    return f"**{ratio:.2f}**" if round(ratio, 2) < 1 else f"{ratio:.2f}"


def _cards(cells: Iterable[Record]) -> str:
    return ", ".join(dict.fromkeys(cell["gpu"].split()[1] for cell in cells))


def _grouped(cells: Iterable[Record], *keys: str) -> dict[tuple[str, ...], list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for cell in cells:
        groups.setdefault(tuple(cell[key] for key in keys), []).append(cell)
    return groups


def _serving(cells: Sequence[Record], show: Callable[[Record], str]) -> str:
    """A column for each pair of engines. A case that one has no record of stays empty."""
    pairs = _grouped(cells, "baseline", "model", "mode", "weights")
    headings = (", ".join(name for name in names if name not in _UNSAID) for names in pairs)
    figures = [{cell["case"]: show(cell) for cell in group} for group in pairs.values()]
    rows = ([case, *(each.get(case, "") for each in figures)] for (case,) in _grouped(cells, "case"))
    return _table(["Case", *headings], rows, labels=1)


def _times(cell: Record) -> str:
    stock, ours = (cell[key] / 1000 for key in ("stock_us", "ours_us"))
    digits = 2 if stock < 10 else 1 if stock < 100 else 0
    return f"{stock:.{digits}f} → {ours:.{digits}f} ms"


_SERVING_FIGURES: dict[str, Callable[[Record], str]] = {
    "ratios": lambda cell: f"{_marked(_ratio(cell))} ± {cell['spread'] * _ratio(cell):.2f}",
    "times": _times,
    "costs": lambda cell: f"{_times(cell)} ({1 / _ratio(cell):.2f} times)",
}


def _serving_table_of(cell: Record) -> str:
    if cell["mode"] == DETERMINISTIC:
        return DETERMINISTIC
    return "serving" if cell["model"] in DEFAULT_MODELS[Family.DSA] else "other models'"


def _summarised(cells: Sequence[Record]) -> list[Record]:
    """Each engine is one baseline, although its suites may come from several releases."""
    return [cell | {"baseline": cell["baseline"].split()[0]} for cell in cells if cell["suite"] in SUMMARISED]


def _summary(cells: Sequence[Record]) -> str:
    def row(suite: str) -> list[str]:
        members = [cell for cell in cells if cell["suite"] == suite]
        per_engine = [map(_ratio, group) for group in _grouped(members, "baseline").values()]
        lower = [min(map(_ratio, group)) for group in _grouped(members, "model", "case").values()]
        means = [_marked(statistics.geometric_mean(ratios)) for ratios in (*per_engine, lower)]
        return [f"`{suite}`", _cards(members), *means, _marked(min(lower))]

    engines = [name for (name,) in _grouped(cells, "baseline")]
    return _table(["Suite", "GPU", *engines, "Lower of both", "Worst cell"], map(row, SUMMARISED), labels=2)


def _suite(cells: Sequence[Record]) -> str:
    def figures(group: Sequence[Record], baseline: str) -> list[str]:
        cell = next((cell for cell in group if cell["baseline"] == baseline), None)
        if cell is None:
            return [""] * 3
        borrowed = "".join(f" {part[0].upper()}" for part in cell["engine_parts"])
        return [f"{cell['stock_us']:.1f}", f"{cell['ours_us']:.1f}{borrowed}", _marked(_ratio(cell))]

    baselines = sorted({cell["baseline"] for cell in cells})
    headings = [text for name in baselines for text in (name, "Ours", "Ratio")]
    rows = (
        [
            *names,
            _cards(group),
            f"{group[0]['floor_us']:.1f}",
            *(text for name in baselines for text in figures(group, name)),
        ]
        for names, group in _grouped(cells, "model", "case").items()
    )
    return _table(["Model", "Case", "GPU", "Floor", *headings], rows, labels=3)


def _ranks(cells: Sequence[Record]) -> str:
    def row(cell: Record) -> list[str]:
        speed = cell["break_even_gb_s"]
        link = [f"{cell['bytes_a_token'] / 1024:.0f}", f"{speed:.0f}" if speed else "no gain"]
        return [
            *(cell[key] for key in ("baseline", "model")),
            cell["attention"] and f"`{cell['attention']}`",
            cell["case"],
            *(_SERVING_FIGURES[figure](cell) for figure in ("times", "ratios")),
            *(link if cell["bytes_a_token"] else ["not split", ""]),
        ]

    headings = ["Engine", "Model", "Backend", "Case", "Time", "Ratio", "KiB a token", "No gain below, GB/s"]
    return _table(headings, map(row, cells), labels=4)


def _verdict(record: Record) -> str:
    failed = [name for name, passed in record["checks"].items() if not passed]
    return f"failed {', '.join(failed)}" if failed else "all pass"


def _verified(records: Sequence[Record]) -> str:
    def both(record: Record, prefix: str) -> str:
        (measure,) = (value for name, value in record["measures"].items() if name.startswith(prefix))
        return f"{measure['stock']} → {measure['indexfuse']}"

    def row(record: Record) -> list[str]:
        options = [value if name == "parallel" else name for name, value in record["options"].items() if value]
        arguments = record["engine_arguments"]
        options += ["returned top-k"] * bool(arguments.get(RETURNS_TOP_K))
        return [
            f"{record['engine']} {record['version']}",
            _cards([record]),
            record["model"],
            ", ".join(options),
            ", ".join(f"`{arguments[key]}`" for key in CACHE_ARGUMENTS if key in arguments),
            _verdict(record),
            *(both(record, prefix) for prefix in ("reruns", "recall at 4K", "recall at 32K")),
        ]

    headings = [
        "Engine",
        "GPU",
        "Model",
        "Options",
        "KV cache, backend",
        "Checks",
        "Identical reruns",
        "Recall at 4K",
        "Recall at 32K",
    ]
    return _table(headings, (row(record) for record in records if record["engine"] != "none"), labels=6)


def _soak(records: Sequence[Record]) -> str:
    def row(record: Record) -> list[str]:
        return [
            f"{record['engine']} {record['version']}{', stock' * record['stock']}",
            str(record["ranks"]),
            _verdict(record),
            f"{record['answered']} of {record['requests']}",
            f"{record['cached_tokens'] / record['prompt_tokens']:.0%}",
            *(f"{record[key][1]} → {record[key][-1]}" for key in ("allocated_mib", "reserved_mib")),
            "" if record["stock"] else f"{record['self_check_seconds']['again'] * 1000:.0f} ms",
        ]

    headings = ["Engine", "Ranks", "Checks", "Answered", "Cached", "Tensors, MiB", "Pool, MiB", "Self-check"]
    return _table(headings, map(row, records), labels=3)


def _patches(engine: str) -> str:
    rows = (
        [f"`{patch.name}`", f"`{patch.releases}`" if patch.releases else "any", patch.why, patch.until]
        for patch in patches.indexfuse_patches(engine)
    )
    return _table(["Patch", "Releases", "Why it exists", "It can go when"], rows, labels=4)


def _metrics() -> str:
    rows = (
        [f"`{metric.name}`", ", ".join(f"`{label}`" for label in metric.labels), metric.meaning]
        for metric in METRICS.values()
    )
    return _table(["Metric", "Further labels", "Meaning"], rows, labels=3)


def _releases(releases: Sequence[Record], verified: Sequence[Record]) -> str:
    served = {
        (record["engine"], record["version"], family_of(read_config(find_config(record["model"]))))
        for record in verified
        if all(record["checks"].values())
    }

    def evidence(release: Record, family: Family) -> str:
        if (release["engine"], release["version"], family) in served:
            return "**served on a GPU**"
        outcome = release["patches"][f"{family.name.lower()}-indexer"]
        if outcome["state"] != "applied":
            return "runs stock"
        limits = [path for path in ("split path", "selection alone") if path == outcome["path"]]
        return ", ".join(["binds to the wheel", *limits])

    def row(release: Record) -> list[str]:
        others = [
            f"`{name}`"
            for name, outcome in release["patches"].items()
            if outcome["state"] == "applied" and not name.endswith("-indexer")
        ]
        cells = (evidence(release, family) for family in (Family.DSA, Family.V4, Family.QSA))
        return [f"{release['engine']} {release['version']}", *cells, ", ".join(others)]

    return _table(["Release", "V3.2, GLM-5.x", "V4", "QSA", "Also bound"], map(row, releases), labels=5)


def _block(name: str) -> str:
    if name.endswith(" patches"):
        return _patches(name.removesuffix(" patches"))
    if name == "releases":
        return _releases(_load("releases.json"), _load("verified.json"))
    if name == "verified":
        return _verified(_load("verified.json"))
    if name == "metrics":
        return _metrics()
    if name == "soak":
        return _soak(_load("soak.json"))
    cells = _load("results.json")["cells"]
    if name == "headline":
        whole = [cell for cell in cells if cell["suite"] == SERVING and cell["mode"] == FULL]
        dsa = [cell for cell in whole if _serving_table_of(cell) == SERVING]
        return _serving(dsa, _SERVING_FIGURES["ratios"])
    if name == "summary":
        return _summary(_summarised(cells))
    if name == "ranks":
        return _ranks([cell for cell in cells if cell["suite"] == name])
    table, _, figure = name.rpartition(" ")
    if figure in _SERVING_FIGURES:
        wanted = [cell for cell in cells if cell["suite"] == SERVING and _serving_table_of(cell) == table]
        return _serving(wanted, _SERVING_FIGURES[figure])
    return _suite([cell for cell in cells if cell["suite"] == name])


def rendered(page: Path) -> str:
    return _BLOCK.sub(lambda match: match[1] + _block(match[2]) + match[3], page.read_text(encoding="utf-8"))


def main() -> None:
    for page in PAGES:
        page.write_text(rendered(page), encoding="utf-8")
    chart.draw(_summarised(_load("results.json")["cells"]), ROOT / "docs" / "ratios.png")


if __name__ == "__main__":
    main()
