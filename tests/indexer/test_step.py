import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.indexer import layer as layer_module
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.step import Step, shared_step
from indexfuse.kernels.common.launch import Launch
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.select.reference import topk_paged
from tests.indexer.support import SMALL
from tests.support import TARGET, filled_cache, ints, queries

LAYER = LayerIndexer(replace(IndexerSpec.from_config(SMALL), top_k=8), Mode(target=TARGET))


def test_layers_share_a_step_until_one_of_them_comes_again():
    owner, other = SimpleNamespace(), SimpleNamespace()
    first, elsewhere, second = (shared_step(*each, Step) for each in [(owner, "a"), (other, "a"), (owner, "b")])
    again, next_one = (shared_step(owner, layer, Step) for layer in "ab")
    assert (second is first, elsewhere is first, again is first, next_one is again) == (
        True,
        False,
        False,
        True,
    )
    assert shared_step(owner, "c", Step, "prefill") is not again


def test_a_step_goes_with_its_owner():
    owner = ints([3])
    step = weakref.ref(shared_step(owner, "a", lambda lengths=owner: Step(Rows(ints([[0]]), lengths.detach()))))
    assert step() is not None
    del owner
    assert step() is None


def test_the_first_layer_plans_and_the_others_select_from_their_own_tensors(monkeypatch):
    plans, plan = [], layer_module._plan_paged
    monkeypatch.setattr(layer_module, "_plan_paged", lambda *arguments: plans.append(1) or plan(*arguments))
    cache, table = filled_cache([70, 30])
    lengths = ints([70, 30])
    step = Step(Rows(table, lengths, settled=True))
    for keys in (cache, cache.clone()):
        inputs = (*queries(2, 4), keys)
        assert torch.equal(LAYER.select(step, *inputs), topk_paged(*inputs, table, lengths, 8))
    assert len(plans) == 1


def test_only_the_first_layers_scorer_waits_for_decode_rows(monkeypatch):
    settled, plan = [], layer_module._plan_paged
    monkeypatch.setattr(
        layer_module, "_plan_paged", lambda rows, *rest: settled.append(rows.settled) or plan(rows, *rest)
    )
    cache, table = filled_cache([70, 30])
    step = Step(Rows(table, ints([70])), Rows(table, ints([30]), ints([1]), start=1))
    for _ in range(3):
        inputs = (*queries(2, 4), cache)
        assert torch.equal(LAYER.select(step, *inputs), topk_paged(*inputs, table, ints([70, 30]), 8))
    assert settled == [False, False, True, False]


@pytest.mark.parametrize(("fill", "left"), [(True, -1), (False, 7)])
def test_rows_that_the_step_lacks_are_padding(fill, left):
    cache, table = filled_cache([2])
    step = Step(*(Rows(table, ints([2]), start=start) for start in (1, 3)))
    out = LAYER.select(step, *queries(5, 4), cache, ints([[7] * 8] * 5), fill)
    assert out[:, 1].tolist() == [left, 1, left, 1, left]


def test_metadata_with_more_rows_than_its_layer_is_refused():
    cache, table = filled_cache([2, 2])
    with pytest.raises(RuntimeError, match="has 2 rows, but its layer has 1"):
        LAYER.select(Step(Rows(table, ints([2, 2]))), *queries(1, 4), cache)


def test_a_step_gets_only_the_multiprocessors_that_the_engine_leaves(monkeypatch):
    grids, launch = [], Launch.__call__
    monkeypatch.setattr(
        Launch, "__call__", lambda self, tensors: grids.append(self._programs) or launch(self, tensors)
    )
    cache, table = filled_cache([2000])
    inputs, picks = (*queries(1, 4), cache), []
    for count in (2, 1):
        picks.append(LAYER.select(Step(Rows(table, ints([2000])), multiprocessors=count), *inputs))
    assert grids[0] == 2 * grids[2]
    assert torch.equal(*picks)
