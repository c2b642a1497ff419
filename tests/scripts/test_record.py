import json
import shutil

import pytest

from scripts import record, render


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(render, "BENCHMARKS", shutil.copytree(record.BENCHMARKS, tmp_path / "benchmarks"))
    return render.BENCHMARKS


def stored(folder, name):
    content = json.loads((folder / name).read_text())
    return content["cells"] if name == "results.json" else content


def file_outputs(folder, *outputs):
    paths = [folder.parent / f"{number}.json" for number in range(len(outputs))]
    for path, output in zip(paths, outputs, strict=True):
        path.write_text(json.dumps(output))
    record.file_records(paths, folder)


def is_untouched(folder):
    return all(path.read_bytes() == (record.BENCHMARKS / path.name).read_bytes() for path in folder.iterdir())


def test_no_two_stored_records_count_as_one_setup(folder):
    file_outputs(folder)
    assert is_untouched(folder)


@pytest.mark.parametrize(
    ("name", "as_written", "another_setup"),
    [
        ("results.json", lambda cell: {"cells": [cell]}, {"mode": "another"}),
        ("verified.json", lambda run: [run], {"version": "9.0"}),
        ("soak.json", lambda summary: summary, {"ranks": 16}),
    ],
)
def test_a_rerun_takes_its_records_place_and_another_setup_is_added(folder, name, as_written, another_setup):
    first, second, *rest = stored(folder, name)
    rerun, added = second | {"gpu": "NVIDIA B200"}, first | another_setup
    file_outputs(folder, as_written(added), as_written(rerun))
    assert stored(folder, name) == [first, rerun, *rest, added]


@pytest.mark.parametrize("output", [{"problems": []}, [1], {"cells": [{"suite": "decode"}]}])
def test_a_file_of_another_kind_is_named_and_nothing_is_written(folder, output):
    with pytest.raises(SystemExit, match=r"1\.json is not what bench"):
        file_outputs(folder, stored(folder, "soak.json")[0] | {"ranks": 16}, output)
    assert is_untouched(folder)


def test_a_run_without_a_gpu_replaces_nothing(folder):
    with pytest.raises(SystemExit, match="without a GPU"):
        file_outputs(folder, [stored(folder, "verified.json")[-1] | {"gpu": "none"}])
    assert is_untouched(folder)


def test_a_cell_of_a_newer_release_stands_under_that_release(folder):
    cell = next(c for c in stored(folder, "results.json") if c["suite"] == "decode" and "vllm" in c["baseline"])
    file_outputs(folder, {"cells": [cell | {"baseline": "vllm 9.0", "stock_us": 1234.5}]})
    page = folder.parent / "page.md"
    page.write_text("<!-- generated: decode -->\n<!-- end -->")
    headings, _, *rows = (line.split("|") for line in render.rendered(page).splitlines()[1:-1])
    column = [row[headings.index(" vllm 9.0 ")].strip() for row in rows]
    assert [figure for figure in column if figure] == ["1234.5"]
