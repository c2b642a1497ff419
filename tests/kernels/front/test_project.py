import pytest
import torch

from indexfuse.indexer.weights import dequantize_blocks
from indexfuse.kernels.front.invariant import Product, project_invariant, project_together
from indexfuse.kernels.front.project import Matrix, Projector
from indexfuse.tools.models.small import quantize_blocks
from tests.support import DEVICE, TARGET, counting, randn, same_bytes

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="the kernel is for Hopper"
)


def can_project(hidden, latent, key_gates, matrix):
    return Projector(key_gates, matrix, TARGET).accepts(hidden, latent)


def project_keys(hidden, weight, target):
    return project_invariant(hidden, Matrix(weight), target)


def operands(tokens, heads, hidden_size=2048, latent_size=512):
    hidden, latent = randn(tokens, hidden_size + latent_size, dtype=torch.bfloat16).split(
        [hidden_size, latent_size], 1
    )
    key_gates = randn(128 + heads, hidden_size).mul(hidden_size**-0.5).bfloat16()
    return hidden, latent, key_gates, randn(heads * 128, latent_size).mul(latent_size**-0.5).bfloat16()


@pytest.mark.parametrize(("tokens", "heads", "latent_size"), [(1, 4, 512), (17, 3, 384), (64, 4, 512)])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_parts_add_up_to_both_products(tokens, heads, latent_size, fp8):
    hidden, latent, key_gates, weight = operands(tokens, heads, latent_size=latent_size)
    matrix = Matrix(weight)
    if fp8:
        # Blocks of unlike size, so that a wrong scale shows.
        weight[:128, 128:256] *= 8
        matrix = Matrix(*quantize_blocks(weight))
        weight = dequantize_blocks(matrix.weight, matrix.scales)
    assert can_project(hidden, latent, key_gates, matrix)
    with counting() as counted:
        q, key_and_gates = Projector(key_gates, matrix, TARGET)(hidden, latent, key_gates, matrix)
    assert counted.project_launches == 1
    both, expected = hidden.double() @ key_gates.double().T, latent.double() @ weight.double().T
    torch.testing.assert_close(key_and_gates.sum(0).double(), both, atol=1e-4, rtol=0)
    assert (q.sum(0) - expected).norm() / expected.norm() < 1e-5


def test_what_the_kernel_cannot_read_is_left_to_the_owner():
    hidden, latent, key_gates, weight = operands(65, 4)
    codes, scales = quantize_blocks(weight)
    assert not can_project(hidden, latent, key_gates, Matrix(weight))
    for matrix in (
        Matrix(weight.T),
        Matrix(weight.half()),
        Matrix(codes),
        Matrix(codes, scales.T),
        Matrix(codes, scales[:1]),
    ):
        assert not can_project(hidden[:2], latent[:2], key_gates, matrix)


@pytest.mark.parametrize(
    ("heads", "hidden_size"), [(64, 7168), (32, 6144)] if DEVICE.type == "cuda" else [(32, 320)]
)
def test_a_tokens_keys_and_gates_are_the_same_bytes_in_any_step(heads, hidden_size):
    hidden, _, key_gates, _ = operands(150, heads, hidden_size)
    with counting() as counted:
        whole = project_keys(hidden, key_gates, TARGET)
    assert counted.project_launches == 1
    torch.testing.assert_close(whole.double(), hidden.double() @ key_gates.double().T, atol=3e-4, rtol=0)
    for rows in (slice(0), slice(149, 150), slice(5, 22), slice(3, 67), slice(70, 135)):
        assert same_bytes(project_keys(hidden[rows], key_gates, TARGET), whole[rows])
    assert same_bytes(project_keys(hidden, key_gates[128:], TARGET), whole[:, 128:].contiguous())


def test_queries_from_block_fp8_are_those_of_its_bf16_copy_in_any_step():
    heads, width = (64, 1536) if DEVICE.type == "cuda" else (3, 256)
    _, latent, _, weight = operands(300, heads, latent_size=width)
    weight[:128, 128:256] *= 8
    scaled = Matrix(*quantize_blocks(weight))
    copy = Matrix(dequantize_blocks(*scaled).bfloat16())
    whole = project_invariant(latent, copy, TARGET, torch.bfloat16)
    exact = latent.double() @ copy.weight.double().T
    assert (whole != exact.bfloat16()).float().mean() < 0.02
    with counting() as counted:
        for rows in (slice(7, 8), slice(5, 70), slice(1, 300)):
            for matrix in (scaled, copy):
                assert same_bytes(project_invariant(latent[rows], matrix, TARGET, torch.bfloat16), whole[rows])
    assert counted.project_launches == 6


@pytest.mark.parametrize("tokens", [1, 70])
def test_products_side_by_side_see_fresh_inputs_and_give_their_own_bytes(tokens):
    hidden, latent, key_gates, queries = operands(tokens, 4, hidden_size=512, latent_size=256)
    products = Product(hidden, Matrix(key_gates)), Product(latent, Matrix(queries), torch.bfloat16)
    for _ in range(50 if DEVICE.type == "cuda" else 1):
        latent.neg_()
        together = [each.clone() for each in project_together(TARGET, *products)]
        for (inputs, matrix, dtype), result in zip(products, together, strict=True):
            assert same_bytes(result, project_invariant(inputs, matrix, TARGET, dtype))


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 256), (torch.bfloat16, 100)])
def test_what_the_invariant_kernel_cannot_read_is_invariant_too(dtype, width):
    inputs, matrix = randn(70, width, dtype=dtype), Matrix(randn(130, width, dtype=dtype))
    with counting() as counted:
        whole = project_invariant(inputs, matrix, TARGET)
        assert same_bytes(project_invariant(inputs[3:4], matrix, TARGET), whole[3:4])
    assert counted.project_launches == 0
    torch.testing.assert_close(whole, inputs.float() @ matrix.weight.float().T, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_hidden_states_past_32_bit_offsets_are_projected():
    last, _, key_gates, _ = operands(3, 32, 6144)
    hidden = last.new_zeros(2**31 // 6144 + 100, 6144)
    hidden[-3:] = last
    assert same_bytes(project_keys(hidden, key_gates, TARGET)[-3:], project_keys(last, key_gates, TARGET))
