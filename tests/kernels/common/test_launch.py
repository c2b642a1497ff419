import gc
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from indexfuse import topk_paged
from indexfuse.kernels.common import launch as launch_module
from indexfuse.kernels.common import plans
from indexfuse.kernels.common.counters import counter_storage
from indexfuse.kernels.common.launch import Launch, Place, Target, Temporary
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.select import reference
from tests.support import DEVICE, filled_cache, ints, queries, randn


def test_later_calls_skip_triton_and_point_into_their_own_tensors(monkeypatch):
    binary = SimpleNamespace(run=MagicMock(), function="function", packed_metadata="metadata")
    function = MagicMock(arg_names=["values", "shifted", "absent", "counters", "cells", "count", "ARCH"])
    through_triton = function.__getitem__.return_value = MagicMock(return_value=binary)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda index: "stream"))
    monkeypatch.setattr(launch_module, "INTERPRETED", False)
    monkeypatch.setattr(launch_module.triton.runtime, "driver", driver)
    monkeypatch.setattr(launch_module, "_current_gpu", lambda: DEVICE.index)
    launch = Launch(function, Target(80, 4), 7, DEVICE, shifted=Place("values", 3), cells=Temporary(5), count=9)
    first, second = randn(2, 8)
    for values in (first, second):
        launch({"values": values, "absent": None})
    through_triton.assert_called_once()
    assert through_triton.call_args.kwargs["shifted"].data_ptr() == first[3:].data_ptr()
    *head, cells, count, arch = binary.run.call_args.args
    assert head[:6] == [7, 1, 1, "stream", "function", "metadata"]
    assert head[9:] == [second.data_ptr(), second[3:].data_ptr(), None, counter_storage(DEVICE).data_ptr()]
    assert (cells.shape, count, arch) == ((5,), 9, 80)
    monkeypatch.setattr(launch_module, "_current_gpu", lambda: "another")
    launch({"values": second, "absent": None})
    assert (through_triton.call_count, binary.run.call_count) == (2, 1)


def test_a_plan_is_made_again_for_all_that_a_kernel_is_compiled_for():
    plan, whole = by_layout(lambda *arguments: object()), torch.zeros(4, 8)
    unlike = [
        whole,
        whole[:, :4],
        whole.view(-1)[1:17].view(4, 4),
        whole[:2].view(4, 4),
        whole.int(),
        None,
        1,
        True,
    ]
    assert len({plan(Rows(each, whole), (each,)) for each in unlike}) == len(unlike)
    assert plan(Rows(whole + 1, whole), (whole.clone(),)) is plan(Rows(whole, whole), (whole,))


def test_plans_do_not_pile_up():
    plan = by_layout(lambda size: size)
    assert all(plan(size) == size for size in range(2 * plans.MAX_PLANS))
    assert 0 < len(plans.known_plans) <= plans.MAX_PLANS


def test_a_plan_serves_other_tensors_and_keeps_none_alive():
    for lengths in ([300, 20], [70, 290]):
        cache, table = filled_cache([300, 300])
        inputs = (*queries(2, 4), cache, table, ints(lengths), 8)
        assert torch.equal(topk_paged(*inputs), reference.topk_paged(*inputs))
    kept = [weakref.ref(each) for each in inputs[:-1]]
    del inputs, cache, table
    gc.collect()
    assert (len(plans.known_plans), [each() for each in kept]) == (1, [None] * 5)
