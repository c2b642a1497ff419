import pytest
import torch

from indexfuse import topk_paged
from indexfuse.kernels.select import reference as select_reference
from indexfuse.kernels.select.mapping import to_slots
from indexfuse.kernels.select.matrix import ScoreRows, select_rows
from indexfuse.kernels.select.paged import row_bytes_of
from tests.support import TARGET, counting, filled_cache, ints, queries, randn

TABLE = [[5, 2], [7, -1]]


def test_positions_become_slots_in_their_own_order():
    positions = ints([[0, 63, 64, -1], [3, 9, -1, -1]])
    to_slots(positions, ints(TABLE), None, slots := torch.empty_like(positions), TARGET)
    assert slots.tolist() == [[320, 383, 128, -1], [451, 457, -1, -1]]


def test_it_works_in_place_and_never_leaves_the_table():
    positions = ints([[1, 64, 128], [1, 64, 128], [1, 64, 128]])
    with counting() as counted:
        to_slots(positions, ints(TABLE), ints([1, 0, 2]), positions, TARGET)
    assert counted.bad_slots == 6
    assert torch.equal(positions, ints([[449, -1, -1], [321, 128, -1], [-1, -1, -1]]))


@pytest.mark.parametrize(("dtype", "far"), [(torch.int32, 2**26), (torch.int64, 2**32), (torch.int64, 2**58)])
def test_a_slot_beyond_int32_gives_minus_one_and_a_count(dtype, far):
    positions = ints([[63, 64, 129, 194, -1]])
    with counting() as counted:
        to_slots(positions, ints([[2**25 - 1, 2**25, far, -far]], dtype), None, positions, TARGET)
    assert (positions.tolist(), counted.bad_slots) == ([[2**31 - 1, -1, -1, -1, -1]], 3)


@pytest.mark.parametrize("selector", ["short", "packed", "overflow"])
@pytest.mark.parametrize("mapping", ["slot_table", "offsets"])
def test_no_selector_wraps_a_slot_or_an_offset(selector, mapping):
    cache, table = filled_cache([64] * 4)
    inputs = (*queries(4, 4), cache, table, ints([64, 64, 64, 3]), 8)
    options = {
        "short": {"requests": ints(range(4))},
        "packed": {},
        "overflow": {"scratch_bytes": row_bytes_of(64)},
    }[selector]
    positions = topk_paged(*inputs)
    given = {
        "slot_table": ints([[2**25 - 1], [2**26], [-1], [2**32]], torch.int64),
        "offsets": ints([2**31 - 64, 2**31, -64, 2**32], torch.int64),
    }
    with counting() as counted:
        picked = topk_paged(*inputs, **options, **{mapping: given[mapping]})
    assert torch.equal(picked[0], positions[0] + (2**31 - 64))
    assert (picked[1:] == -1).all()
    assert (counted.bad_slots, counted.overflow_rows > 0) == (8 + 8 + 3, selector == "overflow")


@pytest.mark.parametrize("requests", [None, [1, 0, 5]])
def test_the_selection_alone_maps_as_a_second_launch_would(requests):
    scores, starts, ends = randn(3, 400), ints([7, 0, 100, 0]), ints([300, 5, 400, 0])
    table, requests = ints([[9, 4, 2], [3, 1, 8], [0, 6, -1]]), requests and ints(requests)
    positions = select_reference.select_topk(scores, (ends - starts)[:3], 16, starts=starts[:3])
    rows, (slots, expected, shifted) = ScoreRows(scores, ends, starts, True), positions.repeat(3, 1, 1)
    select_rows(rows._replace(slot_table=table, requests=requests), slots, TARGET)
    to_slots(positions, table, requests, expected, TARGET)
    assert torch.equal(slots, expected)
    select_rows(rows._replace(offsets=ints([10, 20, 2**31 - 1])), shifted, TARGET)
    assert torch.equal(shifted[:2], (positions[:2] + ints([[10], [20]])).where(positions[:2] >= 0, -1))
    assert (shifted[2, 1:] == -1).all()
