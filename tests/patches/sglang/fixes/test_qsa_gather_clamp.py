"""The gather clamp, against SGLang's real QSA indexer and a copy of it that lacks the clamp."""
# ruff: noqa: E402

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.patches.support import allow_missing_torchvision

allow_missing_torchvision()

from sglang.srt import runtime_context
from sglang.srt.layers.attention.qsa import qsa_indexer
from sglang.srt.layers.attention.qsa.metadata import QSAIndexerMetadata
from sglang.srt.layers.attention.qwen_sparse_attn_backend import QwenSparseAttnBackend
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool

from indexfuse.hooks import Host
from indexfuse.hooks.patcher import Patcher, State
from indexfuse.kernels.common.layout import Encoding
from indexfuse.kernels.grouped import reference as reference_groups
from indexfuse.patches.sglang.fixes.qsa_gather_clamp import PATCH
from indexfuse.settings import Settings
from tests.indexer.grouped_support import SMALL_QSA

CLAMP = "group_locs = group_locs.clamp_max(source_keys.shape[0] - 1)"
FIRST_SLOT = 64


@pytest.fixture
def apply():
    patcher = Patcher()
    override = runtime_context.get_context().override_server_args(device="cpu")
    override.install()
    yield lambda config=SMALL_QSA: patcher.apply(PATCH, Host("1.0.1", config), Settings())
    patcher.undo()
    override.restore()


@pytest.fixture
def unclamped(tmp_path, monkeypatch):
    source = Path(qsa_indexer.__file__).read_text()
    assert source.count(CLAMP) == 1
    (tmp_path / "copy.py").write_text(source.replace(CLAMP, ""))
    spec = importlib.util.spec_from_file_location(qsa_indexer.__name__, tmp_path / "copy.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def prefill(module, tokens):
    """Runs the host's key path on a first chunk. Returns its indexer, the raw keys and the pool."""
    torch.manual_seed(0)
    rotary = get_rope(256, 64, 512, 10_000_000, rope_scaling=SMALL_QSA["rope_parameters"], dtype=torch.float32)
    indexer = module.QSAIndexer(SimpleNamespace(**SMALL_QSA | {"indexer_budget": 2048}), 0, rotary_emb=rotary)
    indexer.k_layernorm.weight.data = 0.3 * torch.randn(128)
    indexer.k_layernorm.forward = indexer.k_layernorm.forward_native
    pool = object.__new__(QSATokenToKVPool)
    vars(pool).update(
        _transfer_full_attention_id=int,
        _wait_for_layer=int,
        qsa_ring_size=4,
        qsa_key_state_buffer_pool=[torch.zeros(8, 1, 128)],
        qsa_rope_position_buffer=torch.zeros(8, 3, dtype=torch.int64),
        qsa_compressed_k_buffer_pool=[torch.zeros(32, 1, 128)],
    )
    zero, length, slots = torch.tensor([0]), torch.tensor([tokens]), torch.arange(FIRST_SLOT, 128)[None]
    plan = QwenSparseAttnBackend._qsa_write_plan(
        token_slot_table=slots,
        start_blocks=zero,
        end_blocks=length // 4,
        capacity=tokens // 4 + 1,
        compress_ratio=4,
        row_token_starts=zero,
        prefix_lens=zero,
    )
    metadata = QSAIndexerMetadata(length, zero.expand(tokens), slots, slots[0], pool, 4, 512, zero + 1, *plan)
    keys, positions = torch.randn(tokens, 1, 128), torch.arange(tokens)
    indexer.update_key_state_and_compress(keys, positions, positions, metadata)
    return indexer, keys, pool


@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_without_the_clamp_a_short_prefill_reads_past_its_rows(apply, unclamped, tokens):
    with pytest.raises(IndexError, match="out of bounds"):
        prefill(unclamped, tokens)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 9])
def test_the_patched_copy_leaves_what_the_release_does(apply, unclamped, tokens):
    assert apply().state is State.APPLIED
    (*_, patched), (*_, released) = prefill(unclamped, tokens), prefill(qsa_indexer, tokens)
    # Slot 0 is reserved, and never read.
    assert torch.equal(patched.get_qsa_compressed_k_buffer(0)[1:], released.get_qsa_compressed_k_buffer(0)[1:])
    assert torch.equal(patched.get_qsa_key_state_buffer(0), released.get_qsa_key_state_buffer(0))
    assert torch.equal(patched.qsa_rope_position_buffer, released.qsa_rope_position_buffer)
    assert patched.get_qsa_key_state_buffer(0).any()


@pytest.mark.parametrize(("config", "reason"), [(SMALL_QSA, "has the clamp"), ({}, "no QSA indexer")])
def test_the_patch_skips_itself_elsewhere(apply, config, reason):
    outcome = apply(config)
    assert (outcome.state, reason in outcome.detail) == (State.NOT_NEEDED, True)


def test_our_reference_computes_the_hosts_keys(apply):
    indexer, keys, pool = prefill(qsa_indexer, 12)
    means, starts = keys.view(3, 4, 128).mean(dim=1, keepdim=True), torch.arange(0, 12, 4).expand(3, -1)
    table = indexer.rotary_emb.cos_sin_cache
    expected = reference_groups.exact_qsa(Encoding(), means, indexer.k_layernorm.weight, table, starts)
    torch.testing.assert_close(pool.get_qsa_compressed_k_buffer(0)[FIRST_SLOT // 4 :][:3], expected)
