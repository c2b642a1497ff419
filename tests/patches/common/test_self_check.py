import pytest
import torch

from indexfuse import IndexerSpec
from indexfuse.hooks import Unsupported
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.prepare import Encoder
from indexfuse.kernels.select import paged
from indexfuse.kernels.select import reference as select_reference
from indexfuse.patches.common import self_check
from tests.indexer.grouped_support import SMALL_QSA
from tests.indexer.support import SMALL, V32
from tests.support import DEVICE, TARGET, counting

SPEC = IndexerSpec.from_config(SMALL | {"index_topk": 16, "index_n_heads": 4})
MODE = Mode(target=TARGET)
LAYER = LayerIndexer(SPEC, MODE)


def write(keys, slots, cache):
    reference.write_cache(cache, slots, *reference.quantize(keys.float(), True))


def write_interleaved(keys, slots, cache):
    """A plausible other layout: each key followed by its scale."""
    codes, scales = reference.quantize(keys.float(), True)
    cache.view(-1, 132)[slots] = torch.cat([codes.view(torch.uint8), scales[:, None].view(torch.uint8)], dim=1)


def test_right_kernels_pass_and_leave_the_random_state_alone():
    before = torch.get_rng_state()
    with counting() as counted:
        self_check.check_selection(LAYER, DEVICE, keys=128)
        self_check.check_scoring(LayerIndexer(IndexerSpec.from_config(SMALL_QSA), MODE), None, DEVICE, keys=128)
        self_check.check_front(SPEC, MODE, DEVICE)
    assert (counted.select_launches, counted.score_launches, counted.prepare_launches) == (4, 2, 1)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.gpu
def test_right_kernels_pass_at_the_real_sizes():
    spec = IndexerSpec.from_config(V32, hadamard=True)
    with counting() as counted:
        self_check.check_selection(LayerIndexer(spec, MODE), DEVICE)
        self_check.check_scoring(LayerIndexer(spec, MODE), write, DEVICE)
        self_check.check_front(spec, MODE, DEVICE)
    assert (counted.select_launches, counted.score_launches, counted.prepare_launches) == (4, 2, 1)


def test_gates_are_checked_too(monkeypatch):
    monkeypatch.setattr(paged, "MAX_UNGATED_KEYS", 64)
    monkeypatch.setattr(paged, "MIN_GATED_FEW_HEADS", 0)
    monkeypatch.setattr(self_check, "TOKENS", 1)
    with counting() as counted:
        self_check.check_gates(LAYER, DEVICE, keys=256)
    # One for decode, one for the prefill's sample, and one through its gate.
    assert (counted.score_launches, counted.redone_rows) == (3, 0)


def test_attention_passes_and_a_wrong_one_fails(monkeypatch):
    with counting() as counted:
        self_check.check_attention(TARGET, DEVICE)
    assert counted.attention_launches == 3
    monkeypatch.setattr(self_check, "attend", lambda q_latent, *_, in_parts: q_latent)
    with pytest.raises(Unsupported, match="attention is not the reference's"):
        self_check.check_attention(TARGET, DEVICE)


def test_attention_that_rounds_by_its_heads_fails(monkeypatch):
    def attend(q_latent, *inputs, in_parts=None):
        return self_check.sparse_attention(q_latent, *inputs[:-1]) * (1 + q_latent.shape[1] / 2**16)

    monkeypatch.setattr(self_check, "attend", attend)
    with pytest.raises(Unsupported, match="how its rows and heads are shared out"):
        self_check.check_attention(TARGET, DEVICE)


def test_another_cache_layout_fails():
    with pytest.raises(Unsupported, match="keys that the engine wrote"):
        self_check.check_scoring(LAYER, write_interleaved, DEVICE, keys=128)


def test_another_tie_rule_fails(monkeypatch):
    def last_wins(rows, k):
        scores, lengths = rows[:2]
        return select_reference.select_topk(
            scores + torch.arange(scores.shape[1], device=DEVICE) / 1024, lengths, k
        )

    monkeypatch.setattr(LAYER, "select_from_scores", last_wins)
    with pytest.raises(Unsupported, match="selection"):
        self_check.check_selection(LAYER, DEVICE, keys=1024)


def test_a_front_that_stores_no_keys_fails(monkeypatch):
    prepare = Encoder.prepare
    monkeypatch.setattr(
        Encoder,
        "prepare",
        lambda self, q, key, gates, to, *rest, **named: prepare(
            self, q, key, gates, to._replace(cache=to.cache.clone()), *rest, **named
        ),
    )
    with pytest.raises(Unsupported, match="fused keys"):
        self_check.check_front(SPEC, MODE, DEVICE)
