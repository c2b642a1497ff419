import pytest
import torch
import triton
import triton.language as tl

from indexfuse.kernels.common.launch import Launch
from indexfuse.kernels.common.layout import Encoding
from indexfuse.kernels.common.primitives import await_inputs, encode_fp8, load_fp8
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.prepare import FEW_TOKENS, Encoder, KeyTensors
from indexfuse.kernels.score import reference as score_reference
from tests.support import DEVICE, POISON, TARGET, counting, ints, poisoned_cache, randn, same_bytes


def prepare(encoding, *inputs, after_project=False, **tensors):
    return Encoder(encoding, TARGET).prepare(*inputs, KeyTensors(**tensors), after_project)


def prepare_keys(encoding, key, **tensors):
    Encoder(encoding, TARGET).prepare_keys(key, KeyTensors(**tensors))


def key_arguments(tokens, rope_dim=64, pages=3):
    angles = torch.outer(torch.arange(500.0), 1e4 ** -torch.linspace(0, 1, rope_dim // 2)).to(DEVICE)
    return {
        "norm_weight": 1 + 0.3 * randn(128),
        "norm_bias": 0.3 * randn(128),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], dim=1),
        "positions": torch.randint(1, 500, (tokens,)).to(DEVICE),
        "slots": torch.randperm(pages * 64)[:tokens].to(DEVICE),
        "cache": poisoned_cache(pages),
    }


def projections(tokens, heads):
    key_and_gates = randn(tokens, 128 + heads)
    return randn(tokens, heads, 128, dtype=torch.bfloat16), key_and_gates[:, :128], key_and_gates[:, 128:]


def assert_same_codes_but_for_rounding(actual, expected):
    distance = (actual.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
    assert (distance % 128).max() <= 1
    assert (distance > 0).float().mean() < 0.005


@pytest.mark.parametrize(
    ("heads", "encoding"),
    [
        (64, Encoding()),
        (64, Encoding(hadamard=True)),
        (32, Encoding(rope_interleaved=True, pow2_query_scales=True, pow2_key_scales=True)),
        (32, Encoding(rope_interleaved=True, hadamard=True, pow2_query_scales=True)),
        (5, Encoding(rope_dim=32, norm_eps=0.5, pow2_key_scales=True)),
    ],
    ids=str,
)
def test_matches_the_reference(heads, encoding):
    inputs, arguments = projections(11, heads), key_arguments(11, encoding.rope_dim)
    expected_cache = arguments["cache"].clone()
    expected_q, expected_weights = reference.prepare(
        encoding, *inputs, **{**arguments, "cache": expected_cache}
    )
    with counting() as counted:
        q_fp8, weights = prepare(encoding, *inputs, **arguments)

    assert counted.prepare_launches == 1
    assert_same_codes_but_for_rounding(q_fp8, expected_q)
    torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=0)
    (codes, scales), (expected_codes, expected_scales) = map(
        reference.cache_views, (arguments["cache"], expected_cache)
    )
    written = ~expected_scales.isnan()
    assert_same_codes_but_for_rounding(codes[written], expected_codes[written])
    assert (codes[~written] == POISON).all()
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize(("interleaved", "partner"), [(False, 32), (True, 1)])
def test_rope_pairs_the_dims_that_the_layout_names(interleaved, partner):
    q = torch.zeros(1, 1, 128, device=DEVICE)
    q[..., 0] = 1
    arguments = {**key_arguments(1), "positions": ints([1])}
    q_fp8, weights = prepare(Encoding(rope_interleaved=interleaved), q, randn(1, 128), q[:, :, 0], **arguments)
    expected = torch.zeros(128, device=DEVICE)
    expected[0], expected[partner] = 0.5403, 0.8415
    torch.testing.assert_close(q_fp8[0, 0].float() * weights[0, 0] * 128**0.5, expected, rtol=0.04, atol=0)


@pytest.mark.parametrize(("hadamard", "least_recall"), [(False, 0.95), (True, 0.9)])
def test_an_outlier_channel_costs_little_recall_in_either_basis(hadamard, least_recall):
    keys, rows, encoding = 1024, 8, Encoding(hadamard=hadamard)
    arguments = key_arguments(keys, pages=keys // 64) | {"slots": ints(range(keys))}
    arguments["norm_weight"][100] = 100
    q, key, gates = projections(keys, 16)
    prepare_keys(encoding, key, **arguments)
    first = {**arguments, **{name: arguments[name][:rows] for name in ("positions", "slots")}}
    q_fp8, weights = prepare(encoding, q[:rows], key[:rows], gates[:rows], **first)
    codes, scales = score_reference.read_keys(arguments["cache"], ints(range(keys // 64)), keys)
    rotations = arguments["cos_sin"][arguments["positions"]]
    exact_keys = reference.exact_keys(
        encoding, key, arguments["norm_weight"], arguments["norm_bias"], rotations
    )
    found = []
    for row, exact_query in enumerate(reference.exact_queries(encoding, q[:rows], rotations[:rows])):
        best = score_reference.score(exact_query, gates[row], exact_keys).topk(keys // 8).indices
        picked = (score_reference.score(q_fp8[row], weights[row], codes) * scales).topk(keys // 8).indices
        found.append(torch.isin(best, picked))
    assert torch.cat(found).float().mean() >= least_recall


def test_a_pow2_scale_that_fits_exactly_is_not_doubled():
    q = torch.zeros(1, 2, 128, device=DEVICE)
    q[0, 0, 100] = 1.75
    gates = torch.full((1, 2), 16.0, device=DEVICE)
    q_fp8, weights = prepare(Encoding(pow2_query_scales=True), q, randn(1, 128), gates, **key_arguments(1))
    assert q_fp8[0, 0, 100].float() == 448
    assert weights.tolist() == [[2.0**-8, 2.0**-22]]


def test_the_key_only_form_writes_the_same_bytes():
    encoding, inputs, arguments = Encoding(hadamard=True), projections(19, 64), key_arguments(19)
    key_only_cache = arguments["cache"].clone()
    prepare(encoding, *inputs, **arguments)
    prepare_keys(encoding, inputs[1], **{**arguments, "cache": key_only_cache})
    assert torch.equal(key_only_cache, arguments["cache"])


@pytest.mark.parametrize("write", [prepare_keys, reference.prepare_keys])
@pytest.mark.parametrize(("slots", "stored"), [([-1, 128, 70, -9, 2**40], [70]), ([-1] * 5, [])])
def test_slots_outside_the_pool_write_nothing(write, slots, stored):
    surroundings = poisoned_cache(6)
    arguments = {**key_arguments(5), "cache": surroundings[1:5:2], "slots": ints(slots, torch.int64)}
    write(Encoding(), randn(5, 128), **arguments)
    codes, scales = reference.cache_views(surroundings)
    changed = (codes != POISON).any(dim=2) | ~scales.isnan()
    assert changed.nonzero().tolist() == [[1 + 2 * (slot // 64), slot % 64] for slot in stored]


def test_bad_slots_and_positions_are_counted_but_padding_is_not():
    arguments = {**key_arguments(4), "slots": ints([-1, 192, 3, -2]), "positions": ints([900, 1, 500, 2])}
    with counting() as counted:
        prepare(Encoding(), *projections(4, 64), **arguments)
    assert (counted.bad_slots, counted.bad_positions) == (2, 1)


@pytest.mark.parametrize("encode", [prepare, reference.prepare])
@pytest.mark.parametrize("pow2", [False, True])
def test_a_position_outside_the_table_gives_nan_and_is_counted(encode, pow2):
    positions, cache = ints([499, 500, -1, 2**32 + 1], torch.int64), poisoned_cache(1).zero_()
    arguments = key_arguments(4) | {"positions": positions, "slots": ints(range(4)), "cache": cache}
    with counting() as counted:
        q_fp8, weights = encode(
            Encoding(pow2_query_scales=pow2, pow2_key_scales=pow2), *projections(4, 4), **arguments
        )
    for values in (q_fp8, weights, *score_reference.read_keys(cache, ints([0]), 4)):
        assert values.float().isnan().reshape(4, -1).float().mean(dim=1).tolist() == [0, 1, 1, 1]
    assert counted.bad_positions == 3


def test_a_token_does_not_depend_on_its_batch_or_its_strides():
    encoding, (q, key, gates), arguments = Encoding(hadamard=True), projections(10, 64), key_arguments(10)
    whole = prepare(encoding, q, key, gates, **arguments)
    cache = arguments["cache"].clone()
    last = {**arguments, "positions": arguments["positions"][9:], "slots": arguments["slots"][9:]}
    alone = prepare(encoding, q.transpose(0, 1).contiguous().transpose(0, 1)[9:], key[9:], gates[9:], **last)
    assert all(same_bytes(part, full[9:]) for part, full in zip(alone, whole, strict=True))
    assert torch.equal(arguments["cache"], cache)


def test_every_variant_of_the_kernel_gives_a_token_the_same_bytes():
    tokens, encoding = FEW_TOKENS + 1, Encoding(hadamard=True)
    inputs, arguments = projections(tokens, 64 if DEVICE.type == "cuda" else 2), key_arguments(tokens)
    whole, cache = prepare(encoding, *inputs, **arguments), arguments["cache"].clone()
    first = {**arguments, "positions": arguments["positions"][:9], "slots": arguments["slots"][:9]}
    few = prepare(encoding, *(part[None, :9] for part in inputs), after_project=True, **first)
    assert all(same_bytes(part, full[:9]) for part, full in zip(few, whole, strict=True))
    assert torch.equal(arguments["cache"], cache)


def test_no_tokens():
    q_fp8, weights = prepare(Encoding(), *projections(0, 64), **key_arguments(0))
    assert (q_fp8.shape, weights.shape) == ((0, 64, 128), (0, 64))


@triton.jit
def _generic_fp8_kernel(values, codes, decoded, COUNT: tl.constexpr, ARCH: tl.constexpr):
    await_inputs(ARCH)
    offsets = tl.arange(0, COUNT)
    tl.store(codes + offsets, encode_fp8(tl.load(values + offsets), 0))
    tl.debug_barrier()
    tl.store(decoded + offsets, load_fp8(codes, offsets, 0).to(tl.float32))


def test_generic_fp8_matches_torch_on_every_code_and_midpoint():
    exact = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    midpoints = (exact + exact.roll(1)) / 2
    values = torch.cat([exact, midpoints, midpoints * (1 + 2**-23), midpoints * (1 - 2**-23)]).to(DEVICE)
    codes, decoded = torch.empty_like(values, dtype=torch.uint8), torch.empty_like(values)
    Launch(_generic_fp8_kernel, TARGET, 1, DEVICE, values=values, codes=codes, decoded=decoded, COUNT=1024)()
    expected = values.to(torch.float8_e4m3fn)
    torch.testing.assert_close(decoded, expected.float(), rtol=0, atol=0, equal_nan=True)
    assert same_bytes(codes[~values.isnan()], expected.view(torch.uint8)[~values.isnan()])
