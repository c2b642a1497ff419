"""SGLang's real launcher for Ray. Ray itself is absent, and what it does to an argument is a pickle."""

import pickle
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from indexfuse.hooks import Host
from indexfuse.hooks.patcher import Patcher, State
from indexfuse.patches.sglang.fixes import ray_actors
from indexfuse.plugin.entry import startup_of
from indexfuse.settings import Settings
from tests.patches.sglang import support  # noqa: F401
from tests.support import run_python

IN_THE_ACTOR = """
    import os, pickle, sys
    from indexfuse.plugin.entry import startup_of
    arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
    print(arguments, startup_of.cache_info().currsize, startup_of("sglang").settings())
"""


@pytest.fixture
def launcher(monkeypatch):
    for name in ("ray", "ray.util", "ray.util.placement_group", "ray.util.scheduling_strategies"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    from sglang.srt.ray import engine

    startup_of("sglang").patcher.undo()
    yield engine
    for name in [name for name in sys.modules if name.startswith("sglang.srt.ray")]:
        del sys.modules[name]
    del sys.modules["sglang.srt"].ray


def test_an_actor_gets_the_plugin_and_the_launchers_settings(launcher, monkeypatch):
    patcher, asks_for_ray = Patcher(), SimpleNamespace(use_ray=True)
    assert not ray_actors.reaches_every_worker(asks_for_ray)
    assert patcher.apply(ray_actors.PATCH, Host("1.0.1"), Settings()).state is State.APPLIED
    assert ray_actors.reaches_every_worker(asks_for_ray)
    monkeypatch.setenv("INDEXFUSE_ENABLE", "1")
    monkeypatch.setenv("INDEXFUSE_SCRATCH_MIB", "64")
    launcher._create_scheduler_actor(mock.MagicMock(), 0, 0, "arguments", None, 0, 0, 0, "", "")
    sent = pickle.dumps(launcher.SchedulerActor.options().remote.call_args.kwargs["server_args"])
    own = {"INDEXFUSE_ENABLE": None, "INDEXFUSE_SCRATCH_MIB": "32", "INDEXFUSE_STRICT": "1"}
    actor = run_python("-c", IN_THE_ACTOR, sent.hex(), **own)
    assert actor.stdout.strip() == f"arguments 1 {Settings(enable=True, strict=True, scratch_mib=64)}"
    assert "INDEXFUSE_SCRATCH_MIB differs" in actor.stderr


@pytest.mark.parametrize(("deterministic", "channels"), [("1", "1"), ("0", "32")])
def test_an_actor_adds_in_the_launchers_order_in_the_deterministic_mode(monkeypatch, deterministic, channels):
    monkeypatch.setenv("SGLANG_ENABLE_DETERMINISTIC_INFERENCE", deterministic)
    monkeypatch.setenv("NCCL_MAX_NCHANNELS", "1")
    sent = pickle.dumps(ray_actors._WithPlugin("arguments")).hex()
    script = IN_THE_ACTOR + '    print(os.environ["NCCL_MAX_NCHANNELS"])'
    assert run_python("-c", script, sent, NCCL_MAX_NCHANNELS="32").stdout.split()[-1] == channels


def test_without_ray_nothing_of_it_is_imported():
    outcome = Patcher().apply(ray_actors.PATCH, Host("1.0.1"), Settings())
    assert (outcome.state, "ray" in sys.modules) == (State.NOT_NEEDED, False)
