"""V4 and QSA never store a plausible wrong key: it is right, or the call raises, or it is NaN and counted."""

import copy
import random

import pytest
import torch

from indexfuse.indexer.families import grouped
from tests.indexer.grouped_support import SMALL_QSA, SMALL_V4, Sequence, loaded
from tests.indexer.support import both_paths
from tests.support import captured, counting, ints, randn, same_bytes

families = pytest.mark.parametrize("config", [SMALL_V4, SMALL_QSA], ids=["v4", "qsa"])


@pytest.fixture
def unchecked(monkeypatch):
    """As under capture."""
    monkeypatch.setattr(grouped, "may_wait", lambda device: False)


def start(config, fused, tokens=12, **state):
    indexer = loaded(config, fused=fused)
    return Sequence(indexer.spec, tokens).start(indexer, **state)


def write(run, *steps):
    for step in steps:
        run.step(step, select=False)
    return run


def one_pass(run):
    return write(run.sequence.start(run.indexer), range(len(run.sequence.hidden)))


def give_other_pages(run):
    """The first page of the pool is nobody's."""
    run.cache[0] = run.cache[run.sequence.table[0, 0]].clone()
    run.sequence.table[0, 0] = 0


@families
@both_paths
def test_the_default_state_covers_a_repeated_step_and_a_rollback(config, fused):
    run = write(start(config, fused, 24), range(6), range(6, 12), range(6, 12))
    run.batch({0: range(7, 23)}, select=False, wrong=slice(None))
    assert same_bytes(write(run, range(7, 24)).cache, one_pass(run).cache)


# What goes before a step that resumes at position 6, and what the refusal names.
HISTORIES = {
    "rollback": ({"drafts": 1}, lambda run: write(run, range(12)), "drafts=1"),
    "new": ({}, lambda run: None, "state lacks"),
    "forgotten": ({}, lambda run: write(run, range(6)).state.forget(0), "state lacks"),
    "reused": ({}, lambda run: give_other_pages(write(run, range(6))), "other pages"),
    "reused-later": ({}, lambda run: give_other_pages(write(run, range(12))), "other pages"),
    "rejected-then-skipped": ({}, lambda run: write(run, range(8), range(4, 5)), "skip none"),
}
histories = pytest.mark.parametrize(("state", "before", "cause"), HISTORIES.values(), ids=HISTORIES)


@families
@both_paths
@histories
def test_an_eager_step_that_lacks_a_token_raises_and_changes_nothing(config, fused, state, before, cause):
    run = start(config, fused, **state)
    before(run)
    tensors = [run.cache, *vars(run.state).values()]
    untouched = copy.deepcopy(tensors)
    with pytest.raises(ValueError, match=f"Request 0 cannot go on at position 6.*{cause}"):
        run.step(range(6, 12))
    assert all(map(same_bytes, tensors, untouched))


@families
@both_paths
@histories
@pytest.mark.usefixtures("unchecked")
def test_an_unchecked_step_stores_nan_and_counts(config, fused, state, before, cause):
    run = start(config, fused, **state)
    before(run)
    run.cache.view(torch.uint8).zero_()
    with counting() as counted:
        write(run, range(6, 8))
    assert run.keys().isnan().all(dim=1).tolist() == [False, True, False]
    assert counted.bad_positions > 0


@pytest.mark.gpu
@families
def test_a_captured_step_repeats_and_stores_nan_for_a_lost_token(config):
    run = write(start(config, True, 8), range(6))
    arguments = run.arguments({0: range(6, 8)})
    graph, _ = captured(lambda: run.indexer(**arguments))
    graph.replay()
    assert same_bytes(run.cache, one_pass(run).cache)
    run.state.forget(0)
    with counting() as counted:
        graph.replay()
    assert run.keys()[1].isnan().all()
    assert counted.bad_positions > 0


@families
@both_paths
@pytest.mark.parametrize("restore", [False, True], ids=["moved", "restored"])
def test_a_request_goes_on_with_other_pages_when_the_caller_says_so(config, fused, restore):
    run = write(start(config, fused), range(6))
    give_other_pages(run)
    if restore:
        saved = copy.deepcopy(run.state)
        run.state.forget(0)
        run.state.rows[0], run.state.tags[0] = saved.rows[0], saved.tags[0]
    else:
        run.state.moved(0)
    assert torch.equal(write(run, range(6, 12)).keys(), one_pass(run).keys())


@both_paths
def test_qsa_resumes_on_a_group_without_a_state(fused):
    run = write(start(SMALL_QSA, fused), range(8, 12))
    assert torch.equal(run.keys()[2], one_pass(run).keys()[2])


@families
@pytest.mark.parametrize("positions", [[0, 1, 3], [0, 1, 1], [1, 0]])
def test_a_requests_tokens_must_be_one_run(config, positions):
    with pytest.raises(ValueError, match="request 0 must be consecutive"):
        start(config, True).step(positions)


@families
@pytest.mark.parametrize("seed", range(2))
def test_whatever_the_steps_a_key_is_right_or_nan_on_both_paths(config, seed, monkeypatch):
    draws, checked = random.Random(seed), start(config, False, 32, drafts=3)
    runs = [checked.sequence.start(loaded(config, fused=fused), drafts=3) for fused in (True, False)]
    right, position = [one_pass(run).keys() for run in runs], 0
    for _ in range(8):
        first = min(max(position + draws.choice([0, 0, 0, -2, -3, -7, 1]), 0), 31)
        step = range(first, min(first + draws.randint(1, 6), 32))
        position, ended = step.stop, [token // 4 for token in step if token % 4 == 3]
        checked.state = copy.deepcopy(runs[0].state)
        with monkeypatch.context() as patch:
            patch.setattr(grouped, "may_wait", lambda device: False)
            keys = [write(run, step).keys()[ended] for run in runs]
        for stored, expected in zip(keys, right, strict=True):
            assert ((stored == expected[ended]).all(dim=1) | stored.isnan().all(dim=1)).all()
        assert torch.equal(keys[0].isnan(), keys[1].isnan())
        assert torch.equal(runs[0].state.tags, runs[1].state.tags)
        if keys[0].isnan().any():
            with pytest.raises(ValueError, match="state lacks"):
                write(checked, step)


def with_a_short_table(config, fused):
    run = start(config, fused)
    run.indexer.cos_sin, run.sequence.rope_positions[:] = run.indexer.cos_sin[:8], torch.arange(12)
    return run


@families
@both_paths
def test_an_eager_step_past_the_rope_table_raises(config, fused):
    with pytest.raises(ValueError, match=r"positions has 8, .*0 to 7.*max_position_embeddings"):
        with_a_short_table(config, fused).step(range(12))


@families
@both_paths
@pytest.mark.usefixtures("unchecked")
def test_unchecked_keys_and_queries_past_the_rope_table_are_nan_and_counted(config, fused):
    run = with_a_short_table(config, fused)
    run.cache.view(torch.uint8).zero_()
    with counting() as counted:
        queries, _ = run.indexer.prepare(**run.arguments({0: range(12)}))
    assert queries.float().isnan().flatten(1).all(dim=1).tolist() == [False] * 8 + [True] * 4
    assert run.keys().isnan().all(dim=1).tolist() == [False, False, True]
    assert counted.bad_positions == 4


@both_paths
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_coordinate_past_int32_does_not_wrap_in_the_state(fused, dtype):
    indexer = loaded(SMALL_QSA, fused=fused)
    run = Sequence(indexer.spec, 4, dtype=dtype).start(indexer)
    run.cache.view(torch.uint8).zero_()
    run.sequence.rope_positions[1, 0] = 2**32 + 5
    assert write(run, range(2), range(2, 4)).keys().isnan().all()


@families
@both_paths
def test_a_state_that_another_layer_has_used_is_not_pooled_from(config, fused):
    first, second = (start(config, fused) for _ in range(2))
    second.state = first.state
    write(first, range(6))
    write(second, range(6))
    with pytest.raises(ValueError, match="Each layer needs a state of its own"):
        first.step(range(6, 8))
    assert same_bytes(write(second, range(6, 12)).keys(), one_pass(second).keys())


@both_paths
@pytest.mark.parametrize("checked", [True, False])
def test_tokens_without_a_page_yet_are_told_from_another_requests(fused, checked, monkeypatch):
    monkeypatch.setattr(grouped, "may_wait", lambda device: checked)
    indexer, hidden = loaded(SMALL_QSA, fused=fused), randn(20, 256, dtype=torch.bfloat16)
    cache = hidden.new_zeros(4, 4, 128)

    def resume(table):
        state = indexer.new_state(1)
        for span, pages in ((range(18), [0, -1]), (range(18, 20), table)):
            tokens = {"positions": ints(span), "requests": ints([0] * len(span)), "block_table": ints([pages])}
            indexer(hidden[span.start : span.stop], **tokens, state=state, cache=cache)
        return cache[table[1], 0]

    assert resume([0, 1]).isfinite().all()
    if checked:
        with pytest.raises(ValueError, match="a request with other pages"):
            resume([2, 3])
    else:
        assert resume([2, 3]).isnan().all()
