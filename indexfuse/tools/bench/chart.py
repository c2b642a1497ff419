"""Draws each case's ratio, one dot for each engine and model."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FORMATS = (".png", ".svg", ".pdf")
COLOURS = ("#0072b2", "#d55e00", "#009e73")
MARKERS = "oDs^v"


def check_destination(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install 'indexfuse[bench]'.")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot writes {', '.join(FORMATS)}, and {path.name} is none of them.")


def _distinct(cells: Sequence[dict[str, Any]], *keys: str) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(tuple(cell[key] for key in keys) for cell in cells))


def draw(cells: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows, baselines, models = (
        _distinct(cells, "suite", "case"),
        _distinct(cells, "baseline"),
        _distinct(cells, "model"),
    )
    figure = Figure(figsize=(8, 1.6 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for baseline, model in _distinct(cells, "baseline", "model"):
        series = [cell for cell in cells if (cell["baseline"], cell["model"]) == (baseline, model)]
        axes.scatter(
            [cell["stock_us"] / cell["ours_us"] for cell in series],
            [rows.index((cell["suite"], cell["case"])) for cell in series],
            color=COLOURS[baselines.index((baseline,)) % len(COLOURS)],
            marker=MARKERS[models.index((model,)) % len(MARKERS)],
            s=28,
            alpha=0.85,
            zorder=3,
            label=f"{baseline}, {model}",
        )
    for index in range(1, len(rows)):
        if rows[index][0] != rows[index - 1][0]:
            axes.axhline(index - 0.5, color="0.6", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [f"{suite}: {case}" for suite, case in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("stock time / indexfuse time (above 1, indexfuse is faster)")
    axes.set_title(f"One indexer layer, {' or '.join(gpu for (gpu,) in _distinct(cells, 'gpu'))}")
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
