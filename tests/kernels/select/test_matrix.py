from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from indexfuse import select_topk
from indexfuse.kernels.common.launch import target_of
from indexfuse.kernels.select import lists, long_rows
from indexfuse.kernels.select import reference as select_reference
from tests.support import DEVICE, TARGET, counting, ints, randn

NAN, INF = float("nan"), float("inf")


def select_one(scores, k):
    return select_topk(scores[None].to(DEVICE), ints([len(scores)]), k)[0].tolist()


PATTERNS = {
    "normal": lambda n: torch.randn(n),
    "crowded": lambda n: 40 + 1e-4 * torch.randn(n),
    "few values": lambda n: torch.randint(-2, 3, (n,)).float(),
    "rising": lambda n: 1 + torch.arange(n) * 2.0**-23,
    "constant": lambda n: torch.full((n,), -3.0),
    "any bits": lambda n: torch.randint(-(2**31), 2**31, (n,)).int().view(torch.float32),
    "specials": lambda n: torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-45, -1e-45])[
        torch.randint(8, (n,))
    ],
}


@settings(max_examples=60, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    pattern=st.sampled_from(sorted(PATTERNS)),
    rows=st.lists(st.tuples(st.integers(0, 70), st.integers(-2, 9000)), min_size=1, max_size=3),
    k=st.sampled_from([1, 7, 512, 1000, 2047, 2048]),
    seed=st.integers(0, 2**16),
)
def test_matches_a_stable_sort(pattern, rows, k, seed):
    torch.manual_seed(seed)
    starts, lengths = (ints(values) for values in zip(*rows, strict=True))
    scores = torch.full((len(rows), 9100), INF)
    for row, (start, length) in enumerate(rows):
        scores[row, start : start + max(length, 0)] = PATTERNS[pattern](max(length, 0))
    expected = select_reference.select_topk(scores, lengths, k, starts=starts)
    assert torch.equal(select_topk(scores.to(DEVICE)[:, :9075], lengths, k, starts=starts).cpu(), expected)


@pytest.mark.parametrize(("columns", "k"), [(16385, 2048), (16512, 2048), (8192, 512), (262144, 2048)])
def test_close_rising_scores_give_the_last_k(columns, k):
    assert select_one(1 + torch.arange(columns) * 2.0**-20, k) == list(range(columns - k, columns))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("lengths", "k"), [([70001], 2048), ([8193, 33000, 20], 300)])
def test_long_rows_match_a_stable_sort(pattern, lengths, k):
    scores = torch.stack([PATTERNS[pattern](max(lengths)) for _ in lengths]).to(DEVICE)
    assert torch.equal(
        select_topk(scores, ints(lengths), k), select_reference.select_topk(scores, ints(lengths), k)
    )


@pytest.fixture
def scans(monkeypatch):
    """Counts a selection's scans of its row, and the times that its list ran full."""
    if DEVICE.type == "cuda":
        pytest.skip("only the interpreter's calls can be counted")
    counts = Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: counts.update([name]) or function(*arguments))

    count(long_rows, "list_range")
    count(lists, "_keep_best")
    return counts


def sampled_places(length):
    stretch, runs = length // long_rows.SAMPLES.value, torch.arange(long_rows.SAMPLES.value // 2)
    starts = runs * stretch + ((runs + 1) * long_rows.GOLDEN.value % 2**14 * stretch >> 14)
    return (2 * starts[:, None] + torch.arange(2)).flatten()


def is_exact(scores, k=2048):
    return (
        select_one(scores, k) == select_reference.select_topk(scores[None], ints([len(scores)]), k)[0].tolist()
    )


MISLEADING = {
    "high": lambda scores, sampled: scores.index_put_((sampled[:1000],), scores[sampled[:1000]] + 1),
    "NaN": lambda scores, sampled: scores.fill_(NAN).index_put_((sampled[:1000],), torch.rand(1000)),
    "tied": lambda scores, sampled: scores.index_fill_(0, sampled, 2.0),
    "tied at the bottom": lambda scores, sampled: scores.fill_(NAN).index_fill_(0, sampled, -INF),
}


@pytest.mark.parametrize("kind", MISLEADING)
def test_a_misleading_sample_loses_no_winner(kind):
    assert is_exact(MISLEADING[kind](torch.rand(65536), sampled_places(65536)))


def test_a_misleading_sample_costs_a_second_scan(scans):
    select_one(MISLEADING["high"](torch.rand(65536), sampled_places(65536)), 2048)
    assert scans["list_range"] == TARGET.multiprocessors + 1


ORDINARY = {
    "mostly zeros": lambda n: (torch.randn(n) - 2.33).relu(),
    "zeros of both signs": lambda n: torch.randn(n) * 0,
    "all equal": lambda n: torch.full((n,), 3.0),
    "all infinite": lambda n: torch.full((n,), INF),
    "period 64": lambda n: torch.randn(64).repeat(n // 64) + 0.01 * torch.randn(n),
    "falling teeth": lambda n: -(torch.arange(n) % 128) + 0.01 * torch.randn(n),
}


@pytest.mark.parametrize("pattern", ORDINARY)
def test_ties_and_periods_take_one_scan_and_never_fill_the_list(scans, pattern):
    assert is_exact(ORDINARY[pattern](65536))
    assert scans == {"list_range": TARGET.multiprocessors}


@pytest.mark.parametrize("pattern", [*ORDINARY, "masked"])
def test_ties_and_periods_are_selected_exactly(pattern):
    scores = ORDINARY[pattern](40960) if pattern in ORDINARY else torch.randn(40960).sub(2.33).relu().log()
    assert is_exact(scores, 1000)


@pytest.mark.parametrize("pattern", ["normal", "rising", "few values"])
def test_many_programs_can_share_one_row(monkeypatch, pattern):
    target = replace(target_of(DEVICE), multiprocessors=7)
    monkeypatch.setattr("indexfuse.indexer.functional.target_of", lambda device: target)
    scores = PATTERNS[pattern](41000)
    scores[20000] = NAN
    with counting() as counted:
        assert (
            select_one(scores, 2048)
            == select_reference.select_topk(scores[None], ints([41000]), 2048)[0].tolist()
        )
    assert counted.nan_rows == 1


def test_ties_go_to_the_lower_position():
    scores = torch.zeros(8320)
    scores[-100:] = 1
    assert select_one(scores, 2048) == [*range(1948), *range(8220, 8320)]


def test_negative_zero_equals_zero():
    assert select_one(torch.tensor([-1.0, -0.0, 0.0, -0.0, 0.0]), 2) == [1, 2]


def test_nan_ranks_below_minus_infinity_fills_its_slot_and_is_counted():
    scores = torch.tensor([NAN, -NAN] * 2048)
    scores[3000:3100] = -INF
    with counting() as counted:
        assert select_one(scores, 512) == [*range(412), *range(3000, 3100)]
        select_one(torch.full((600,), -INF), 512)
    assert (counted.nan_rows, counted.select_launches) == (1, 2)


def test_short_and_empty_rows_end_in_minus_one():
    out = ints([[7] * 6] * 4)
    assert select_topk(randn(4, 9), ints([3, 0, -5, 4]), 4, out=out[:, 1:5]).data_ptr() == out[:, 1:].data_ptr()
    assert out.tolist() == [[7, 0, 1, 2, -1, 7], [7, *[-1] * 4, 7], [7, *[-1] * 4, 7], [7, 0, 1, 2, 3, 7]]


def test_a_row_never_reaches_outside_the_tensor():
    scores = torch.arange(30.0, device=DEVICE).view(3, 10)
    picked = select_topk(scores, ints([2**40, 5, 5], torch.int64), 2, starts=ints([0, 12, -3]))
    assert picked.tolist() == [[8, 9], [-1, -1], [-1, -1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_transposed_scores(dtype):
    scores, lengths = randn(700, 2, dtype=dtype).T, ints([700, 300])
    assert torch.equal(select_topk(scores, lengths, 64), select_reference.select_topk(scores, lengths, 64))


class FloatTypes(TorchDispatchMode):
    """The float types that any operation returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.seen.add(result.dtype)
        return result


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("values", ["normal", "any bits", "around zero"])
def test_half_precision_is_selected_exactly_and_without_a_copy(dtype, values):
    shape = (3, 20003)
    bits = {
        "normal": torch.randn(shape).to(dtype).view(torch.int16),
        "any bits": torch.randint(-(2**15), 2**15, shape),
        "around zero": torch.randint(130, shape) - 2**15 * torch.randint(2, shape),
    }[values]
    scores, lengths, starts = bits.short().view(dtype).to(DEVICE), ints([20000, 8000, 2100]), ints([3, 0, 1])
    with counting() as counted, FloatTypes() as made:
        picked = select_topk(scores, lengths, 2048, starts=starts)
    assert torch.equal(picked, select_reference.select_topk(scores, lengths, 2048, starts=starts))
    assert made.seen <= {dtype}
    assert counted.nan_rows == 3 * (values == "any bits")


def test_no_rows():
    assert select_topk(randn(0, 8), ints([]), 4).shape == (0, 4)


@pytest.mark.gpu
def test_rows_beyond_a_second_grid_axis_are_all_written():
    scores = randn(65537, 8)
    picked = select_topk(scores, ints([8] * 65537), 1, out=ints([[-7]] * 65537))
    assert torch.equal(picked[:, 0].long(), scores.argmax(dim=1))


@pytest.mark.gpu
def test_ties_repeat_beside_a_busy_stream():
    scores = torch.zeros(4096)
    scores[-10:] = 1
    busy, work = torch.cuda.Stream(), randn(2048, 2048)
    for _ in range(25):
        with torch.cuda.stream(busy):
            work.sin()
        assert select_one(scores, 2048) == [*range(2038), *range(4086, 4096)]
