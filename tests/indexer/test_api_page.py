import re

import indexfuse
from tests.support import ROOT, counting

PAGE = ROOT / "docs" / "api.md"


def test_the_example_runs_the_kernels_and_prints_what_it_says(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    with counting() as counted:
        exec(compile(example, PAGE, "exec"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)
    assert (counted.prepare_launches, counted.score_launches, counted.select_launches) == (2, 1, 1)


def test_every_public_name_is_on_the_page():
    page = PAGE.read_text(encoding="utf-8")
    assert [name for name in indexfuse.__all__ if f"`{name}" not in page] == []
