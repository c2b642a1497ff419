"""The portable path in SGLang's real DSA backend and indexer, on the CPU and without DeepGEMM."""
# ruff: noqa: F811

import sys

import pytest
import torch

from tests.patches.sglang.support import build_indexer, is_stock, outcome, start  # noqa: F401
from tests.patches.support import TOP_K

# isort: split
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer, utils
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

from indexfuse.kernels.attention import reference as reference_attention
from tests.support import counting

# What SGLang chooses by itself before Blackwell.
DEFAULTS = {
    **{"attention_backend": "dsa", "page_size": 64, "kv_cache_dtype": "bfloat16"},
    **{"dsa_prefill_backend": "flashmla_sparse", "dsa_decode_backend": "fa3"},
}


@pytest.fixture
def portable(start, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_PORTABLE", "1")
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    monkeypatch.setattr(dsa_indexer, "resolve_num_sms", utils.resolve_num_sms)
    monkeypatch.setattr(dsa_backend, "is_cuda", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    monkeypatch.setattr("sglang.srt.utils.get_device_sm", lambda: 80)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"kv_cache_dtype": "fp8_e4m3"}, "a KV cache other than bf16"),
        ({"dsa_decode_backend": "tilelang"}, "the DSA backend tilelang"),
        ({"enable_lora": True}, "the engine's front (LoRA may target the indexer)"),
    ],
)
def test_what_needs_stock_kernels_is_refused_whole(start, portable, arguments, cause):
    start(**DEFAULTS | arguments)
    assert (cause in outcome().detail, is_stock()) == (True, True)


def test_a_decode_step_is_planned_and_attended_without_stock_kernels(start, portable, monkeypatch):
    monkeypatch.setattr("indexfuse.patches.sglang.start.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True)
    runner = start(**DEFAULTS)
    assert outcome().detail == "portable with our attention, fused, Hadamard basis"
    build_indexer(runner)
    pool, requests = (
        DSATokenToKVPool(256, 64, 512, torch.bfloat16, 64, 1, "cpu", 128, False, 576),
        ReqToTokenPool(2, 256, "cpu", False),
    )
    latents = pool.get_key_buffer(0).normal_()
    requests.req_to_token[1, :256] = torch.arange(64, 320)
    vars(runner).update(
        **{"token_to_kv_pool": pool, "req_to_token_pool": requests, "hisparse_coordinator": None},
        **{"page_size": 64, "kv_cache_dtype": torch.bfloat16, "runner_ids": None},
    )
    backend, lengths = dsa_backend.DeepseekSparseAttnBackend(runner), torch.tensor([100])
    batch = ForwardBatch(
        ForwardMode.DECODE, 1, None, torch.tensor([1]), lengths, None, 100, seq_lens_cpu=lengths
    )
    backend.init_forward_metadata(batch)
    # As before each replay of a graph.
    backend._refresh_paged_mqa_schedule_metadata(backend.forward_metadata, lengths[None].int())
    backend._refresh_topk_v2_plan(backend.forward_metadata)

    slots, layer = torch.arange(64, 64 + TOP_K)[None].int(), RadixAttention(2, 576, 0.05, 1, 0, v_head_dim=512)
    q_latent, q_rope = torch.randn(1, 2, 512).bfloat16(), torch.randn(1, 2, 64).bfloat16()
    with counting() as counted:
        attended = backend.forward_decode(q_latent, None, None, layer, batch, q_rope=q_rope, topk_indices=slots)
    expected = reference_attention.sparse_attention(q_latent, q_rope, latents, slots, 0.05)
    torch.testing.assert_close(attended.float(), expected, atol=0.03, rtol=0.03)
    assert counted.attention_launches == 1
