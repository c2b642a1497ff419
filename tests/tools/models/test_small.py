import pytest
import torch
from safetensors.torch import load_file

from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.weights import dequantize_blocks
from indexfuse.patches.common.harness.driver import CONTEXT_LENGTH, expert_ranks
from indexfuse.tools.models import small as models
from indexfuse.tools.verify.truth import indexer_tensors
from tests.tools.verify.support import tiny_config, write_config


def written(folder, config, engine="vllm"):
    models.write_model(folder, config | {"num_attention_heads": 2, "intermediate_size": 128}, engine)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", models.BUILT_IN)
def test_small_model_keeps_the_real_indexer(name):
    source = models.find_config(name.upper())
    real, small = IndexerSpec.from_config(source), models.small_config(source)
    assert IndexerSpec.from_config(small) == real
    narrow = IndexerSpec.from_config(models.narrowed(small))
    for field in ("heads", "top_k", "rope", "encoding"):
        assert getattr(narrow, field) == getattr(real, field)


def test_short_context_is_lengthened_and_vocabulary_supplied(tmp_path):
    source = write_config(tmp_path, tiny_config() | {"max_position_embeddings": 512}, without=["vocab_size"])
    config = models.small_config(source)
    assert (config["max_position_embeddings"], config["vocab_size"]) == (CONTEXT_LENGTH, 4096)


def test_shapes_and_scales(tmp_path):
    tensors = written(tmp_path, tiny_config())
    indexer = {name.partition("indexer.")[2]: value for name, value in indexer_tensors(tmp_path)[0].items()}
    assert {name: tuple(value.shape) for name, value in indexer.items()} == {
        "wq_b.weight": (16 * 128, 128),
        "wk.weight": (128, 256),
        "weights_proj.weight": (16, 256),
        "k_norm.weight": (128,),
        "k_norm.bias": (128,),
    }
    assert tensors["model.layers.2.self_attn.kv_b_proj.weight"].shape == (2 * (128 + 128), 512)
    assert {value.dtype for value in tensors.values()} == {torch.bfloat16}
    assert indexer["wq_b.weight"].float().std() == pytest.approx(128**-0.5, rel=0.05)
    assert indexer["k_norm.weight"].float().std() > 0.05


def test_indexers_alone_need_no_attention_sizes(tmp_path):
    config = tiny_config()
    del config["kv_lora_rank"]
    assert {".indexer." in name for name in written(tmp_path, config, "none")} == {True}


def test_block_fp8_holds_the_same_weights(tmp_path):
    plain = written(tmp_path / "bf16", tiny_config())
    quantized = written(tmp_path / "fp8", tiny_config(fp8=True))
    for name, expected in plain.items():
        if quantized[name].dtype == torch.bfloat16:
            assert torch.equal(quantized[name], expected)
        else:
            restored = dequantize_blocks(quantized[name], quantized[f"{name}_scale_inv"])
            assert (restored - expected).norm() < 0.04 * expected.float().norm()
    prefix = "model.layers.0.self_attn.indexer"
    assert quantized[f"{prefix}.weights_proj.weight"].dtype == torch.bfloat16
    scales = quantized[f"{prefix}.wk.weight_scale_inv"]
    assert scales.max() > 2 * scales.min()


@pytest.mark.parametrize(("name", "layers"), [("glm-5", [0, 1, 2]), ("glm-5.2", [0, 2])])
def test_shared_layers_have_no_indexer(tmp_path, name, layers):
    written(tmp_path, tiny_config(name), "none")
    assert list(indexer_tensors(tmp_path)) == layers


@pytest.mark.parametrize("experts", [False, True])
def test_draft_layer(tmp_path, experts):
    tensors = written(tmp_path, tiny_config(draft_layer=True), "sglang" if experts else "vllm")
    assert list(indexer_tensors(tmp_path)) == [0, 1, 2, 3]
    assert tensors["model.layers.3.eh_proj.weight"].shape == (256, 512)
    assert {name.split(".")[2] for name in tensors if ".experts." in name} == ({"3"} if experts else set())


@pytest.mark.parametrize(("name", "groups"), [("deepseek-v3.2", (8, 4)), ("glm-5", (1, 1))])
def test_the_later_layers_can_have_experts_behind_the_real_router(name, groups):
    config = models.small_config(models.find_config(name), expert_ranks=1)
    assert (config["n_group"], config["topk_group"], config["num_experts_per_tok"]) == (*groups, 8)
    shapes = models.tensor_shapes(config, "vllm")
    assert shapes["model.layers.2.mlp.gate.weight"] == (256, config["hidden_size"])
    assert {name.split(".")[2] for name in shapes if ".experts.255." in name} == {"1", "2"}
    assert "model.layers.2.mlp.up_proj.weight" not in shapes


@pytest.mark.parametrize("arguments", [{"tp_size": 8}, {"tensor_parallel_size": 4, "data_parallel_size": 2}])
def test_each_rank_gets_a_whole_fp8_block_of_each_expert(arguments):
    assert tiny_config(fp8=True, expert_ranks=expert_ranks(arguments))["moe_intermediate_size"] == 8 * 128


def test_a_parallel_size_that_is_no_count_is_named():
    with pytest.raises(ValueError, match="tp_size"):
        expert_ranks({"tp_size": "eight"})


def test_part_of_a_router_is_not_mixed_with_the_small_one(tmp_path):
    source = write_config(tmp_path, tiny_config(expert_ranks=1), without=["n_group"])
    config = models.small_config(source, expert_ranks=1)
    assert (config["n_routed_experts"], config["n_group"], config["topk_group"]) == (8, 1, 1)
