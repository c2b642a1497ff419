import pytest

from indexfuse.hooks import Host
from indexfuse.hooks.patcher import Patcher, State
from indexfuse.patches import sglang, vllm
from indexfuse.settings import Settings
from tests.indexer.grouped_support import QSA, V4
from tests.indexer.support import GLM5, V32


@pytest.mark.parametrize("engine", [sglang, vllm], ids=["sglang", "vllm"])
@pytest.mark.parametrize(
    ("architecture", "config", "named"),
    [
        ("DeepseekV41ForCausalLM", V4 | {"model_type": "deepseek_v41"}, "DeepseekV41ForCausalLM: deepseek_v41"),
        ("Glm5NextForCausalLM", GLM5 | {"index_kpool": 4}, "Glm5NextForCausalLM: index_kpool is 4"),
        ("Qwen4ExpForCausalLM", QSA | {"indexer_compress_ratio": 8}, "indexer_compress_ratio is 8"),
        *(("NewForCausalLM", config, "NewForCausalLM is not handled") for config in (V32, V4, QSA)),
    ],
)
def test_an_indexer_that_stays_stock_is_named_once(engine, architecture, config, named):
    host = Host("1.0.1", config | {"architectures": [architecture]})
    outcomes = [
        Patcher().apply(patch, host, Settings()) for patch in engine.PATCHES if patch.name.endswith("-indexer")
    ]
    (needed,) = (outcome for outcome in outcomes if outcome.state is not State.NOT_NEEDED)
    assert (needed.state, named in needed.detail) == (State.FAILED, True)


def test_qsas_steady_mix_stays_out_with_its_indexer():
    host, patcher = Host("1.0.1", QSA | {"architectures": ["Qwen4ExpForCausalLM"]}), Patcher()
    for patch in sglang.PATCHES:
        if patch.name in ("qsa-indexer", "qsa-steady-mix"):
            patcher.apply(patch, host, Settings(skip=frozenset({"qsa-indexer"})))
    assert (
        str(patcher.outcomes["qsa-steady-mix"])
        == "qsa-steady-mix not needed (it needs qsa-indexer, which is not in place)"
    )
