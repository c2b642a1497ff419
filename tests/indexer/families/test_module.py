"""What all three modules do about weights, however those arrive."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Indexer

from indexfuse import CheckpointError, IndexerSpec
from indexfuse.indexer.spec import Family
from indexfuse.tools.verify.truth import MODULES, indexer_tensors
from tests.indexer.grouped_support import SMALL_QSA, SMALL_V4, Sequence, grouped_weights, loaded
from tests.indexer.support import SMALL, Request, random_weights
from tests.support import DEVICE, same_bytes

families = pytest.mark.parametrize("config", [SMALL, SMALL_V4, SMALL_QSA], ids=["dsa", "v4", "qsa"])


def new(config, device=DEVICE):
    spec = IndexerSpec.from_config(config)
    return MODULES[spec.family](spec, device=device)


def weights_of(indexer):
    return (random_weights if indexer.spec.family is Family.DSA else grouped_weights)(indexer.spec)


def whole(config):
    indexer = new(config)
    indexer.load_weights(weights_of(indexer))
    return indexer


def cache_written_by(indexer):
    torch.manual_seed(0)
    if indexer.spec.family is Family.DSA:
        request = Request.random(indexer.spec, 4)
        arguments = request.key_arguments(slice(None), request.new_cache())
        indexer.write_keys(**arguments)
        return arguments["cache"]
    run = Sequence(indexer.spec, 4).start(indexer)
    run.step(range(4), select=False)
    return run.cache


@families
def test_each_tensor_that_was_never_loaded_is_named(config):
    weights = weights_of(new(config))
    with pytest.raises(CheckpointError, match=re.escape(", ".join(weights))):
        cache_written_by(new(config))
    for left_out in weights:
        indexer = new(config)
        indexer.load_weights({name: tensor for name, tensor in weights.items() if name != left_out})
        with pytest.raises(CheckpointError, match=f"never loaded.*: {left_out}.$"):
            cache_written_by(copy.deepcopy(indexer).to(DEVICE))


@families
@pytest.mark.parametrize(
    "empty",
    [
        lambda indexer, config: indexer.to_empty(device=DEVICE),
        lambda indexer, config: indexer.load_state_dict(new(config).state_dict()),
    ],
    ids=["to_empty", "unloaded-state"],
)
def test_a_module_that_has_run_can_lose_its_weights(config, empty):
    indexer = whole(config)
    cache_written_by(indexer)
    empty(indexer, config)
    with pytest.raises(CheckpointError, match="never loaded"):
        cache_written_by(indexer)


def copy_in_place(indexer, state):
    for name, parameter in indexer.named_parameters():
        parameter.data.copy_(state[name])


def assign(indexer, state):
    for name, tensor in state.items():
        owner, _, own = name.rpartition(".")
        setattr(indexer.get_submodule(owner), own, nn.Parameter(tensor.clone()))


def through_a_parent(indexer, state):
    nn.ModuleDict({"inner": indexer}).load_state_dict({f"inner.{name}": each for name, each in state.items()})


@families
@pytest.mark.parametrize(
    ("device", "arrive"),
    [
        (DEVICE, copy_in_place),
        (DEVICE, through_a_parent),
        (DEVICE, lambda indexer, state: indexer.load_weights(state)),
        ("meta", assign),
        ("meta", lambda indexer, state: indexer.load_state_dict(state, assign=True)),
    ],
)
def test_weights_count_however_they_arrive(config, device, arrive):
    source, indexer = whole(config), new(config, device)
    arrive(indexer, source.state_dict())
    assert same_bytes(cache_written_by(indexer), cache_written_by(source))


@families
def test_a_module_on_the_meta_device_does_not_pretend_to_load(config):
    indexer = new(config, "meta")
    with pytest.raises(CheckpointError, match="to_empty"):
        indexer.load_weights(weights_of(indexer))


@families
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
def test_load_state_dict_refuses_raw_codes_and_changes_nothing(config, dtype):
    indexer = whole(config)
    before = copy.deepcopy(indexer.state_dict())
    for name in (name for name, tensor in before.items() if tensor.dtype == torch.bfloat16):
        with pytest.raises(CheckpointError, match=f"{name} .*load_weights"):
            indexer.load_state_dict(
                {key: -each for key, each in before.items()} | {name: before[name].to(dtype)}
            )
    assert all(torch.equal(tensor, before[name]) for name, tensor in indexer.state_dict().items())


def test_a_whole_state_dict_ends_a_load_that_stopped():
    source, indexer = whole(SMALL), new(SMALL)
    indexer.load_weights({"wk.weight_scale": torch.ones(1)})
    indexer.load_state_dict(source.state_dict())
    assert same_bytes(cache_written_by(indexer), cache_written_by(source))


def test_v4_loads_transformers_names(tmp_path):
    theirs, indexer = DeepseekV4Indexer(AutoConfig.for_model(**copy.deepcopy(SMALL_V4))), new(SMALL_V4)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    prefix = "model.layers.2.self_attn.compressor.indexer."
    save_file(theirs.state_dict(prefix=prefix), tmp_path / "model.safetensors")
    assert indexer.load_weights(indexer_tensors(tmp_path)[2]) == set(indexer.checkpoint_tensors())
    merged = torch.cat([theirs.kv_proj.weight, theirs.gate_proj.weight, theirs.scorer.weights_proj.weight])
    assert torch.equal(indexer.rows_and_gates.cpu(), merged.bfloat16())
    assert torch.equal(indexer.ape.cpu(), theirs.position_bias)


@pytest.mark.parametrize("name", ["fused_wkv_wgate", "wkv_gate"])
def test_v4_loads_the_engines_merged_compressor(name):
    indexer, merged = loaded(SMALL_V4), torch.randn(512, 256).bfloat16()
    indexer.load_weights({f"compressor.{name}.weight": merged})
    assert torch.equal(indexer.rows_and_gates[:512].cpu(), merged)


def test_the_bias_that_sglang_has_reordered_is_refused():
    tensors = {"compressor.ape": torch.ones(4, 256), "compressor.wkv_gate.weight": torch.ones(512, 256)}
    with pytest.raises(CheckpointError, match=r"compressor\.ape .*reordered"):
        new(SMALL_V4).load_weights(tensors)
    streamed = loaded(SMALL_V4)
    for name, tensor in tensors.items():
        streamed.load_weights({f"model.indexer.{name}": tensor})
    with pytest.raises(CheckpointError, match=r"compressor\.ape .*reordered"):
        streamed._require_loaded()
