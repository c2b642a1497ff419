import pytest
import torch

from indexfuse.kernels.common.layout import Encoding
from indexfuse.kernels.grouped.reference import exact_v4
from indexfuse.kernels.grouped.v4_queries import encode_v4_queries
from tests.support import TARGET, ints, randn

ANGLES = 9


def inputs(tokens, heads=5):
    q, gates = (randn(tokens, heads + 1, *width, dtype=torch.bfloat16)[:, 1:] for width in ((128,), ()))
    angles = randn(ANGLES, 32) * 3
    return q, gates, torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize("like_sglang", [False, True])
def test_weighted_queries_match_the_reference_with_either_engines_table(like_sglang):
    (q, gates, cos_sin), positions = inputs(3), ints([8, 1, 4])
    table = torch.complex(*cos_sin.chunk(2, dim=1)) if like_sglang else cos_sin
    q_fp8, weights = encode_v4_queries(q, gates, 0.25, table, positions, TARGET, hadamard=like_sglang)
    expected = exact_v4(Encoding(hadamard=like_sglang), q, cos_sin[positions, None]) * gates[..., None] * 0.25
    errors = (q_fp8.float() * weights[..., None] - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.max() < 0.04


def test_a_position_outside_the_table_gives_nan_for_its_token_alone():
    q, gates, cos_sin = inputs(3)
    q_fp8, weights = encode_v4_queries(q, gates, 1.0, cos_sin, ints([ANGLES, 1, -1]), TARGET, hadamard=False)
    assert (q_fp8.float() * weights[..., None]).isnan().flatten(1).any(dim=1).tolist() == [True, False, True]


def test_too_few_positions_are_refused():
    q, gates, cos_sin = inputs(3)
    with pytest.raises(RuntimeError, match="3 queries, but gates or positions for 2"):
        encode_v4_queries(q, gates, 1.0, cos_sin, ints([0, 1]), TARGET, hadamard=False)
