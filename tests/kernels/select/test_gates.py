"""Long prefill rows keep only the scores that pass a gate, which must never show in the result."""

import pytest
import torch

from indexfuse import topk_paged
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front import reference
from indexfuse.kernels.score import survivors
from indexfuse.kernels.score.schedule import NO_ROOM
from indexfuse.kernels.select import gate, paged
from indexfuse.kernels.select import reference as select_reference
from tests.kernels.select.test_matrix import PATTERNS
from tests.kernels.select.test_paged import composed
from tests.support import DEVICE, TARGET, captured, counting, filled_cache, ints, queries, slots_of

ROOM, FIRST_ENTRY = survivors.ROOM.value, survivors.FIRST_ENTRY.value


def smooth(length):
    return torch.nn.functional.interpolate(torch.randn(1, 1, length // 512), length, mode="linear").flatten()


def repeated(period):
    return lambda length: smooth(8 * period)[::8].repeat(length // period + 1)[:length]


LIKE_TRAINED = {
    "normal": torch.randn,
    "sink": lambda length: torch.randn(length) + 9 * (torch.arange(length) < 64),
    "rising": PATTERNS["rising"],
    "smooth": smooth,
    "99% zeros": lambda length: (torch.randn(length) - 2.33).relu(),
    "all equal": torch.zeros,
    "few values": PATTERNS["few values"],
    **{f"period {period}": repeated(period) for period in (128, 1000, 4096, 32768)},
}


@pytest.fixture
def gates_from_200_keys(monkeypatch):
    monkeypatch.setattr(paged, "MAX_UNGATED_BYTES", 0)
    monkeypatch.setattr(paged, "MAX_UNGATED_KEYS", 200)


def passing(scores, k):
    """Which of a row's scores pass the gate that its sample gives."""
    pages = torch.arange(len(scores) // 64)
    cells = torch.zeros(max(len(pages), 64))
    cells[: len(pages)] = scores[pages * 64 + (pages * survivors.GOLDEN.value >> 8) % 64]
    cells = cells.to(DEVICE)
    plan = gate.plan_gates(slice(0, 1), len(scores), len(cells), 0, k, TARGET, DEVICE)
    plan({"scores": cells, "lengths": ints([len(scores)])})
    cells = cells.cpu()
    is_early = torch.arange(len(scores)) // 64 * 64 <= cells.view(torch.int32)[survivors.LAST_EARLY_KEY.value]
    return ~(scores < torch.where(is_early, cells[survivors.EARLY.value], cells[survivors.LATE.value]))


@pytest.mark.parametrize("pattern", LIKE_TRAINED)
@pytest.mark.parametrize(("length", "k"), [(20000, 2048), (1 << 20, 2048), (70000, 512)])
def test_a_gate_passes_the_best_k_and_no_more_than_find_room(pattern, length, k):
    scores = LIKE_TRAINED[pattern](length)
    passes = passing(scores, k)
    assert passes[select_reference.select_topk(scores[None], torch.tensor([length]), k)[0]].all()
    assert passes.sum() <= ROOM


def test_a_gate_of_infinity_passes_no_late_number():
    scores = torch.randn(9000).where(torch.rand(9000) < 0.5, torch.inf)
    assert scores[passing(scores, 8)].isinf().all()


def select_listed(scores, positions, length, k, count=None):
    """The selection from one row's list, and whether the row was left for the overflow kernel."""
    cells = torch.full((survivors.ROW_CELLS.value,), -7, dtype=torch.int32)
    cells[survivors.COUNT.value] = count or len(scores)
    cells[FIRST_ENTRY:][: 2 * len(scores)] = torch.stack([scores.view(torch.int32), positions], 1).flatten()
    rows, out, starts = Rows(ints([[0]]), ints([length]), ints([0])), ints([[-5] * k]), ints([0, 0])
    select = paged.plan_selector(rows, slice(0, 1), length, 0, out, TARGET)
    select(dict(vars(rows), scores=cells.view(torch.float32).to(DEVICE), row_starts=starts, out=out))
    return out[0].cpu(), int(starts[0]) == NO_ROOM.value


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("size", "length", "k"), [(4096, 5000, 2048), (4097, 1 << 20, 2048), (ROOM, 2**31 - 1, 700), (9, 65537, 1)]
)
def test_a_list_in_any_order_gives_what_its_scores_give_in_order(pattern, size, length, k):
    # Half of them are neighbours, and the last is the row's last.
    spread = torch.linspace(size // 2, length - 1, size - size // 2, dtype=torch.float64)
    positions, scores = torch.cat([torch.arange(size // 2), spread.long()]).int(), PATTERNS[pattern](size)
    order = torch.randperm(size)
    with counting() as counted:
        picked, is_left = select_listed(scores[order], positions[order], length, k)
    assert torch.equal(
        picked, positions[select_reference.select_topk(scores[None], torch.tensor([size]), k)[0]]
    )
    assert (is_left, counted.nan_rows) == (False, int(scores.isnan().any()))


@pytest.mark.parametrize(("numbers", "count"), [(7, 7), (7, 20), (20, ROOM + 1)], ids=["short", "NaN", "full"])
def test_a_list_that_may_lack_a_winner_leaves_its_row_to_be_scored_again(numbers, count):
    scores = torch.randn(20).where(torch.arange(20) < numbers, torch.nan)
    picked, is_left = select_listed(scores, torch.arange(20).int(), 9000, 8, count)
    assert (picked.tolist(), is_left) == ([-5] * 8, True)


@pytest.mark.usefixtures("gates_from_200_keys")
@pytest.mark.parametrize("heads", [20, 32, 64, 128])
def test_short_and_long_rows_of_several_requests(heads):
    cache, table = filled_cache([1100, 204, 700])
    table[0, 3] = -1
    requests = ints([0] * 3 + [1] * 5 + [2, 0, 2])
    lengths = ints([1098, 1099, 1100, 199, 200, 201, 202, 3, 640, 513, 700])
    inputs = (*queries(len(lengths), heads), cache, table, lengths, 8)
    with counting() as counted:
        picked = topk_paged(*inputs, requests=requests)
    assert torch.equal(picked, composed(*inputs, requests=requests))
    assert (counted.score_launches, counted.select_launches, counted.redone_rows) == (2, 1, 0)
    assert counted.bad_pages > 0


@pytest.mark.usefixtures("gates_from_200_keys")
def test_rows_whose_gate_is_too_high_are_scored_again(monkeypatch):
    monkeypatch.setattr(gate, "passing_samples", lambda k: 1)
    cache, table = filled_cache([600])
    inputs = (*queries(4, 32), cache, table, ints([150, 598, 599, 600]), 199)
    options = {"requests": ints([0] * 4), "slot_table": table}
    with counting() as counted:
        picked = topk_paged(*inputs, **options)
    positions = composed(*inputs, requests=options["requests"])
    assert torch.equal(picked, slots_of(table[0], positions.clamp(min=0)).int().where(positions >= 0, -1))
    assert counted.redone_rows > 0


def test_launches_do_not_follow_the_longest_request():
    def launches(keys):
        rows = Rows(torch.zeros(1, keys // 64, dtype=torch.int32, device=DEVICE), *[ints([0] * 4096)] * 2)
        operands = paged.Operands(*queries(1, 64), filled_cache([1])[0])
        plan = paged.PagedTopK(rows, operands, ints([[0] * 2048]), TARGET, paged.DEFAULT_SCRATCH_BYTES)
        return len(plan._launches), 4 * plan._cells

    assert launches(1 << 15) == launches(1 << 20) == (5, paged.DEFAULT_SCRATCH_BYTES)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("keys", ["normal", "three", "NaN"])
def test_a_long_prefill_equals_scoring_and_then_selecting(heads, keys):
    cache, table = filled_cache([150000, 17000])
    if keys == "three":
        three = torch.randn(3, 128, device=DEVICE)[torch.randint(3, (150000,))]
        slots = slots_of(table[0], ints(range(150000)))
        reference.write_cache(cache, slots, *reference.quantize(three, pow2_scales=False))
    elif keys == "NaN":
        reference.cache_views(cache)[1][table[0, 100:900].long()] = torch.nan
    requests, lengths = ints([0] * 301 + [1] * 999), ints([*range(149700, 150001), *range(16002, 17001)])
    inputs = (*queries(1300, heads), cache, table, lengths, 2048)
    graph, picked = captured(lambda: topk_paged(*inputs, requests=requests))
    expected = composed(*inputs, requests=requests)
    for _ in range(20):
        picked.fill_(-5)
        with counting() as counted:
            graph.replay()
        assert torch.equal(picked, expected)
    assert (counted.score_launches, counted.nan_rows) == (2, 301 * (keys == "NaN"))
    assert 0 <= counted.redone_rows - counted.nan_rows <= 3
