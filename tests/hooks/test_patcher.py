import importlib

import pytest

from indexfuse.hooks import Host, NotNeeded, Unsupported
from indexfuse.hooks.patcher import Outcome, Patcher, State, in_range
from indexfuse.settings import Settings, SettingsError
from tests.hooks.support import raising, tagging_patch


@pytest.fixture
def host(write):
    write("toy.py", "def left(): return []\ndef right(): return []")
    return importlib.import_module("toy")


@pytest.fixture
def patcher():
    return Patcher()


def apply(patcher, patch, version="1.0", **settings):
    return patcher.apply(patch, Host(version), Settings(**settings))


def test_applying_twice_applies_once(host, patcher):
    patch = tagging_patch("a", "toy:left", "toy:right", then=lambda context: context.note("fused"))
    assert [str(apply(patcher, patch)) for _ in range(2)] == ["a applied (fused)"] * 2
    assert host.left() == host.right() == ["a"]


@pytest.mark.parametrize(
    ("fields", "state", "detail"),
    [
        ({"then": raising(NotNeeded("dense model"))}, State.NOT_NEEDED, "dense model"),
        ({"then": raising(Unsupported("FP4 cache"))}, State.FAILED, "FP4 cache"),
        ({"then": raising(KeyError("size"))}, State.FAILED, "KeyError: 'size'"),
        ({"then": lambda context: context.require("toy:gone")}, State.FAILED, "toy:gone was not found"),
        (
            {"then": lambda context: context.wrap("toy:right")(lambda call, x: 0)},
            State.FAILED,
            "no parameter x",
        ),
        # A built-in type passes the checks, but refuses the installation.
        (
            {"then": lambda context: context.wrap("builtins:str.upper")(lambda call: 0)},
            State.FAILED,
            "immutable",
        ),
        ({"target": "toy:Gone"}, State.FAILED, "toy:Gone was not found"),
        ({"releases": "<1"}, State.NOT_NEEDED, "only for toy <1"),
    ],
)
def test_whole_or_nothing(host, patcher, fields, state, detail):
    apply(patcher, tagging_patch("earlier", "toy:left"))
    outcome = apply(patcher, tagging_patch("a", "toy:left", "toy:right", **fields))
    assert outcome.state is state
    assert detail in outcome.detail
    assert (host.left(), host.right()) == (["earlier"], [])


def test_a_settings_error_is_not_a_fallback(host, patcher):
    with pytest.raises(SettingsError, match="basis"):
        apply(patcher, tagging_patch("a", "toy:left", then=raising(SettingsError("basis"))))
    assert host.left() == []


def test_a_skipped_patch_gets_another_try(host, patcher):
    patch = tagging_patch("a", "toy:left")
    assert (apply(patcher, patch, skip={"a"}).state, host.left()) == (State.LEFT_OUT, [])
    assert (apply(patcher, patch).state, host.left()) == (State.APPLIED, ["a"])


def test_undo_goes_backwards_and_takes_later_patches_along(host, patcher):
    stock = host.left
    patches = [tagging_patch(name, "toy:left") for name in "abc"]
    for patch in patches:
        apply(patcher, patch)
    patcher.undo(["b"])
    assert (host.left(), list(patcher.outcomes)) == (["a"], ["a"])
    apply(patcher, patches[2])
    assert host.left() == ["a", "c"]
    patcher.undo()
    assert (host.left, patcher.outcomes) == (stock, {})


@pytest.mark.parametrize(
    ("version", "untested"), [("1.0", False), ("1.0+cu130", False), ("1.1", True), ("dev", True)]
)
def test_an_untested_release_is_patched_and_marked(host, patcher, version, untested):
    assert apply(patcher, tagging_patch("a", "toy:left"), version) == Outcome("a", State.APPLIED, "", untested)


@pytest.mark.parametrize(
    ("version", "inside"),
    [
        ("0.29.1", False),
        ("0.30.0rc1", True),
        ("0.32.0.post1+cu130", True),
        ("0.33.0.dev4", False),
        ("dev", False),
    ],
)
def test_release_ranges(version, inside):
    assert in_range(version, ">=0.30,<0.33") is inside


@pytest.mark.parametrize(
    ("name", "target", "tested", "message"),
    [
        ("a", "toy.left", "", "must look like"),
        ("a", "toy:left", "1.0", "Invalid specifier"),
        *[(name, "toy:left", "", "lower case") for name in ("Upper", "a,b", "")],
    ],
)
def test_a_malformed_patch_is_refused(name, target, tested, message):
    with pytest.raises(ValueError, match=message):
        tagging_patch(name, target, tested=tested)
