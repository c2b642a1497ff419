from dataclasses import replace

import pytest
import torch
import triton.language as tl

from indexfuse import sparse_attention
from indexfuse.kernels.attention import reference as reference_attention
from indexfuse.kernels.attention import sparse as attention
from indexfuse.kernels.common.addressing import largest_offset
from indexfuse.kernels.front import reference
from tests.support import DEVICE, POISON, TARGET, captured, counting, ints, randn, same_bytes

SCALE = 192**-0.5
FP8, SCALED = torch.float8_e4m3fn, torch.uint8
SEGMENT = attention.SEGMENT.value


def tokens(count, dtype):
    """Rows of a cache, as bytes."""
    latents, rope = randn(count, 512), randn(count, 64)
    if dtype != SCALED:
        return torch.cat([latents, rope], dim=1).to(dtype).view(torch.uint8)
    codes, scales = reference.quantize(latents.view(count, 4, 128) * randn(count, 4, 1).mul(0.3).exp(), False)
    return torch.cat([part.view(torch.uint8) for part in (codes.flatten(1), scales, rope.bfloat16())], dim=1)


def pool(dtype, pages=12, page_size=48):
    """Its pages are strided, and page 0 is NaN, as are the gaps."""
    rows = tokens(pages * page_size, dtype).view(pages, page_size, -1)
    padded = torch.full((pages, 2, *rows.shape[1:]), POISON, dtype=torch.uint8, device=DEVICE)
    padded[1:, 1] = rows[1:]
    return padded[:, 1].view(dtype)


def queries(rows, heads):
    return randn(rows, heads, 576, dtype=torch.bfloat16).tensor_split([512], dim=2)


def listed(lengths, width, first=48, end=576):
    rows = [
        (torch.randperm(end - first)[:length] + first).tolist() + [-1] * (width - length) for length in lengths
    ]
    return ints(rows)


def assert_close(actual, *arguments, **options):
    expected = reference_attention.sparse_attention(*arguments, SCALE, **options)
    torch.testing.assert_close(actual.float(), expected, rtol=0.02, atol=0.02 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("dtype", "heads", "options"),
    [
        (torch.bfloat16, 20, {}),
        (FP8, 3, {"cache_scale": 0.5}),
        (SCALED, 16, {}),
        # Several of Hopper's tiles of heads, padded and whole.
        pytest.param(torch.bfloat16, 100, {}, marks=pytest.mark.gpu),
        pytest.param(SCALED, 64, {}, marks=pytest.mark.gpu),
    ],
)
def test_split_or_not_it_gives_the_same_bytes_and_matches_the_reference(dtype, heads, options):
    inputs = (*queries(3, heads), pool(dtype), listed([2 * SEGMENT + 5, 0, 1], 2 * SEGMENT + 9))
    with counting() as counted:
        whole, split = (sparse_attention(*inputs, SCALE, split=split, **options) for split in (False, True))
    assert_close(whole, *inputs, **options)
    assert same_bytes(whole, split)
    assert not whole[1].any()
    assert (counted.attention_launches, counted.bad_slots) == (2, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, SCALED])
def test_a_head_does_not_depend_on_how_many_others_there_are(dtype):
    rows, length = (150, 2048) if DEVICE.type == "cuda" else (1, SEGMENT + 9)
    (q_latent, q_rope), keys = queries(rows, 64), pool(dtype, pages=50)
    indices = listed([length] * rows, length, end=2400)
    together = sparse_attention(q_latent, q_rope, keys, indices, SCALE)
    for own in (slice(8, 16), slice(16, 32), slice(32, 64)):
        apart = sparse_attention(q_latent[:, own], q_rope[:, own], keys, indices, SCALE)
        assert same_bytes(together[:, own], apart)


@pytest.mark.parametrize(("multiprocessors", "parts"), [(6, 6), (5, 3), (2, 2), (1, 1)])
def test_a_row_gets_the_parts_that_fill_the_gpu_once(monkeypatch, multiprocessors, parts):
    indices = listed([SEGMENT + 9], 5 * SEGMENT + 3)
    indices[0, -1] = 60
    inputs = (*queries(1, 4), pool(torch.bfloat16), indices, SCALE)
    whole, target = sparse_attention(*inputs, split=False), replace(TARGET, multiprocessors=multiprocessors)
    launches, launch = [], attention.Launch.__call__
    monkeypatch.setattr(attention.Launch, "__call__", lambda self: launches.append(self) or launch(self))
    assert same_bytes(attention.attend(*inputs, target), whole)
    assert launches[0].arguments["parts"] == parts


def test_a_row_does_not_depend_on_its_batch_or_on_the_width_of_indices():
    (q_latent, q_rope), keys, indices = (
        queries(3, 4),
        pool(torch.bfloat16),
        listed([7, SEGMENT + 9, 3], 3 * SEGMENT),
    )
    alone = sparse_attention(q_latent[1:2], q_rope[1:2], keys, indices[1:2, : SEGMENT + 9], SCALE)
    assert same_bytes(alone[0], sparse_attention(q_latent, q_rope, keys, indices, SCALE)[1])


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (torch.bfloat16, 2051),
        (SCALED, 8195),
        pytest.param(torch.bfloat16, 8195, marks=pytest.mark.gpu),
        pytest.param(FP8, 4099, marks=pytest.mark.gpu),
    ],
)
def test_the_widths_that_qsa_returns_are_attended_to_the_end(dtype, width):
    inputs, indices = (*queries(2, 4), pool(dtype)), listed([SEGMENT + 9] * 2, width)
    # Few tokens, so that each one matters: at both sides of each window's edge, and in the last place.
    indices[0] = -1
    indices[0, 2047::2048], indices[0, 2048::2048], indices[0, -2], indices[0, -1] = 50, 60, 576, 70
    with counting() as counted:
        whole, split = (sparse_attention(*inputs, indices, SCALE, split=split) for split in (False, True))
    assert_close(whole, *inputs, indices)
    assert same_bytes(whole, split)
    assert same_bytes(whole[1], sparse_attention(*inputs, indices[:, : SEGMENT + 9], SCALE, split=False)[1])
    assert counted.bad_slots == 2


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, SCALED])
def test_full_rows_of_the_greatest_width_give_the_same_bytes_split_or_not(dtype, heads):
    inputs = (*queries(200, heads), pool(dtype, pages=200), listed([8195, 4100] * 100, 8195, end=9600))
    whole = sparse_attention(*inputs, SCALE, split=False)
    assert_close(whole, *inputs)
    assert same_bytes(whole, sparse_attention(*inputs, SCALE, split=True))


@pytest.mark.parametrize("split", [False, True])
def test_holes_and_slots_outside_the_pool_are_skipped_and_only_the_latter_counted(split):
    inputs, indices = (*queries(1, 4), pool(torch.bfloat16)), listed([SEGMENT + 9], SEGMENT + 9)
    indices[0, :SEGMENT] = -1
    expected = indices.clone()
    indices[0, 3], indices[0, 5] = 576, 2**31 - 1
    with counting() as counted:
        assert_close(sparse_attention(*inputs, indices, SCALE, split=split), *inputs, expected)
    assert counted.bad_slots == 2


def test_positions_go_through_the_block_table():
    inputs, table = (*queries(3, 4), pool(SCALED)), ints([[7, 2, 9], [3, 11, -1]])
    paging = {"block_table": table, "requests": ints([1, 0, 2])}
    indices = ints([[0, 50, 95, 96], [1, 47, 143, 144], [0, -1, -1, -1]])
    with counting() as counted:
        actual = sparse_attention(*inputs, indices, SCALE, **paging)
    assert_close(actual, *inputs, ints([[144, 530, 575], [337, 383, 479], [-1] * 3]))
    assert counted.bad_slots == 3


def test_scores_far_apart_do_not_overflow():
    (q_latent, q_rope), keys, indices = queries(1, 4), pool(torch.bfloat16), listed([2 * SEGMENT], 2 * SEGMENT)
    inputs = (q_latent * 64, q_rope, keys, indices)
    assert_close(sparse_attention(*inputs, SCALE), *inputs)


PAGE = 64
PATHS = {
    "paged": (1, 1, {"split": False}),
    "grouped-head decode": (1, 16, {"split": True}),
    "extend": (2, 4, {"split": False}),
    "split-extend with a cached prefix": (2, 4, {"split": True}),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("boundary", [2**31, 2**32], ids=["signed overflow", "wrap-around"])
def test_a_pool_past_int32_is_read_right_and_only_because_of_the_offset_rule(monkeypatch, path, boundary):
    rows, heads, options = PATHS[path]
    far = boundary // (PAGE * 656) + 1
    # A wrapped offset must land in our own memory: 2^32 bytes before the right place.
    lead = 2**32 - boundary
    storage = torch.empty(lead + (far + 1) * PAGE * 656, dtype=torch.uint8, device=DEVICE)
    keys = storage[lead:].view(far + 1, PAGE, 656)
    storage[lead + far * PAGE * 656 - 2**32 :][: PAGE * 656] = 0
    keys[3], keys[far] = tokens(PAGE, SCALED), tokens(PAGE, SCALED)
    indices = ints(
        [
            [*range(PAGE), *[-1] * (SEGMENT - PAGE), *range(PAGE, PAGE + 60 + row), *[-1] * (1 - row)]
            for row in range(rows)
        ]
    )
    paging = {"block_table": ints([[far, 3] if "prefix" in path else [3, far]]), "requests": ints([0] * rows)}
    if path in ("grouped-head decode", "extend"):
        slots = paging["block_table"][0, indices // PAGE] * PAGE + indices % PAGE
        indices, paging = slots.where(indices >= 0, -1), {}
    inputs = (*queries(rows, heads), keys, indices)
    assert_close(sparse_attention(*inputs, SCALE, **paging, **options), *inputs, **paging)

    monkeypatch.setattr(attention, "offset_type", lambda *tensors: tl.int32)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(sparse_attention(*inputs, SCALE, **paging, **options), *inputs, **paging)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, SCALED])
def test_int64_offsets_change_no_byte_in_a_busy_step(monkeypatch, dtype, heads):
    inputs = (*queries(400, heads), pool(dtype, pages=50), listed([2048] * 400, 2048, end=2400))
    narrow = sparse_attention(*inputs, SCALE)
    assert same_bytes(
        narrow[-1:], sparse_attention(*(x[-1:] for x in inputs[:2]), inputs[2], inputs[3][-1:], SCALE)
    )
    monkeypatch.setattr(attention, "offset_type", lambda *tensors: tl.int64)
    assert same_bytes(narrow, sparse_attention(*inputs, SCALE))


@pytest.mark.parametrize("large", ["keys", "values"])
@pytest.mark.parametrize(("last", "expected"), [(2**31 - 1, tl.int32), (2**31, tl.int64)])
def test_either_tensor_decides_the_width_exactly_at_the_boundary(monkeypatch, large, last, expected):
    caches = {"keys": tokens(2, FP8)[:, None], "values": tokens(2, FP8)[:, None, :512]}
    width = caches[large].shape[2]
    sliced = torch.empty(last + 17, dtype=torch.uint8, device=DEVICE)[16:]
    caches[large] = sliced.as_strided((2, 1, width), (last - width + 1, width, 1)).copy_(caches[large])
    assert largest_offset(caches[large]) == last
    widths, launch = [], attention.Launch.__call__

    def note_the_width(kernel):
        widths.append(kernel.arguments["OFFSET"])
        launch(kernel)

    monkeypatch.setattr(attention.Launch, "__call__", note_the_width)
    inputs, values = (*queries(1, 4), caches["keys"].view(FP8), ints([[0, 1]])), caches["values"].view(FP8)
    assert_close(sparse_attention(*inputs, SCALE, values=values), *inputs, values=values)
    assert widths == [expected]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q_rope", lambda value: value[:, :1]),
        ("keys", lambda value: value.half()),
        ("keys", lambda value: value[..., :512]),
        ("indices", lambda value: value.repeat(1, 4098)),
        ("scale", lambda value: float("nan")),
        ("requests", lambda value: ints([0])),
        ("values", lambda value: randn(12, 48, 512)),
        ("split", lambda value: 2),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    arguments = dict(zip(("q_latent", "q_rope"), queries(1, 4), strict=True))
    arguments |= {"keys": pool(torch.bfloat16), "indices": ints([[50, 51]]), "scale": SCALE}
    with pytest.raises((TypeError, ValueError), match=name):
        sparse_attention(**arguments | {name: change(arguments.get(name))})


@pytest.mark.gpu
def test_a_graph_captured_on_empty_rows_replays_full_ones():
    inputs, indices = (*queries(2, 64), pool(SCALED)), listed([0, 0], 2 * SEGMENT)
    graph, replayed = captured(lambda: sparse_attention(*inputs, indices, SCALE))
    indices.copy_(listed([2 * SEGMENT, 9], 2 * SEGMENT))
    graph.replay()
    assert same_bytes(replayed, sparse_attention(*inputs, indices, SCALE, split=False))
