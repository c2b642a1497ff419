"""What each GPU gets, from its compute capability, the engine's arguments and the settings."""

from types import SimpleNamespace

import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.hooks import Unsupported
from indexfuse.kernels.common import launch
from indexfuse.patches.common import choice
from indexfuse.patches.common.choice import Gpu, Setup, choose_mode
from indexfuse.settings import Settings, SettingsError
from indexfuse.tools.models.small import find_config


def mode_of(model="glm-5", arch=90, setup=None, **settings):
    gpu = Gpu(arch // 10, launch.Target(arch, 132))
    return choose_mode(
        IndexerSpec.from_config(find_config(model)), gpu, Setup(**setup or {}), Settings(**settings)
    )


@pytest.mark.parametrize(("hip", "expected"), [(None, (9, 90)), ("7.0", (0, 0))])
def test_rocm_is_not_taken_for_hopper(monkeypatch, hip, expected):
    for module in (launch, choice):
        monkeypatch.setattr(module, "INTERPRETED", False)
    monkeypatch.setattr(choice, "target_of", launch.target_of.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", hip)
    properties = SimpleNamespace(major=9, minor=0, multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    gpu = choice.gpu_of(torch.device("cuda"))
    assert (gpu.generation, gpu.target.arch) == expected


@pytest.mark.parametrize(
    ("model", "arch", "settings", "expected"),
    [
        ("glm-5", 90, {}, ("fused", False, 90)),
        ("glm-5", 90, {"split": True}, ("split path", False, 90)),
        ("glm-5", 90, {"selection_only": True}, ("selection alone", False, 90)),
        ("glm-5", 80, {}, ("fused", True, 80)),
        ("glm-5", 89, {}, ("fused", True, 89)),
        ("glm-5", 90, {"portable": True}, ("fused", True, 80)),
        ("glm-5", 120, {}, ("selection alone", False, 120)),
        ("glm-5", 0, {}, ("selection alone", False, 0)),
        ("qwen-qsa", 90, {}, ("the engine's front", False, 90)),
        ("qwen-qsa", 90, {"split": True}, ("selection alone", False, 90)),
        ("qwen-qsa", 80, {}, ("selection alone", False, 80)),
        ("qwen-qsa", 90, {"portable": True}, ("selection alone", False, 80)),
    ],
)
def test_the_mode_and_the_kernels_follow_the_gpu(model, arch, settings, expected):
    mode = mode_of(model, arch, **settings)
    assert (mode.path, mode.portable, mode.target.arch) == expected


def test_blackwell_cannot_pose_as_ampere():
    with pytest.raises(Unsupported, match="INDEXFUSE_PORTABLE"):
        mode_of(arch=100, portable=True)


def test_shared_pages_keep_stocks_basis():
    shared = {"stock_hadamard": True, "shares_pages": "--enable-lmcache"}
    assert mode_of(setup=shared).hadamard is True
    assert mode_of(setup={"stock_hadamard": True}, hadamard=False).hadamard is False
    with pytest.raises(SettingsError, match="shared through --enable-lmcache"):
        mode_of(setup=shared, hadamard=False)


def test_scratch_stays_within_what_the_engine_reserved():
    assert [mode_of(setup={"reserved_bytes": mib << 20}).scratch_bytes >> 20 for mib in (64, 512)] == [64, 256]
