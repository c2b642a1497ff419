"""verify's checks on V4 and QSA, without an engine."""

import pytest
import torch

from indexfuse.kernels.grouped.reference import expand_groups
from indexfuse.tools.models import small as models
from indexfuse.tools.verify import checks
from indexfuse.tools.verify.inspector import Inspector, groups_of
from indexfuse.tools.verify.records import OTHER_ORDER, Answers, LayerRecord, Run, RunFolder, Stage, StepRecord
from indexfuse.tools.verify.standalone import Standalone
from tests.support import ints

ANSWERS = Answers("0", "none", 8, 8, 0, False)
TINY = {"hidden_size": 256, "max_position_embeddings": 8192}
SIZES = {
    "deepseek-v4": {"q_lora_rank": 128, "index_n_heads": 4, "index_topk": 16},
    "qwen-qsa": {"indexer_budget": 64},
}
OTHER_ROPE = {"compress_rope_theta": 100.0, "rope_parameters": {"rope_theta": 100.0}}


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("served", [{}, OTHER_ROPE], ids=["right", "wrong RoPE"])
@pytest.mark.slow
def test_reference_tells_a_right_indexer_from_a_wrong_one(tmp_path, monkeypatch, name, served):
    monkeypatch.setenv("INDEXFUSE_ENABLE", "1")
    config = models.small_config(models.find_config(name)) | TINY | SIZES[name]
    models.write_model(tmp_path / "true", config, "none")
    models.write_model(tmp_path / "served", config | served, "none")
    folder = RunFolder(tmp_path)
    folder.set_stage(Stage("prompt", str(tmp_path / "true")))
    Standalone(tmp_path / "served", Inspector(folder)).generate([list(range(125))], 1)
    folder.finish(ANSWERS)
    run = folder.read()
    failed = {measure.name for measure in checks.measure(run, run, fused=True) if measure.passed is False}
    # The run stands in for stock too, which must not use our kernels.
    assert failed == {"selections by our kernels", *(["worst score error"] if served else [])}


@pytest.mark.parametrize(("column", "value"), [(1, 7), (8, 12), (9, -1), (10, 22)])
def test_a_wrong_expansion_is_malformed(column, value):
    groups, lengths = ints([[1, 3], [0, -1]]), ints([22, 5])
    tokens = expand_groups(groups, lengths)
    assert torch.equal(groups_of(tokens, lengths), groups)
    tokens[0, column] = value
    assert groups_of(tokens, lengths).tolist() == [[-2, -2], [0, -1]]


def test_stocks_order_does_not_hide_a_graph_that_selects_other_keys():
    steps = [
        StepRecord(
            "prompt",
            number,
            "prefill",
            dict.fromkeys(("select_launches", "prepare_launches", *checks.FAULT_COUNTERS), 0),
            [LayerRecord(2, 0, 0, [], True, True, difference)],
        )
        for number, difference in enumerate([OTHER_ORDER, "indices"], start=1)
    ]
    run = Run(ANSWERS, steps)
    assert checks.measure(run, run, fused=True)[-1].ours.startswith("indices: layer 2, step 2")


@pytest.mark.parametrize("options", [{"fp8": True}, {"draft_layer": True}])
def test_options_that_these_models_lack_are_refused(options):
    with pytest.raises(ValueError, match="only DSA's random weights"):
        models.small_config(models.find_config("qwen-qsa"), **options)
