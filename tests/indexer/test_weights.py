import copy
import pickle
import re

import pytest
import torch

from indexfuse import CheckpointError, DSAIndexer, IndexerSpec
from tests.indexer.support import SMALL, Request, both_paths, loaded_indexer, random_weights
from tests.support import DEVICE, captured, counting, same_bytes

SPEC = IndexerSpec.from_config(SMALL)
LAYER = "model.layers.3.self_attn.indexer."
FP8 = torch.float8_e4m3fn
FP8_ONES = torch.ones(128, 256).to(FP8)
# Uneven, because k_norm would hide a scale that the blocks share.
SCALES = torch.tensor([[0.5, 2.0]])
DEQUANTISED = torch.tensor([0.5] * 128 + [2.0] * 128, dtype=torch.bfloat16, device=DEVICE).expand(128, 256)


def holds(indexer, weights):
    return all(torch.equal(tensor.cpu(), weights[name]) for name, tensor in indexer.state_dict().items())


def test_bf16_is_copied_under_checkpoint_names():
    indexer, weights = DSAIndexer(SPEC, device=DEVICE), random_weights(SPEC)
    assert indexer.load_weights((LAYER + name, tensor) for name, tensor in weights.items()) == set(weights)
    assert holds(indexer, weights)


@pytest.mark.parametrize("order", [1, -1], ids=["matrix-first", "scales-first"])
@pytest.mark.parametrize(
    ("suffix", "dtype"), [("weight_scale_inv", torch.float32), ("weight_scale", torch.float8_e8m0fnu)]
)
def test_block_fp8_is_dequantised_in_one_call_or_two(order, suffix, dtype):
    first, second = [(f"{LAYER}wk.weight", FP8_ONES), (f"{LAYER}wk.{suffix}", SCALES.to(dtype))][::order]
    together, apart = loaded_indexer(), loaded_indexer()
    assert together.load_weights([first, second]) == {"wk.weight"}

    reused_buffer = first[1].clone()
    assert apart.load_weights({first[0]: reused_buffer}) == set()
    reused_buffer.view(torch.uint8).zero_()
    with pytest.raises(CheckpointError, match=f"{first[0]} arrived alone"):
        Request.random(SPEC, 8).run(apart)
    assert apart.load_weights([second]) == {"wk.weight"}
    assert torch.equal(together.wk.weight, DEQUANTISED)
    assert torch.equal(apart.wk.weight, DEQUANTISED)


@pytest.mark.parametrize(("name", "blocks"), [("wq_b", (4, 2)), ("weights_proj", (1, 2))])
def test_partial_blocks_take_their_own_scale(name, blocks):
    indexer = loaded_indexer()
    weight = getattr(indexer, name).weight
    codes, scales = torch.randn(weight.shape).to(FP8), torch.rand(blocks) + 0.5
    indexer.load_weights({f"{name}.weight": codes, f"{name}.weight_scale_inv": scales})
    row_blocks, column_blocks = (torch.arange(size) // 128 for size in weight.shape)
    assert torch.equal(weight.cpu(), (codes.float() * scales[row_blocks][:, column_blocks]).bfloat16())


REFUSED = {
    "packed-scales": {"wk.weight": FP8_ONES, "wk.weight_scale_inv": torch.ones(128, 1, dtype=torch.int32)},
    "integer-scales": {"wk.weight": FP8_ONES, "wk.weight_scale": SCALES.to(torch.uint8)},
    "uneven-scales": {"wk.weight": FP8_ONES, "wk.weight_scale": torch.ones(128, 3)},
    "column-scales": {"wk.weight": FP8_ONES, "wk.weight_scale": torch.ones(256)},
    "no-scales": {"wk.weight": FP8_ONES, "wk.weight_scale": torch.ones(0, 2)},
    "nan-scale": {"wk.weight": FP8_ONES, "wk.weight_scale": torch.tensor(torch.nan)},
    "second-scale": {"wk.weight": FP8_ONES, "wk.weight_scale_2": torch.tensor(2.0)},
    "smoothing": {"wk.weight": DEQUANTISED, "wk.pre_quant_scale": torch.ones(256)},
    "asymmetric": {"wk.weight": FP8_ONES, "wk.weight_zero_point": torch.ones(128, 1, dtype=torch.int8)},
    "merged-and-apart": {"wk.weight": DEQUANTISED, "wk_weights_proj.weight": torch.ones(132, 256)},
    "parts-of-two-layers": {"0.indexer.k_norm.weight": torch.ones(128), "1.indexer.wk.weight": DEQUANTISED},
    "packed-name": {"wk.weight_packed": torch.ones(128, 32, dtype=torch.int32)},
    "nvfp4": {"wk.weight": torch.ones(128, 128, dtype=torch.uint8)},
    "e5m2": {"wk.weight": FP8_ONES.to(torch.float8_e5m2)},
    "unknown-module": {"compressor.wkv.weight": torch.ones(256, 256)},
    "cast-codes": {"wk.weight": 448 * FP8_ONES.bfloat16()},
    "cast-int8": {"wk.weight": torch.full((128, 256), -127.0)},
    "transposed": {"wk.weight": torch.ones(256, 128)},
    "meta": {"wk.weight": torch.ones(128, 256, device="meta")},
    "fp8-norm": {"k_norm.weight": FP8_ONES[:, 0]},
    "norm-scales": {"k_norm.weight_scale": torch.ones(1)},
    "scales-then-bf16": {"wk.weight_scale_inv": SCALES, "wk.weight": DEQUANTISED},
    "bf16-then-scales": {"wk.weight": DEQUANTISED, "wk.weight_scale_inv": SCALES},
    "two-layers": {"0.indexer.wk.weight": DEQUANTISED, "1.indexer.wk.weight": DEQUANTISED},
    "another-layers-scales": {"0.indexer.wk.weight": FP8_ONES, "1.indexer.wk.weight_scale_inv": SCALES},
}


@pytest.mark.parametrize("tensors", REFUSED.values(), ids=REFUSED)
def test_a_refused_tensor_is_named_and_nothing_changes(tensors):
    weights = random_weights(SPEC)
    indexer = loaded_indexer(SPEC, weights)
    with pytest.raises(CheckpointError, match=re.escape([*tensors][-1])):
        indexer.load_weights({"k_norm.bias": torch.ones(128), **tensors})
    assert holds(indexer, weights)
    # No half of the refused call is left waiting for its partner.
    assert indexer.load_weights({"wk.weight": FP8_ONES}) == set()
    assert indexer.load_weights({"wk.weight": DEQUANTISED}) == {"wk.weight"}


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module."])
def test_a_compiled_or_distributed_model_names_the_same_layer(wrapper):
    tensors = {f"{LAYER}k_norm.bias": torch.ones(128), f"{wrapper}{LAYER}wk.weight": DEQUANTISED}
    assert loaded_indexer().load_weights(tensors) == {"k_norm.bias", "wk.weight"}


def test_stray_scales_give_way_to_plain_weights_but_not_to_their_codes_in_bf16():
    indexer = loaded_indexer()
    indexer.load_weights({"wk.weight_scale_inv": SCALES})
    with pytest.raises(CheckpointError, match=r"wk\.weight_scale_inv came with wk\.weight"):
        indexer.load_weights({"wk.weight": 448 * FP8_ONES.bfloat16()})
    assert indexer.load_weights({"wk.weight": DEQUANTISED}) == {"wk.weight"}
    Request.random(SPEC, 8).run(indexer)
    assert torch.equal(indexer.wk.weight, DEQUANTISED)


@pytest.mark.parametrize("stale", [{"wk.weight_scale": 3 * SCALES}, {"wk.weight": (-FP8_ONES.float()).to(FP8)}])
@pytest.mark.parametrize("order", [1, -1], ids=["matrix-first", "scales-first"])
@pytest.mark.parametrize("streamed", [False, True])
def test_half_of_a_load_that_stopped_leaves_no_trace(stale, order, streamed):
    indexer, new = loaded_indexer(), [("wk.weight", FP8_ONES), ("wk.weight_scale", SCALES)][::order]
    indexer.load_weights(stale)
    for tensors in [new[:1], new[1:]] if streamed else [new]:
        indexer.load_weights(tensors)
    Request.random(SPEC, 8).run(indexer)
    assert torch.equal(indexer.wk.weight, DEQUANTISED)
    # Once the module has run, a half starts a new load.
    assert indexer.load_weights(new[:1]) == set()


def test_layers_that_mix_over_several_calls_do_not_run_until_one_is_whole():
    indexer, weights, request = loaded_indexer(), random_weights(SPEC), Request.random(SPEC, 8)
    indexer.load_weights({LAYER + name: tensor for name, tensor in weights.items()})
    indexer.load_weights({"layers.4.attn.indexer.wk.weight": weights.pop("wk.weight")})
    with pytest.raises(CheckpointError, match=r"layers\.4.*different layers"):
        request.run(indexer)
    indexer.load_weights({LAYER.replace("3", "4") + name: tensor for name, tensor in weights.items()})
    assert request.run(indexer)[0].max() == 7


GRANULARITIES = {
    "scalar": ((), (128, 256)),
    "tensor": ((1,), (128, 256)),
    "quark-rows": ((128,), (1, 256)),
    "rows": ((128, 1), (1, 256)),
    "columns": ((1, 256), (128, 1)),
    "groups": ((128, 4), (1, 64)),
    "small-blocks": ((2, 4), (64, 64)),
    "modelopt-blocks": ((1, 1, 2, 1), (128, 128)),
}


@pytest.mark.parametrize(("shape", "block"), GRANULARITIES.values(), ids=GRANULARITIES)
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e4m3fnuz, torch.int8])
def test_every_granularity_loads_beside_what_the_tools_add(shape, block, dtype):
    indexer, codes, scales = loaded_indexer(), (20 * torch.randn(128, 256)).to(dtype), torch.rand(shape) + 0.5
    added = {"input_scale": torch.tensor(3.0), "output_scale": torch.ones(1), "weight_zero_point": 0 * scales}
    tensors = {"weight": codes, "weight_scale": scales, **added}
    assert indexer.load_weights({f"{LAYER}wk.{name}": each for name, each in tensors.items()}) == {"wk.weight"}
    spread = torch.kron(scales.reshape(128 // block[0], -1), torch.ones(block))
    assert torch.equal(indexer.wk.weight.cpu(), (codes.float() * spread).bfloat16())


def test_mxfp8_exponents_load_under_quarks_own_name():
    indexer, exponents = loaded_indexer(), torch.tensor([126] * 4 + [128] * 4, dtype=torch.uint8)
    indexer.load_weights({"wk.weight": FP8_ONES, "wk.weight_quantizer.scale": exponents.expand(128, 8)})
    assert torch.equal(indexer.wk.weight, DEQUANTISED)


@pytest.mark.parametrize("shape", [None, (2,), (2, 1), (132,)], ids=["bf16", "parts", "blocks", "rows"])
def test_the_engines_merged_matrix_is_split(shape):
    indexer, codes = loaded_indexer(), torch.randn(132, 256).to(FP8)
    rows = torch.tensor([0.5] * 128 + [2.0] * 4)
    expected = (codes.float() * rows[:, None]).bfloat16()
    tensors = {"wk_weights_proj.weight": codes if shape else expected}
    if shape:
        tensors["wk_weights_proj.weight_scale"] = rows if shape == (132,) else SCALES.reshape(shape)
    assert indexer.load_weights(tensors) == {"wk.weight", "weights_proj.weight"}
    assert torch.equal(torch.cat([indexer.wk.weight, indexer.weights_proj.weight]).cpu(), expected)


def test_load_state_dict_does_not_drop_block_scales():
    weights = random_weights(SPEC)
    indexer = loaded_indexer(SPEC, weights)
    with pytest.raises(CheckpointError, match=r"wk\.weight.*load_weights"):
        indexer.load_state_dict({"wk.weight": FP8_ONES, "wk.weight_scale_inv": SCALES}, strict=False)
    assert holds(indexer, weights)


@pytest.mark.parametrize("method", ["load_weights", "load_state_dict"])
def test_a_reload_is_in_place_and_equals_a_fresh_load(method):
    indexer, weights, request = loaded_indexer(), random_weights(SPEC), Request.random(SPEC, 100)
    # Holding the old storage keeps the allocator from handing its addresses out again.
    before = [parameter.data for parameter in indexer.parameters()]
    getattr(indexer, method)(weights)
    assert [old.data_ptr() for old in before] == [new.data_ptr() for new in indexer.parameters()]
    with counting() as counted:
        results = request.run(indexer)
    assert counted.prepare_launches == 2
    assert all(map(same_bytes, results, request.run(loaded_indexer(SPEC, weights))))


@pytest.mark.gpu
@both_paths
def test_a_captured_graph_sees_reloaded_weights(fused):
    indexer, request = loaded_indexer(fused=fused), Request.random(SPEC, 100)
    arguments = request.arguments(slice(None), request.new_cache())
    graph, indices = captured(lambda: indexer(**arguments))
    graph.replay()
    before = indices.clone()

    weights = random_weights(SPEC) | {"wk.weight": torch.randn(128, 256).to(FP8), "wk.weight_scale_inv": SCALES}
    indexer.load_weights(weights)
    with counting() as counted:
        graph.replay()
    assert counted.prepare_launches == fused
    assert counted.select_launches > 0
    fresh_cache = request.new_cache()
    fresh = loaded_indexer(SPEC, weights, fused=fused)(**arguments | {"cache": fresh_cache})
    assert torch.equal(indices, fresh)
    assert torch.equal(arguments["cache"], fresh_cache)
    assert not torch.equal(indices, before)


def moved(indexer):
    on_cpu = DSAIndexer(SPEC)
    on_cpu.load_weights(indexer.state_dict())
    return on_cpu.to(DEVICE)


def cast_and_back(indexer):
    other = copy.deepcopy(indexer).float().bfloat16()
    other.k_norm.float().load_state_dict(indexer.k_norm.state_dict())
    return other


def assigned(indexer):
    other = DSAIndexer(SPEC, device="meta")
    other.load_state_dict(indexer.state_dict(), assign=True)
    return other


def materialised(indexer):
    other = DSAIndexer(SPEC, device="meta").to_empty(device=DEVICE)
    other.load_weights(indexer.state_dict())
    return other


def pickled(indexer):
    return pickle.loads(pickle.dumps(indexer))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, moved, cast_and_back, assigned, materialised])
def test_a_copy_stays_fused_and_shares_only_the_rope_table(duplicate):
    weights = random_weights(SPEC)
    indexer, request = loaded_indexer(SPEC, weights), Request.random(SPEC, 100)
    other = duplicate(indexer)
    with counting() as counted:
        results = request.run(other)
    assert counted.prepare_launches == 2
    assert all(map(same_bytes, results, request.run(indexer)))
    assert other.cos_sin is indexer.cos_sin
    other.load_weights({"wk.weight": DEQUANTISED})
    assert torch.equal(other.wk.weight, DEQUANTISED)
    assert holds(indexer, weights)
