"""The child processes, on toy folders. `json` stands for an engine that is installed."""

import fcntl
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

CONFTEST = """
    from tests.patches.children import Parent

    def pytest_addoption(parser):
        parser.addoption("--in-process")

    def pytest_configure(config):
        folders = [config.rootpath / "json", config.rootpath / "more/absent"]
        config.pluginmanager.register(Parent(config, folders))
"""
TOY = """
    import logging, os, pathlib, pytest

    with pathlib.Path("imports").open("a") as imports:
        print(os.getpid(), file=imports)

    @pytest.fixture(scope="module")
    def shared():
        return []

    @pytest.fixture
    def broken():
        yield
        raise OSError("in teardown")

    def test_fails():
        print("printed")
        logging.warning("logged")
        assert 1 + 1 == 3

    def test_crashes():
        print("last words")
        os._exit(7)

    @pytest.mark.chosen
    @pytest.mark.skipif(False, reason="never")
    def test_sees_no_gpu():
        assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["TRITON_INTERPRET"]) == ("", "1")

    @pytest.mark.skipif(True, reason="a toy reason")
    def test_skips(): ...

    def test_teardown(broken): ...

    class TestGroup:
        @pytest.mark.parametrize("earlier", [0, 1])
        def test_shares(self, shared, earlier):
            assert len(shared) == earlier
            shared.append(None)
"""
PYTEST = [sys.executable, "-m", "pytest", "-q", "--junitxml=report.xml"]


@pytest.fixture
def run(write, tmp_path, monkeypatch):
    """Runs pytest on the toy. Returns its output, and what went wrong in each test."""
    write("pytest.ini", "[pytest]\nmarkers = chosen")
    write("conftest.py", CONFTEST)
    write("json/test_toy.py", TOY)
    write("more/absent/test_absent.py", "import absent")
    write("test_plain.py", "import sys\ndef test_plain(): assert 'test_toy' not in sys.modules")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def run_pytest(*arguments):
        output = subprocess.run([*PYTEST, *arguments], capture_output=True, text=True, timeout=120).stdout
        cases = ElementTree.parse("report.xml").iter("testcase")
        return output, {case.get("name"): [problem.tag for problem in case] for case in cases}

    return run_pytest


@pytest.mark.parametrize("options", [[], ["-p", "xdist.plugin", "--numprocesses=2", "--dist=worksteal"]])
def test_each_test_has_its_own_report_and_a_crash_costs_only_one(run, options):
    output, problems = run("-ra", "-k", "not shares", *options)
    assert problems == {
        **{"test_fails": ["failure"], "test_crashes": ["failure"], "test_teardown": ["error"]},
        **{"test_skips": ["skipped"], "more.absent.test_absent": ["skipped"]},
        **{"test_sees_no_gpu": [], "test_plain": []},
    }
    pytest.LineMatcher(output.splitlines()).fnmatch_lines(
        ["*_ test_fails _*", ">*assert 1 + 1 == 3", "*Captured stdout call*", "printed", "WARNING*logged"]
    )
    pytest.LineMatcher(output.splitlines()).fnmatch_lines(
        ["*_ test_crashes _*", "the json process crashed with exit status 7", "*stdout call*", "last words"]
    )
    assert "a toy reason" in output
    assert "absent is not installed" in output


@pytest.mark.parametrize(
    ("selection", "names"),
    [
        (["json/test_toy.py::TestGroup::test_shares[0]"], ["test_shares[0]"]),
        (["json", "-k", "TestGroup"], ["test_shares[0]", "test_shares[1]"]),
        (["json", "-m", "chosen"], ["test_sees_no_gpu"]),
    ],
)
def test_selected_tests_share_one_child_and_its_fixtures(run, tmp_path, selection, names):
    assert run(*selection)[1] == {name: [] for name in names}
    assert len((tmp_path / "imports").read_text().split()) == 1


def test_other_tests_start_no_child(run, tmp_path):
    assert run("test_plain.py")[1] == {"test_plain": []}
    assert not (tmp_path / "imports").exists()


def test_in_process_imports_the_tests_here(run):
    assert run("--in-process=json", "-k", "plain")[1]["test_plain"] == ["failure"]


@pytest.mark.parametrize(
    ("source", "expected", "outcome"),
    [
        ("import a_missing_module", "No module named 'a_missing_module'", "error"),
        ("import os; print('last words'); os._exit(7)", "last words", "error"),
        ("import pytest; pytest.skip('not today', allow_module_level=True)", "not today", "skipped"),
    ],
)
def test_what_stops_a_files_collection_is_shown(run, write, source, expected, outcome):
    write("json/test_broken.py", source)
    output, problems = run("-rs", "json/test_broken.py")
    assert (expected in output, problems) == (True, {"json.test_broken": [outcome]})


def test_a_busy_child_ends_with_a_killed_parent(run, write, tmp_path):
    write(
        "json/test_busy.py",
        """
        import fcntl, time

        def test_busy():
            with open("lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                print("locked")
                time.sleep(60)
        """,
    )
    with subprocess.Popen([*PYTEST, "-s", "json/test_busy.py"], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "locked\n"
        parent.kill()
    killed = time.monotonic()
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert time.monotonic() - killed < 30
