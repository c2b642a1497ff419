import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from indexfuse.patches.common.harness.driver import Launch, Reply
from indexfuse.tools.models import small as models
from indexfuse.tools.verify import session, speculation
from indexfuse.tools.verify.records import RunFolder
from indexfuse.tools.verify.session import Purpose
from tests.tools.verify.support import tiny_config


class ToyDriver:
    def __init__(self, launch, flaw):
        assert launch.deterministic
        self._flaw, self._drafts = flaw if launch.drafts else None, launch.drafts

    def generate(self, prompts, new_tokens):
        tokens, logprobs = [self._flaw == "tokens"] * new_tokens, [-1 - 2**-30 * (self._flaw == "logprobs")]
        return [Reply(tokens, logprobs, accepted_drafts=self._drafts * (self._flaw != "accepted"))] * len(
            prompts
        )

    def clear_prefix_cache(self):
        pass

    close = clear_prefix_cache


@pytest.mark.parametrize(
    ("flaw", "figures"),
    [
        (None, ["3 of 3", "3 of 3", "6 of 144"]),
        ("tokens", ["0 of 3", "3 of 3", "6 of 144"]),
        ("logprobs", ["3 of 3", "0 of 3", "6 of 144"]),
        ("accepted", ["3 of 3", "3 of 3", "0 of 144"]),
    ],
)
def test_another_answer_fails_and_so_does_one_without_accepted_drafts(tmp_path, monkeypatch, flaw, figures):
    models.write_config(tmp_path, tiny_config(), "none")
    monkeypatch.setattr(session, "_start", lambda engine, launch, folder: ToyDriver(launch, flaw))

    def run(purpose):
        folder = RunFolder(tmp_path / purpose.value)
        folder.path.mkdir()
        session.run("none", Launch(tmp_path, drafts=2), folder, purpose)
        return folder.read()

    measures = list(speculation.measure(run(Purpose.DETERMINISTIC), run(Purpose.UNDRAFTED)))
    assert [(each.ours, each.passed) for each in measures] == [(text, text[0] != "0") for text in figures]


def test_the_predictable_models_draft_agrees_with_its_target_often_but_not_always(tmp_path):
    config = tiny_config(draft_layer=True) | {"num_attention_heads": 1, "intermediate_size": 8}
    models.write_model(tmp_path, config, "vllm", predictable=True)
    weights = {name: each.float() for name, each in load_file(tmp_path / "model.safetensors").items()}
    # Seed 0 would draw the embeddings again.
    torch.manual_seed(1)
    embedded = weights["model.embed_tokens.weight"][:512]

    def choice(hidden):
        """Layers are stood in for by noise as large as the embedding."""
        return F.linear(F.rms_norm(hidden + torch.randn_like(hidden), [256]), weights["lm_head.weight"]).argmax(
            1
        )

    drafted = F.linear(
        torch.cat([embedded, torch.randn_like(embedded)], 1), weights["model.layers.3.eh_proj.weight"]
    )
    assert 0.6 < (choice(embedded) == choice(drafted)).float().mean() < 0.9
