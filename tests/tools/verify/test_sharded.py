"""`sharded` must catch a split that changes anything, and one that never happened."""

import pytest

from indexfuse.indexer.sharding.shards import GATHERS, SHARED_ATTENTIONS
from indexfuse.patches.common.harness.driver import Launch, Reply
from indexfuse.tools.models import small as models
from indexfuse.tools.verify import checks, command, session, sharded
from indexfuse.tools.verify.records import LayerRecord, RunFolder, StepRecord
from indexfuse.tools.verify.session import Purpose
from tests.tools.verify.support import tiny_config


class ToyDriver:
    """Only steps with fewer rows than ranks have the flaw."""

    def __init__(self, folder, is_split, flaw):
        self._folder, self._is_split, self._flaw = folder, is_split, flaw if is_split else ""

    def generate(self, prompts, new_tokens):
        stage = self._folder.stage().label
        flaw = self._flaw if stage.startswith("1 new") else ""
        batches = "other rows" if self._flaw == "batches" and len(prompts) > 1 else "rows"
        layer = LayerRecord(0, 0, 0, [], True, False, "", batches, f"picks {flaw == 'indices'}")
        counters = {GATHERS: int(self._is_split and self._flaw != "no split"), SHARED_ATTENTIONS: 0}
        self._folder.add_step(StepRecord(stage, 0, "prefill", counters, [layer]))
        drift = 2**-30 * (flaw == "logprobs" or batches != "rows")
        return [Reply([sum(prompt)], [-1 - drift]) for prompt in prompts]

    def clear_prefix_cache(self):
        pass

    close = clear_prefix_cache


@pytest.mark.parametrize(
    ("flaw", "failing"),
    [
        ("", None),
        ("batches", None),
        ("no split", "gathers of indices"),
        ("indices", "with the same indices unsplit"),
        ("logprobs", "with the same tokens, logprobs unsplit"),
    ],
)
def test_the_check_names_what_differs(tmp_path, monkeypatch, flaw, failing):
    models.write_config(tmp_path, tiny_config(), "none")
    monkeypatch.setattr(session.torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(session.torch.cuda, "get_device_name", lambda: "a GPU")

    def run(purpose):
        folder = RunFolder(tmp_path / purpose.value)
        folder.path.mkdir()
        monkeypatch.setattr(session, "_start", lambda *_: ToyDriver(folder, purpose is Purpose.PLAIN, flaw))
        session.run("none", Launch(tmp_path, engine_arguments={"tp_size": 2}), folder, purpose)
        return folder.read()

    measures = list(sharded.measure(run(Purpose.PLAIN), run(Purpose.UNSHARDED)))
    assert [each.name for each in measures if each.passed is False] == [failing] * bool(failing)
    assert checks.verdicts(measures) == {"sharded": not failing}
    assert measures[2].ours == ("6 of 7" if flaw == "batches" else "7 of 7")


@pytest.mark.parametrize(
    ("model", "ranks", "heads"), [("deepseek-v3.2", 1, 64), ("deepseek-v3.2", 4, 128), ("glm-5", 2, 64)]
)
def test_tensor_parallel_ranks_get_the_real_models_heads(model, ranks, heads):
    request = command.Request(engine_arguments={"tp_size": ranks})
    assert command._small_config(request, models.find_config(model))["num_attention_heads"] == heads
