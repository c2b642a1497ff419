import pytest

from indexfuse.hooks import Host
from indexfuse.hooks.patcher import Patcher, State
from indexfuse.patches import sglang, vllm
from indexfuse.settings import Settings
from tests.indexer.grouped_support import QSA, V4
from tests.indexer.support import GLM5, V32


@pytest.mark.parametrize("patch", [sglang.dsa_indexer.PATCH, vllm.dsa_indexer.PATCH], ids=["sglang", "vllm"])
@pytest.mark.parametrize(
    ("architecture", "config", "named"),
    [
        ("DeepseekV4ForCausalLM", V4, "DeepSeek-V4 indexer, which runs stock"),
        ("Qwen4ExpForCausalLM", QSA, "QSA indexer, which runs stock"),
        ("DeepseekV41ForCausalLM", V4 | {"model_type": "deepseek_v41"}, "DeepseekV41ForCausalLM: deepseek_v41"),
        ("Glm5NextForCausalLM", GLM5 | {"index_kpool": 4}, "Glm5NextForCausalLM: index_kpool is 4"),
        ("NewForCausalLM", V32, "NewForCausalLM is not handled"),
    ],
)
def test_an_indexer_that_stays_stock_is_named(patch, architecture, config, named):
    outcome = Patcher().apply(patch, Host("1.0.1", config | {"architectures": [architecture]}), Settings())
    # A failure would stop the deterministic modes that stock offers for V4 and QSA.
    state = State.NOT_NEEDED if config in (V4, QSA) else State.FAILED
    assert (outcome.state, named in outcome.detail) == (state, True)
