"""What each GPU gets, from its compute capability and the settings."""

from types import SimpleNamespace

import pytest
import torch

from indexfuse.hooks import Host, PatchContext, Unsupported
from indexfuse.indexer.config import read_config
from indexfuse.kernels.common import launch
from indexfuse.patches.common.choice import is_portable, scores_too
from indexfuse.settings import Settings
from indexfuse.tools.models.small import find_config


@pytest.fixture
def plan(monkeypatch):
    def plan(model, arch, *, hip=None, **settings):
        major, minor = divmod(arch, 10)
        properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=1)
        monkeypatch.setattr(launch, "INTERPRETED", False)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, minor))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        context = PatchContext(Host("1", read_config(find_config(model))), Settings(**settings))
        mode = "selection" if not scores_too(context) else "portable" if is_portable(context) else "whole"
        return mode, launch.target_of(torch.device("cuda")).arch

    yield plan
    launch.pose_as_ampere(False)


@pytest.mark.parametrize(
    ("model", "arch", "options", "expected"),
    [
        ("glm-5", 90, {}, ("whole", 90)),
        ("glm-5", 80, {}, ("portable", 80)),
        ("glm-5", 89, {}, ("portable", 89)),
        ("glm-5", 90, {"portable": True}, ("portable", 80)),
        ("glm-5", 120, {}, ("selection", 120)),
        ("glm-5", 90, {"hip": "7.0"}, ("selection", 0)),
        ("qwen-qsa", 80, {}, ("selection", 80)),
        ("qwen-qsa", 90, {"portable": True}, ("selection", 80)),
    ],
)
def test_the_mode_and_the_kernels_follow_the_gpu(plan, model, arch, options, expected):
    assert plan(model, arch, **options) == expected


def test_blackwell_cannot_pose_as_ampere(plan):
    with pytest.raises(Unsupported, match="INDEXFUSE_PORTABLE"):
        plan("glm-5", 100, portable=True)
