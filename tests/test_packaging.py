"""What people install: a wheel, or a git URL."""

import configparser
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import indexfuse
from tests.support import ROOT

IMPORT_EVERYTHING = """
import importlib, pkgutil
for name in ("indexfuse.tools.verify", "indexfuse.kernels"):
    for found in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        print(importlib.import_module(found.name).__file__)
"""
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
# The build uses this environment's setuptools, so these tests need no registry.
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, cwd, **variables):
    # Inside a git hook, the GIT_ variables would point every git command at the real repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree, committed to a repository of its own: setuptools litters where it builds."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *arguments, cwd=copy, GIT_CONFIG_GLOBAL=os.devnull)
    return copy


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, checkout, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_is_pure_python_and_complete(wheel, checkout):
    assert wheel.name == f"indexfuse-{indexfuse.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == set(run("git", "ls-files", "indexfuse", cwd=checkout).splitlines())
    data = {name for name in packed if not name.endswith(".py")}
    configs = {
        name for name in data if name.startswith("indexfuse/tools/models/configs/") and name.endswith(".json")
    }
    assert configs
    assert "indexfuse/py.typed" in data


def test_the_wheel_has_the_entry_points(wheel):
    groups = configparser.ConfigParser()
    groups.read_string(
        zipfile.Path(wheel, f"indexfuse-{indexfuse.__version__}.dist-info/entry_points.txt").read_text()
    )
    assert {group: dict(groups[group]) for group in groups.sections()} == {
        "console_scripts": {"indexfuse": "indexfuse.tools.cli:main"},
        "sglang.srt.plugins": {"indexfuse": "indexfuse.plugin.entry:register_sglang"},
        "vllm.general_plugins": {"indexfuse": "indexfuse.plugin.entry:register_vllm"},
    }


def test_git_ignores_what_a_build_leaves(wheel, checkout):
    assert run("git", "status", "--porcelain", cwd=checkout) == ""


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installation_runs_outside_the_checkout(source, wheel, checkout, tmp_path):
    site = tmp_path / "site"
    requirement = wheel if source == "wheel" else f"git+{checkout.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", site, requirement, cwd=tmp_path)

    def python(*arguments):
        return run(sys.executable, *arguments, cwd=tmp_path, PYTHONPATH=str(site))

    assert indexfuse.__version__ in python("-m", "indexfuse", "--version")
    assert indexfuse.__version__ in python(site / "bin/indexfuse", "--version")
    files = python("-c", IMPORT_EVERYTHING).splitlines()
    # A development install must not stand in for a module that the package lacks.
    assert files
    assert [file for file in files if not file.startswith(str(site))] == []
