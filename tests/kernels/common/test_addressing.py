import pytest
import torch
import triton.language as tl

from indexfuse import score_paged
from indexfuse.kernels.common.addressing import offset_type
from indexfuse.kernels.common.layout import PAGE_BYTES, Encoding
from tests.kernels.front.test_prepare import key_arguments, prepare_keys
from tests.support import DEVICE, ints, queries, randn, same_bytes


def meta(shape, strides):
    return torch.empty_strided(shape, strides, device="meta")


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ([meta((2**31,), (1,))], tl.int32),
        ([meta((2**31 + 1,), (1,))], tl.int64),
        ([meta((2, 1), (2**31 - 1, 1))], tl.int32),
        ([meta((2, 2), (2**31 - 1, 1))], tl.int64),
        ([meta((2**40, 8), (0, 1))], tl.int32),
        ([meta((0, 8), (2**40, 1))], tl.int32),
        ([meta((8,), (1,)), meta((2**33,), (1,))], tl.int64),
    ],
)
def test_width_comes_from_shapes_and_strides(tensors, expected):
    assert offset_type(*tensors) == expected


@pytest.mark.parametrize("far_page", [254201, 508402], ids=["past 2 GiB", "past 4 GiB"])
def test_a_far_page_is_written_and_read_like_a_near_one(far_page):
    cache = torch.empty(far_page + 1, PAGE_BYTES, dtype=torch.uint8, device=DEVICE)
    key, arguments, query = randn(64, 128), key_arguments(64), queries(1, 64)
    scores = []
    for page in (1, far_page):
        slots = ints(range(page * 64, page * 64 + 64))
        prepare_keys(Encoding(), key, **{**arguments, "cache": cache, "slots": slots})
        scores.append(score_paged(*query, cache, ints([[page]]), ints([64])))
    assert torch.equal(cache[1], cache[far_page])
    assert scores[0].isfinite().all()
    assert same_bytes(*scores)
