"""What a cell checks before it is timed. Timing itself needs a GPU, and belongs to no test."""

import pytest

from indexfuse import IndexerSpec
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.tools.bench import attention, cells, command, groups, inputs
from indexfuse.tools.bench.cases import SUITES, Case, Scope
from indexfuse.tools.bench.split import SplitBaseline
from tests.indexer.grouped_support import SMALL_QSA, SMALL_V4
from tests.indexer.support import SMALL
from tests.support import DEVICE

SPEC = IndexerSpec.from_config(SMALL | {"hidden_size": 256, "q_lora_rank": 128})
KEYS = 8 * SPEC.top_k
DECODE = Case(Scope.WHOLE, 2, 1, KEYS)
FRONT = Case(Scope.FRONT, 2, 1, KEYS, fp8=True)


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(inputs, "DEVICE", DEVICE)
    monkeypatch.setattr(inputs, "ROTATED_LAYERS", 1)
    monkeypatch.setattr(cells, "median_microseconds", lambda *sides: [3.0, 2.0])
    monkeypatch.setattr(cells, "peak_bytes", lambda call: 0)
    return lambda case: cells.measure(SPEC, case, SplitBaseline(), bandwidth=1e3)


@pytest.mark.parametrize(
    ("case", "engine_parts"),
    [
        (Case(Scope.ENCODE, 1, 2, KEYS), []),
        (FRONT, []),
        (DECODE, []),
        (Case(Scope.WHOLE, 1, 2, KEYS, scores="rising"), []),
        (Case(Scope.FRONT, 1, 65, KEYS), ["GEMMs"]),
        (Case(Scope.WHOLE, 1, 3, KEYS, is_prefill=True), []),
    ],
)
def test_a_right_result_is_timed_and_names_the_engines_parts(measure, case, engine_parts):
    timing = measure(case)
    assert (timing.stock_us, timing.ours_us, timing.engine_parts) == (3.0, 2.0, engine_parts)
    assert timing.floor_us > 0


def test_a_longer_case_is_compared_per_key(measure):
    assert measure(Case(Scope.WHOLE, 2, 1, 2 * KEYS, against=DECODE)).stock_us == 6.0


def test_an_unordered_selection_is_not_timed(measure, monkeypatch):
    select = LayerIndexer.select
    monkeypatch.setattr(LayerIndexer, "select", lambda *args, **options: select(*args, **options).flip(1))
    with pytest.raises(cells.WrongResultError, match="not the exact top-k"):
        measure(DECODE)


@pytest.mark.parametrize(("case", "message"), [(FRONT, "away from stock's"), (DECODE, "shares only")])
def test_a_result_unlike_stocks_is_not_timed(measure, monkeypatch, case, message):
    front = SplitBaseline.front

    def negated(self, layer):
        q_fp8, weights = front(self, layer)()
        return lambda: (q_fp8, -weights)

    monkeypatch.setattr(SplitBaseline, "front", negated)
    with pytest.raises(cells.WrongResultError, match=message):
        measure(case)


@pytest.mark.parametrize("suite", SUITES)
def test_a_suites_cases_have_distinct_names(suite):
    assert len({case.name for case in SUITES[suite]}) == len(SUITES[suite])


@pytest.mark.parametrize(
    ("config", "case"),
    [
        (SMALL_V4, Case(Scope.SELECT, 2, 1, 100)),
        (SMALL_QSA, Case(Scope.SELECT, 2, 1, 100, fp8=True)),
        (SMALL_QSA, Case(Scope.SELECT, 1, 5, 100, is_prefill=True)),
    ],
)
def test_a_case_of_groups_is_checked_and_timed(measure, monkeypatch, config, case):
    arguments = (IndexerSpec.from_config(config), case, SplitBaseline(), 1e3)
    timing = groups.measure(*arguments)
    assert (timing.stock_us, timing.ours_us, timing.engine_parts) == (3.0, 2.0, [])
    monkeypatch.setattr(
        SplitBaseline, "select", lambda self, keys: lambda *_: keys.lengths.new_zeros(case.rows, 16)
    )
    with pytest.raises(cells.WrongResultError, match="shares only"):
        groups.measure(*arguments)


def test_suites_and_models_pair_up_by_family():
    def names(*arguments):
        return {suite: [*models] for suite, models in command.choose_suites(*arguments).items()}

    assert names(["qsa", "front"], []) == {"qsa": ["qwen-qsa"], "front": ["deepseek-v3.2", "glm-5"]}
    assert names([], ["deepseek-v4"]) == {"v4": ["deepseek-v4"]}
    with pytest.raises(ValueError, match="The suite decode times DeepSeek-V3"):
        names(["decode"], ["qwen-qsa"])
    with pytest.raises(ValueError, match="No --suite times qwen-qsa"):
        names(["decode"], ["glm-5", "qwen-qsa"])


@pytest.mark.parametrize("scaled", [False, True])
def test_attention_is_checked_on_both_sides_before_it_is_timed(measure, scaled):
    case, baseline = Case(Scope.ATTEND, 2, 1, KEYS, heads=2), attention.WholeRows()
    baseline.scaled = scaled
    assert attention.measure(SPEC, case, baseline, bandwidth=1e3).stock_us == 3.0
    baseline.attend = lambda step: lambda: step.q_latent
    with pytest.raises(cells.WrongResultError, match="stock's attention"):
        attention.measure(SPEC, case, baseline, bandwidth=1e3)
