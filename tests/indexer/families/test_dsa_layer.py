from dataclasses import replace

import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.indexer.families import dsa_layer
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer, Weights, linear_fp32
from indexfuse.indexer.mode import Front, Mode
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Matrix
from tests.indexer.support import SMALL
from tests.kernels.front.test_prepare import assert_same_codes_but_for_rounding, key_arguments
from tests.kernels.front.test_project import operands, pytestmark  # noqa: F401
from tests.support import TARGET, captured, counting, same_bytes

SPEC = IndexerSpec.from_config(SMALL | {"index_n_heads": 4}, hadamard=True)


def random_layer(rows, live, **options):
    hidden, latent, key_gates, weight = operands(rows, 4)
    tensors = key_arguments(live)
    destination = Destination(*(tensors.pop(name) for name in Destination._fields))
    weights = Weights(key_gates, lambda inputs: inputs.float() @ weight.float().T, Matrix(weight), **tensors)
    return DSALayer(SPEC, Mode(target=TARGET), lambda: weights, **options), (hidden, latent, destination)


@pytest.mark.gpu
def test_overlapped_projections_replay_to_the_serial_result():
    layer, inputs = random_layer(100, 100, side_stream=torch.cuda.Stream())
    graph, overlapped = captured(lambda: layer.prepare(*inputs, overlap=True))
    inputs[0].normal_()
    graph.replay()
    assert all(map(same_bytes, overlapped, layer.prepare(*inputs)))


@pytest.mark.gpu
def test_the_side_streams_next_tensor_does_not_overwrite_its_projection(monkeypatch):
    side_stream, addresses = torch.cuda.Stream(), []
    layer, inputs = random_layer(100, 100, side_stream=side_stream)

    def linear(*operands):
        both = linear_fp32(*operands)
        addresses.append(both.data_ptr())
        return both

    def prepare_and_go_on():
        layer.prepare(*inputs, overlap=True)
        with torch.cuda.stream(side_stream):
            return inputs[0].new_empty(100, len(layer.weights().key_gates), dtype=torch.float32)

    monkeypatch.setattr(dsa_layer, "linear_fp32", linear)
    _, following = captured(prepare_and_go_on)
    assert following.data_ptr() != addresses[-1]


def test_the_front_equals_its_split_path_and_ignores_padding():
    layer, (hidden, latent, to) = random_layer(7, 5)
    split, split_cache = DSALayer(SPEC, replace(layer.mode, front=Front.SPLIT), layer.weights), to.cache.clone()
    expected = split.prepare(hidden, latent, to._replace(cache=split_cache))
    hidden[5:], latent[5:] = torch.nan, torch.nan
    with counting() as counted:
        q_fp8, weights = layer.prepare(hidden, latent, to)
    assert (counted.project_launches, counted.prepare_launches) == (1, 1)
    assert_same_codes_but_for_rounding(q_fp8, expected[0])
    assert_same_codes_but_for_rounding(*(reference.cache_views(cache)[0] for cache in (to.cache, split_cache)))
    torch.testing.assert_close(weights, expected[1], rtol=1e-3, atol=1e-8)
    assert all(map(same_bytes, layer.prepare(hidden[:5], latent[:5], to), (q_fp8, weights)))
