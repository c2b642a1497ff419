from dataclasses import replace

import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.indexer.families import dsa_layer
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer, Weights, linear_fp32
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.weights import dequantize_blocks
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Matrix
from indexfuse.tools.models.small import quantize_blocks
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


@pytest.mark.parametrize("tokens", [3, 33, 65])
def test_a_block_fp8_key_projection_is_read_where_its_owner_keeps_it(tokens):
    merged, inputs = random_layer(tokens, tokens)
    plain = merged.weights()
    # Blocks of unlike size, so that a wrong scale shows.
    plain.key_gates[:128, 128:256] *= 8
    keys, queries = (
        Matrix(*quantize_blocks(each)) for each in (plain.key_gates[:128], plain.query_matrix.weight)
    )
    wk, wq_b = (lambda x, m=m: x.float() @ dequantize_blocks(m.weight, m.scales).T for m in (keys, queries))
    apart = plain._replace(
        key_gates=plain.key_gates[128:], wk=wk, key_matrix=keys, wq_b=wq_b, query_matrix=queries
    )
    expected_cache = inputs[2].cache.clone()
    split = DSALayer(SPEC, replace(merged.mode, front=Front.SPLIT), lambda: apart)
    to = inputs[2]._replace(cache=expected_cache)
    expected = split.encode(wq_b(inputs[1]), wk(inputs[0]), linear_fp32(inputs[0], apart.key_gates), to)
    with counting() as counted:
        q_fp8, weights = DSALayer(SPEC, merged.mode, lambda: apart).prepare(*inputs)
    assert (counted.project_launches, counted.prepare_launches) == (tokens <= 64, 1)
    assert_same_codes_but_for_rounding(q_fp8, expected[0])
    assert_same_codes_but_for_rounding(
        *(reference.cache_views(each)[0] for each in (inputs[2].cache, expected_cache))
    )
    torch.testing.assert_close(weights, expected[1], rtol=1e-3, atol=1e-7)
