"""SGLang's real Triton kernels on pools past 2^31 elements, before and after the patches.

A wrapped offset points 2^32 elements back. Each pool has that much of its own storage before it.
"""
# ruff: noqa: E402

import importlib.metadata

import pytest
import torch

from tests.patches.support import allow_missing_torchvision

allow_missing_torchvision()

from indexfuse.hooks import Host
from indexfuse.hooks.patcher import Patcher, State
from indexfuse.hooks.seams import resolve
from indexfuse.patches.sglang import releases
from indexfuse.patches.sglang.fixes import offset_width
from indexfuse.settings import Settings
from tests.indexer.support import V32
from tests.support import DEVICE, ints, randn

DIM, TOKENS = 16, 4


@pytest.fixture
def apply():
    patcher = Patcher()
    yield lambda patch: patcher.apply(patch, Host(importlib.metadata.version("sglang"), V32), Settings()).state
    patcher.undo()


def far_rows(values):
    """A pool whose last rows hold `values`, past 2^31, and the int32 indices of those rows."""
    width, first = values[0].numel(), 2**31 // values[0].numel() + 1
    storage = torch.empty(2**31 + (first + len(values)) * width, dtype=values.dtype, device=DEVICE)
    storage[: (len(values) + 2) * width] = 0
    pool = storage[2**31 :].view(-1, *values.shape[1:])
    pool[first:] = values
    return pool, ints(range(first, first + len(values)))


def gather(pool, pages):
    launch = resolve(f"{releases.INDEX_CACHE_MODULE}:_get_k_and_s_triton")
    return launch(pool, pages[None], ints([64], torch.int64), 64, 64, 64, 128)[0]


def test_the_gather_is_patched_exactly_where_it_reads_another_page(apply):
    page = torch.randint(1, 256, (1, 8448), dtype=torch.uint8, device=DEVICE)
    inputs, expected = far_rows(page), page[0, :8192].view(64, 128)
    stock_is_right = torch.equal(gather(*inputs), expected)
    assert apply(offset_width.GATHER) is (State.NOT_NEEDED if stock_is_right else State.APPLIED)
    assert torch.equal(gather(*inputs), expected)


def decode(launch, q, keys, values, slots):
    out, bounds = torch.zeros_like(q), ints([0, TOKENS])
    partials = (q.new_zeros(1, q.shape[1], 1, DIM).float(), q.new_zeros(1, q.shape[1], 1).float())
    launch(q, keys, values, out, bounds, slots, *partials, ints([1]), 1, 1.0, 1.0, 1.0)
    return out


def extend(launch, q, keys, values, slots):
    out, own = torch.zeros_like(q), q.new_zeros(1, 1, DIM)
    launch(
        q, own, own, out, keys, values, ints([0, 1]), ints([0, TOKENS]), slots, None, True, None, 1, 1.0, 1.0
    )
    return out


def unified(launch, q, keys, values, slots):
    out = torch.zeros_like(q)
    launch(q, out, keys, values, 1.0, 1.0, ints([0, 1]), ints([0, TOKENS]), slots, ints([TOKENS - 1]), 1)
    return out


@pytest.mark.parametrize(
    ("run", "heads", "launcher"),
    [
        (decode, 1, "decode_attention:decode_attention_fwd"),
        (decode, 4, "decode_attention:decode_attention_fwd"),
        (extend, 1, "extend_attention:extend_attention_fwd"),
        (unified, 1, "extend_attention:extend_attention_fwd_unified"),
    ],
)
def test_attention_is_patched_exactly_where_int32_slots_wrap(apply, run, heads, launcher):
    def attend(*inputs):
        return run(resolve(f"{offset_width.ATTENTION_KERNELS}.{launcher}"), q, *inputs)

    q, near = randn(1, heads, DIM).half(), randn(TOKENS, 1, DIM).half()
    far, slots = far_rows(near)
    expected = attend(near, near, ints(range(TOKENS)))
    assert expected.any()
    assert torch.equal(attend(far, far, slots), expected) == (
        launcher not in releases.NARROW_ATTENTION_LAUNCHERS
    )
    assert apply(offset_width.TRITON_ATTENTION) is State.APPLIED
    assert torch.equal(attend(far, far, slots), expected)


def test_indices_stay_narrow_while_both_pools_are_small():
    small, large, slots = torch.empty(8, device="meta"), torch.empty(2**31 + 1, device="meta"), ints([1])
    assert offset_width._wide_enough(slots, small, small) is slots
    assert offset_width._wide_enough(slots, small, large).dtype == torch.int64
