import copy
import json
import weakref

import pytest
import torch
import transformers

from indexfuse import IndexerSpec, UnsupportedModelError
from indexfuse.indexer.config import MAX_CONFIG_BYTES
from indexfuse.indexer.rope import Rope
from indexfuse.kernels.common.layout import Encoding
from tests.indexer.grouped_support import QSA, V4
from tests.indexer.support import GLM5, SMALL, V32, YARN
from tests.support import DEVICE

V32_SPEC = IndexerSpec(7168, 1536, 64, 2048, Rope(1e4, 163840, 40.0, 4096), Encoding())
GLM5_SPEC = IndexerSpec(6144, 2048, 32, 2048, Rope(1e6, 202752), Encoding(rope_interleaved=True))
UNTYPED_GLM = {"model_type": None, "architectures": ["GlmMoeDsaForCausalLM"]}
families = pytest.mark.parametrize("config", [V32, V4, QSA], ids=["dsa", "v4", "qsa"])
models = pytest.mark.parametrize(("config", "spec"), [(V32, V32_SPEC), (GLM5, GLM5_SPEC)], ids=["v32", "glm5"])


@models
def test_every_form_of_a_config_gives_the_real_sizes(config, spec, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    parsed.save_pretrained(tmp_path / "saved")
    nested = {"model_type": "multimodal", "hidden_size": 1024, "text_config": config}
    for form in (config, nested, path, str(path), tmp_path, parsed, tmp_path / "saved"):
        assert IndexerSpec.from_config(form) == spec, form


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_saved_by_windows_editors(encoding, tmp_path):
    text = json.dumps(V32 | {"_name_or_path": "深度求索"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert IndexerSpec.from_config(tmp_path) == V32_SPEC


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 5e4, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_theta": 5e4, "rope_scaling": {"rope_type": "deepseek_yarn", "type": "yarn", **YARN}},
        {"rope_scaling": None, "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, **YARN}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}},
    ],
    ids=["old", "engine", "new", "scaling-added-to-new"],
)
def test_old_and_new_rope_keys_agree(keys):
    assert IndexerSpec.from_config(V32 | keys).rope == Rope(5e4, 163840, 40.0, 4096)


@pytest.mark.parametrize(
    ("config", "flag", "interleaved"),
    [
        (V32, None, False),
        (GLM5 | UNTYPED_GLM, None, True),
        (V32, True, True),
        (GLM5, None, True),
        (GLM5, False, False),
    ],
)
def test_the_rope_layout_follows_its_flag_and_then_the_model(config, flag, interleaved):
    spec = IndexerSpec.from_config(config | {"indexer_rope_interleave": flag})
    assert spec.encoding.rope_interleaved is interleaved


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no file"),
        (b"", "not valid JSON"),
        (b'{"index_topk": 2048,', "not valid JSON"),
        (b"\x80\x81\x82\x83", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b" " * (MAX_CONFIG_BYTES + 1), "larger than 16 MiB"),
    ],
    ids=["absent", "empty", "cut-off", "binary", "deep", "list", "oversized"],
)
def test_a_broken_file_is_named_with_the_cause(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as refusal:
        IndexerSpec.from_config(tmp_path)
    assert str(tmp_path / "config.json") in str(refusal.value)


def test_other_objects_are_no_config():
    with pytest.raises(TypeError, match="config must be a path"):
        IndexerSpec.from_config(None)
    with pytest.raises(ValueError, match=r"cannot read|there is no file"):
        IndexerSpec.from_config(json.dumps(V32))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"index_topk": None}, "no index_topk"),
        ({"compress_ratios": [0, 4, 128]}, "compress_ratios.*compressed keys"),
        ({"index_kpool": 4}, "index_kpool.*pooled keys"),
        ({"index_k_norm_type": "rms"}, "index_k_norm_type"),
        ({"index_head_dim": 64}, "index_head_dim is 64"),
        ({"index_topk": 2049}, "index_topk is 2049; the limit is 2048"),
        ({"index_n_heads": 129}, "index_n_heads is 129; the limit is 128"),
        ({"qk_rope_head_dim": 48}, "48 dims.*qk_rope_head_dim"),
        ({"max_position_embeddings": 2**40}, "max_position_embeddings.*limit"),
        ({"rope_scaling": {"type": "llama3"}}, "llama3"),
        ({"rope_scaling": {"use_fope": True}}, "use_fope"),
        ({"rope_scaling": {"mrope_section": [11, 11, 10]}}, "mrope_section"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full": {"rope_theta": 1e6}}}, "rope_parameters.*between layers"),
    ],
)
def test_other_indexers_are_refused_with_the_cause(change, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        IndexerSpec.from_config(V32 | change)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("llama", "llama.*no index_topk"),
        ("glm5_next", "glm5_next.* is not a model"),
        ("hy_v4", "hy_v4 is not a model"),
    ],
)
def test_transformers_configs_of_other_models_are_refused(model_type, cause):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers release has no {model_type}")
    with pytest.raises(UnsupportedModelError, match=cause):
        IndexerSpec.from_config(transformers.AutoConfig.for_model(model_type))


REQUIRED = ["hidden_size", "q_lora_rank", "index_n_heads", "max_position_embeddings"]
INTEGER_KEYS = [*REQUIRED, "index_topk", "index_head_dim", "qk_rope_head_dim", "index_rope_dim"]
NOT_INTEGERS = ["64", 64.0, True, [64], 0, -64]
NOT_NUMBERS = ["1", True, [1], -1, float("nan"), float("inf"), 10**400]
WRONG_VALUES = {
    **dict.fromkeys(INTEGER_KEYS, NOT_INTEGERS),
    **dict.fromkeys(["rope_theta", "index_k_norm_eps"], NOT_NUMBERS),
    **dict.fromkeys(["text_config", "rope_scaling", "rope_parameters"], ("yarn", [], 0)),
    "indexer_rope_interleave": ["false", [], 2],
    "model_type": [["glm_moe_dsa"], 3],
    "index_kpool": ["1", [1]],
}
WRONG_ROPE_VALUES = {
    **dict.fromkeys(["factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"], NOT_NUMBERS),
    **dict.fromkeys(["rope_theta", "attention_factor"], NOT_NUMBERS),
    **dict.fromkeys(["type", "rope_type"], (["yarn"], 0)),
    "original_max_position_embeddings": NOT_INTEGERS,
    "truncate": ["false"],
}


@pytest.mark.parametrize("key", WRONG_VALUES)
def test_a_wrong_value_names_its_key(key):
    for value in WRONG_VALUES[key]:
        with pytest.raises(ValueError, match=f"config: {key} "):
            IndexerSpec.from_config(V32 | {key: value})


@pytest.mark.parametrize("key", WRONG_ROPE_VALUES)
def test_a_wrong_rope_value_names_its_key(key):
    for value in WRONG_ROPE_VALUES[key]:
        with pytest.raises(ValueError, match=f"config: {key} must be"):
            IndexerSpec.from_config(V32 | {"rope_scaling": V32["rope_scaling"] | {key: value}})


@pytest.mark.parametrize("key", REQUIRED)
def test_a_missing_key_is_named(key):
    with pytest.raises(ValueError, match=f"{key} is missing"):
        IndexerSpec.from_config({name: value for name, value in V32.items() if name != key})


def test_equal_specs_share_one_rope_table_while_it_is_in_use():
    config = SMALL | {"rope_theta": 12345}
    table = IndexerSpec.from_config(config).cos_sin(DEVICE)
    assert (table.shape, table.dtype) == ((163840, 64), torch.float32)
    assert IndexerSpec.from_config(config, hadamard=True).cos_sin(DEVICE.type) is table
    assert not torch.equal(IndexerSpec.from_config(SMALL).cos_sin(DEVICE), table)
    watcher = weakref.ref(table)
    del table
    assert watcher() is None


def test_a_convention_that_is_no_boolean_is_refused():
    with pytest.raises(TypeError, match="hadamard"):
        IndexerSpec.from_config(V32, hadamard="no")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (V4 | {"model_type": "deepseek_v41_text"}, "deepseek_v41_text is not"),
        (V4 | {"compress_ratios": [0, 128]}, "no layer of ratio 4"),
        (V4 | {"compress_rates": {"compressed_sparse_attention": 2}}, "is 2, not 4"),
        (V4 | {"compress_rate_csa": 8}, "compress_rate_csa is 8"),
        (V32 | {"use_compressed_indexer": True}, "compressed keys"),
        (V32 | {"model_type": "hy_v4_vl"}, "hy_v4_vl is not"),
        (V4 | {"qk_rope_head_dim": 32}, "qk_rope_head_dim is 32"),
        (V4 | {"partial_rotary_factor": 0.25}, "128 dims"),
        (QSA | {"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        (QSA | {"indexer_compress_ratio": 8}, "indexer_compress_ratio is 8"),
        (QSA | {"indexer_budget": 2050}, "indexer_budget is 2050"),
        (QSA | {"head_dim": 128}, "32 dims"),
        (QSA | {"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved"),
        (QSA | {"rope_scaling": {"mrope_section": [16, "16"]}}, "mrope_section"),
    ],
)
def test_variants_of_v4_and_qsa_are_refused_with_the_cause(config, cause):
    with pytest.raises(ValueError, match=cause):
        IndexerSpec.from_config(config)


def test_qsa_has_no_hadamard_basis():
    with pytest.raises(ValueError, match="hadamard does not apply"):
        IndexerSpec.from_config(QSA, hadamard=True)


@families
@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_scaling_extends_the_table_as_in_the_engines(config, kind):
    scaled = {"max_position_embeddings": 256, "rope_scaling": {"rope_type": kind, "factor": 4.0}}
    assert len(IndexerSpec.from_config(config | scaled).cos_sin()) == 1024


@families
def test_linear_scaling_divides_the_positions(config):
    plain = config | {"max_position_embeddings": 256, "rope_scaling": None}
    scaled = plain | {"rope_scaling": {"rope_type": "linear", "factor": 4}}
    assert torch.equal(IndexerSpec.from_config(scaled).cos_sin()[::4], IndexerSpec.from_config(plain).cos_sin())


@families
@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("scaling", [{"factor": 4}, {"factor": 4, "type": None}, {"long_factor": [2.0]}])
def test_scaling_without_a_type_is_refused(config, name, scaling):
    with pytest.raises(ValueError, match=f"{name} has .*factor but no rope_type"):
        IndexerSpec.from_config(config | {"rope_scaling": None, name: scaling})


def test_a_factor_below_one_is_not_taken_for_one():
    with pytest.raises(ValueError, match="factor must be at least 1"):
        IndexerSpec.from_config(V32 | {"rope_scaling": {"type": "yarn", "factor": 0.5}})


@families
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "dots3_note"}, "dots3_note"),
        ({"model_type": "made_up_text"}, "made_up_text"),
        ({"model_type": None, "architectures": ["NewForCausalLM"]}, "NewForCausalLM"),
    ],
)
def test_a_stranger_with_a_known_models_keys_is_refused_by_name(config, change, named):
    with pytest.raises(UnsupportedModelError, match=named):
        IndexerSpec.from_config(config | change)


@pytest.mark.parametrize(
    ("config", "model_type"),
    [(V32, None), (V32, ""), (V32, "deepseek_v3"), (QSA, None), (QSA, "qwen4_moe_text"), (QSA, "qwen4_exp")],
)
def test_no_type_and_a_familys_other_types_give_the_same_spec(config, model_type):
    assert IndexerSpec.from_config(config | {"model_type": model_type}) == IndexerSpec.from_config(config)


@pytest.mark.parametrize(
    ("config", "nulls"),
    [
        (V32 | {"rope_theta": 1e6}, {"text_config": dict.fromkeys(V32)}),
        (GLM5, {"rope_scaling": {"rope_theta": None}}),
        (V4, {"rope_scaling": V4["rope_scaling"] | {"attention_factor": None}}),
        (
            V4 | {"rope_scaling": None},
            {"rope_parameters": {"compress": {"type": "default", "rope_theta": None}}},
        ),
    ],
)
def test_a_null_hides_no_value(config, nulls):
    assert IndexerSpec.from_config(config | nulls) == IndexerSpec.from_config(config)


def test_rope_scaling_added_to_a_saved_v4_config_wins():
    saved = {"main": {"rope_theta": 1e4}, "compress": {"rope_theta": 160000.0}}
    assert IndexerSpec.from_config(V4 | {"rope_parameters": saved}) == IndexerSpec.from_config(V4)


def test_the_architecture_decides_as_in_the_engines():
    with pytest.raises(UnsupportedModelError, match="OtherForCausalLM"):
        IndexerSpec.from_config({**V32, "architectures": ["OtherForCausalLM"]})
    for name, interleaved in (("GlmMoeDsaForCausalLM", True), ("DeepseekV3ForCausalLMNextN", False)):
        config = {**V32, "model_type": "deepseek_v32", "architectures": [name], "indexer_rope_interleave": None}
        assert IndexerSpec.from_config(config).encoding.rope_interleaved == interleaved


def test_yarns_rarer_factors_count():
    plain = IndexerSpec.from_config(V32).rope
    scaling = {**YARN, "rope_type": "yarn", "attn_factor": 0.5, "extrapolation_factor": 0}
    rope = IndexerSpec.from_config({**V32, "rope_scaling": scaling}).rope
    assert rope.amplitude == plain.amplitude / 2
    torch.testing.assert_close(rope.frequencies(64), Rope(rope.theta, 1).frequencies(64) / rope.factor)


def test_scaling_beside_v4s_sections_is_not_dropped():
    parameters = {"main": {}, "compress": {"rope_type": "default"}, "rope_type": "yarn", "factor": 4}
    with pytest.raises(ValueError, match="beside its sections"):
        IndexerSpec.from_config({**V4, "rope_scaling": None, "rope_parameters": parameters})
