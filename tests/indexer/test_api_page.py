import re

import pytest

import indexfuse
from tests.support import ROOT, counting

PAGE = ROOT / "docs" / "api.md"


@pytest.mark.parametrize(("page", "prepares"), [(PAGE, 2), (PAGE.with_name("grouped-indexers.md"), 1)])
def test_the_example_runs_the_kernels_and_prints_what_it_says(capsys, page, prepares):
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    with counting() as counted:
        exec(compile(example, page, "exec"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)
    assert (counted.prepare_launches, counted.score_launches, counted.select_launches) == (prepares, 1, 1)


def test_every_public_name_is_on_the_page():
    page = PAGE.read_text(encoding="utf-8")
    assert [name for name in indexfuse.__all__ if f"`{name}" not in page] == []
