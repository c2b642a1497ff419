import json

import pytest
import torch
from rich.console import Console

from indexfuse.tools.bench import chart, command
from indexfuse.tools.bench.cases import SUITES
from indexfuse.tools.cli import main
from scripts import render
from tests.support import ROOT

CELLS = json.loads((ROOT / "benchmarks/results.json").read_text())["cells"]


@pytest.mark.parametrize("page", render.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_recorded_figures(page):
    assert render.rendered(page) == page.read_text(encoding="utf-8"), "Run `make docs`."


@pytest.mark.parametrize("suite", SUITES)
def test_every_case_has_a_recorded_figure_for_each_default_model(suite):
    recorded = {(cell["model"], cell["case"]) for cell in CELLS if cell["suite"] == suite}
    models = command.choose_suites([suite], [])[suite]
    assert recorded == {(model, case.name) for model in models for case in SUITES[suite]}


def test_the_table_gives_ratios_and_their_geometric_mean(capsys):
    names = {"suite": "decode", "model": "glm-5", "case": "1x8K", "gpu": "H100"}
    cells = [{**names, "stock_us": stock, "ours_us": 10.0, "spread": 0.024} for stock in (5.0, 80.0)]
    Console(width=140).print(command.table(cells, "none"))
    title, _, *rows = capsys.readouterr().out.splitlines()
    assert "its split path" in title
    assert [row.split()[-2:] for row in rows] == [["0.50", "±2.4%"], ["8.00", "±2.4%"], ["mean", "2.00"]]


def test_the_chart_names_each_case_and_baseline(tmp_path):
    chart.draw(CELLS, tmp_path / "chart.svg")
    drawing = (tmp_path / "chart.svg").read_text()
    assert all(cell["case"] in drawing and cell["baseline"] in drawing for cell in CELLS)


def test_a_chart_in_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"chart\.txt"):
        chart.check_destination(tmp_path / "chart.txt")


def test_without_a_gpu_bench_refuses_and_keeps_earlier_results(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    results = tmp_path / "results.json"
    results.write_text("earlier")
    assert main(["bench", "--json", str(results)]) == 2
    assert "GPU" in capsys.readouterr().err
    assert results.read_text() == "earlier"
