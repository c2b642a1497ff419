"""Which half of the indexer SGLang's prefill graphs capture, through its own graph breaks."""
# ruff: noqa: F811

import contextlib

import pytest
import torch

from tests.patches.sglang.support import Server, start  # noqa: F401
from tests.patches.support import TOP_K

# isort: split
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import breakable_cuda_graph as graphs
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
    set_tc_piecewise_forward_context,
)

from indexfuse.patches.sglang.dsa import prefill_graphs
from tests.support import counting

ROWS = 8


class Recorder(list):
    """Holds the breaks. What a graph would capture runs at once."""

    register_eager_call = list.append

    def end_current_segment(self):
        pass

    begin_next_segment = end_current_segment

    def retain_for_replay(self, value):
        return value


@contextlib.contextmanager
def serving(server, spans):
    batch, positions = server.batch(ForwardMode.EXTEND, spans, ROWS - sum(map(len, spans)))
    with (
        forward_context(ForwardContext(attn_backend=server.backend)),
        set_tc_piecewise_forward_context(batch, [], None, [], [], dsa_indexers=[server.indexer]),
        torch.no_grad(),
    ):
        yield batch, positions


def capture(positions, result_rows=ROWS):
    x, q_lora = (torch.randn(ROWS, size, dtype=torch.bfloat16) for size in (256, 128))
    inputs = {"x": x, "q_lora": q_lora, "positions": positions, "layer_id": 0}
    out, breaks = torch.full((result_rows, TOP_K), -1, dtype=torch.int32), Recorder()
    with graphs.use_breakable_capture_recorder(breaks), counting() as counted:
        dsa_indexer.bcg_dsa_indexer_prefill_split(**inputs, topk_result=out, x_s=None, x_bf16=None)
    return inputs, out, breaks, counted


@pytest.mark.parametrize(("model", "method"), [("deepseek-v3.2", "paged"), ("glm-5", "ragged")])
def test_the_front_is_captured_and_the_break_selects_for_the_batch_of_each_replay(
    start, tmp_path, model, method
):
    server, spans = Server(start(model), tmp_path, method), [range(TOP_K + 3, TOP_K + 7), range(2)]
    with serving(server, spans) as (_, positions):
        inputs, out, (select,), captured = capture(positions)
    assert (captured.prepare_launches, captured.select_launches) == (1, 0)
    with serving(server, [range(1), range(1)]):
        select()
    assert (out >= 0).sum(dim=1).tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    with serving(server, spans) as (batch, _):
        with counting() as replayed:
            select()
        assert torch.equal(out, server.indexer.forward_cuda(**inputs, forward_batch=batch))
    assert (replayed.prepare_launches, replayed.select_launches) == (0, 1)


@pytest.mark.parametrize("case", ["a large step", "keys alone", "a layer on the split path"])
def test_other_steps_keep_sglangs_break(start, tmp_path, monkeypatch, case):
    monkeypatch.setattr(prefill_graphs, "MOST_TOKENS", ROWS - (case == "a large step"))
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", str(case == "a layer on the split path"))
    with serving(Server(start(), tmp_path, "paged"), [range(3), range(2)]) as (_, positions):
        _, _, breaks, captured = capture(positions, 0 if case == "keys alone" else ROWS)
    assert captured.prepare_launches == 0
    assert ["q_lora" in each.keywords for each in breaks] == [True]
