import pytest

from indexfuse.hooks import Host, Unsupported
from indexfuse.hooks.patcher import Patcher, State
from indexfuse.patches import sglang, vllm
from indexfuse.patches.common.conditions import check_model
from indexfuse.settings import Settings
from tests.indexer.grouped_support import QSA, V4
from tests.indexer.support import GLM5, V32


@pytest.mark.parametrize("engine", [sglang, vllm], ids=["sglang", "vllm"])
@pytest.mark.parametrize(
    ("architecture", "config", "named"),
    [
        ("DeepseekV41ForCausalLM", V4 | {"model_type": "deepseek_v41"}, "DeepseekV41ForCausalLM: deepseek_v41"),
        ("Glm5NextForCausalLM", GLM5 | {"index_kpool": 4}, "Glm5NextForCausalLM: index_kpool is 4"),
        ("DeepseekV32ForCausalLM", V32 | {"model_type": "dots3_note"}, "dots3_note is not a model"),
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


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("DeepseekV32ForCausalLM", V32), ("DeepseekV4ForCausalLM", V4), ("Qwen4ExpForCausalLM", QSA)],
)
@pytest.mark.parametrize("kind", ["linear", "llama3", "ntk", "proportional"])
def test_a_table_that_only_the_engine_can_build_is_served(architecture, config, kind):
    named = config | {"architectures": [architecture]}
    scaled = named | {"rope_scaling": {"rope_type": kind, "factor": 4.0}, "max_position_embeddings": 2**25}
    assert check_model(scaled) == check_model(named)


@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ({"rope_type": "longrope"}, "longrope"),
        ({"rope_type": "dynamic"}, "dynamic"),
        ({"rope_type": "linear", "factor": [2.0, 4.0]}, "a list"),
        ({"mrope_section": [11, 11, 10]}, "mrope_section"),
    ],
)
def test_a_table_that_a_position_alone_does_not_index_stays_stock(scaling, cause):
    with pytest.raises(Unsupported, match=cause):
        check_model(V32 | {"architectures": ["DeepseekV32ForCausalLM"], "rope_scaling": scaling})
