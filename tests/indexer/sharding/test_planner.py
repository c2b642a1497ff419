from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexfuse import IndexerSpec
from indexfuse.indexer.sharding.links import MICROSECOND, Link
from indexfuse.indexer.sharding.planner import Planner, Prefill, gains_from_more_heads
from indexfuse.tools.models.small import find_config

K = 1024
EIGHT = SimpleNamespace(rank=0, size=8)


def link(row_bytes, gigabytes_a_second):
    return Link(60 * MICROSECOND, 80 * MICROSECOND, row_bytes * 1000 // gigabytes_a_second)


def planner(gigabytes_a_second=200, **changes):
    fitted = Planner(
        spec=IndexerSpec.from_config(find_config("glm-5")),
        selecting_layers=100,
        host_microseconds=lambda rows: 1400,
        gather=link(8 * K, gigabytes_a_second),
        attention=link(17 * K, gigabytes_a_second),
        heads=8,
    )
    return replace(fitted, **changes)


def prefill(new, cached, **changes):
    return Prefill([new], [cached + new], can_attend=True, needs_all_indices=False)._replace(**changes)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3000), st.sampled_from([0, 5, 2047, 9000, 2**20])), max_size=6),
    st.integers(0, 40),
    st.sampled_from([2, 3, 4, 8]),
    st.tuples(st.booleans(), st.booleans()),
)
def test_bounds_cover_each_row_once_and_indices_are_gathered_for_all_who_read_them(
    requests, start, size, flags
):
    new = [count for count, _ in requests]
    step = Prefill(new, [count + cached for count, cached in requests], start, *flags)
    shards = planner(always=True).plan(SimpleNamespace(rank=0, size=size), step)
    assert (shards is None) == (sum(new) == 0)
    if shards:
        assert (shards.bounds[0], shards.bounds[-1], len(shards.bounds)) == (start, start + sum(new), size + 1)
        assert min(shards.sizes) >= 0
        assert shards.attends <= step.can_attend
        assert shards.gathers == (step.needs_all_indices or not shards.attends)


def test_bounds_balance_scoring_plus_attention():
    first_rank = {
        attends: planner(always=True).plan(EIGHT, prefill(8 * K, 0, can_attend=attends)).sizes[0]
        for attends in (False, True)
    }
    # By scoring alone, the first rank would take all rows that have at most k keys, and more.
    assert K < first_rank[True] < 2.2 * K < 3 * K < first_rank[False]
    late = planner().plan(EIGHT, prefill(8 * K, 120 * K)).sizes
    assert max(late) < 1.06 * min(late)


@pytest.mark.parametrize(
    ("gigabytes_a_second", "new", "cached", "expected"),
    [
        pytest.param(200, 8 * K, 0, "attention too", id="fresh"),
        pytest.param(200, 512, 1024 * K, "indexer", id="short turn on a long context"),
        pytest.param(200, 100, 8 * K, None, id="bound by the host"),
        pytest.param(10, 8 * K, 8 * K, None, id="slow link"),
        pytest.param(5, 4 * K, 512 * K, "indexer", id="slow link, long context"),
    ],
)
def test_a_step_is_shared_only_as_far_as_that_pays(gigabytes_a_second, new, cached, expected):
    shards = planner(gigabytes_a_second).plan(EIGHT, prefill(new, cached))
    assert (shards and ("attention too" if shards.attends else "indexer")) == expected


def test_layers_that_reuse_a_selection_save_no_scoring():
    step = prefill(512, 400 * K, can_attend=False)
    assert [bool(planner(selecting_layers=share).plan(EIGHT, step)) for share in (100, 25)] == [True, False]


def test_attention_stays_whole_where_one_rank_would_need_more_memory_than_stock():
    step = Prefill([2000, 200], [2000, 2**22], can_attend=True)
    assert not planner(always=True, heads=16).plan(EIGHT, step).attends


def test_only_padded_heads_gain():
    shapes = [(8, 8), (16, 8), (32, 2), (4, 4), (64, 2), (0, 8), (24, 4)]
    assert [gains_from_more_heads(*each) for each in shapes] == [True] * 4 + [False] * 3
