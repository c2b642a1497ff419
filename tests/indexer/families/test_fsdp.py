"""The modules inside a layer that FSDP shards over two ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from indexfuse import DSAIndexer
from tests.indexer.support import SMALL, Request, random_weights
from tests.ranks import on_ranks
from tests.support import counting


class Layer(nn.Module):
    def __init__(self, engine, device="cpu"):
        super().__init__()
        self.indexer = DSAIndexer.from_config(SMALL | {"index_topk": 4}, engine=engine, device=device)

    def forward(self, request):
        return request.run(self.indexer)


def sharded(layer, **options):
    return fully_shard(layer, mesh=init_device_mesh("cpu", (2,)), **options)


def loaded_then_sharded(engine, weights):
    layer = Layer(engine)
    layer.indexer.load_weights(weights)
    return sharded(layer)


def with_fp32_masters(engine, weights):
    layer = Layer(engine).float()
    layer.indexer.load_weights(weights)
    return sharded(
        layer, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, cast_forward_inputs=False),
        ignored_params=set(layer.indexer.k_norm.parameters()),
    )  # fmt: skip


def sharded_then_loaded(engine, weights):
    layer = sharded(Layer(engine, "meta")).to_empty(device="cpu")
    state = {f"indexer.{name}": tensor for name, tensor in weights.items()}
    set_model_state_dict(layer, state, options=StateDictOptions(full_state_dict=True))
    return layer


@pytest.mark.slow
@pytest.mark.parametrize("engine", [None, "sglang"])
def test_a_sharded_module_runs_fused_and_gives_the_whole_ones_bytes(engine):
    def compare(rank):
        whole = Layer(engine)
        weights, request = random_weights(whole.indexer.spec), Request.random(whole.indexer.spec, 12)
        whole.indexer.load_weights(weights)
        expected = whole(request)
        for build in (loaded_then_sharded, with_fp32_masters, sharded_then_loaded):
            with counting() as counted:
                results = build(engine, weights)(request)
            assert all(map(torch.equal, results, expected)), build.__name__
            assert counted.prepare_launches > 0, build.__name__

    on_ranks(2, compare)


def test_a_call_while_the_weights_are_still_sharded_says_so():
    def call_from_outside(rank):
        spec = Layer("vllm").indexer.spec
        layer = loaded_then_sharded("vllm", random_weights(spec))
        with pytest.raises(ValueError, match=r"wq_b\.weight is sharded.*inside the forward"):
            Request.random(spec, 4).run(layer.indexer)

    on_ranks(2, call_from_outside)
