import torch

from indexfuse.kernels.select.mapping import to_slots
from tests.support import TARGET, ints

TABLE = [[5, 2], [7, -1]]


def test_positions_become_slots_in_their_own_order():
    positions = ints([[0, 63, 64, -1], [3, 9, -1, -1]])
    to_slots(positions, ints(TABLE), None, slots := torch.empty_like(positions), TARGET)
    assert slots.tolist() == [[320, 383, 128, -1], [451, 457, -1, -1]]


def test_it_works_in_place_and_never_leaves_the_table():
    positions = ints([[1, 64, 128], [1, 64, 128], [1, 64, 128]])
    to_slots(positions, ints(TABLE), ints([1, 0, 2]), positions, TARGET)
    assert torch.equal(positions, ints([[449, -1, -1], [321, 128, -1], [-1, -1, -1]]))
