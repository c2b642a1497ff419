"""--enable-deterministic-inference against SGLang's real argument checks and DSA backend, on the CPU."""
# ruff: noqa: F811

import argparse
import functools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.patches.sglang.support import Server, build_indexer, start  # noqa: F401
from tests.patches.support import TOP_K, Watched, tiny_model

# isort: split
from sglang.srt.arg_groups import attention_hook, choices
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.server_args import ServerArgs

from indexfuse.hooks.patcher import State
from indexfuse.kernels.attention import reference as reference_attention
from indexfuse.patches.sglang.dsa import attention as dsa_attention
from indexfuse.plugin.entry import startup_of
from indexfuse.plugin.startup import StartupError
from tests.kernels.attention.test_sparse import SCALED, tokens
from tests.support import counting

MODE = {"enable_deterministic_inference": True, "attention_backend": "dsa"}
MTP = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
PAGES = 4


def kernels(prefill, decode):
    return {"dsa_prefill_backend": prefill, "dsa_decode_backend": decode, "page_size": 64}


@pytest.fixture
def under_verify(monkeypatch):
    monkeypatch.setenv("INDEXFUSE_ASSUME_INVARIANT", "1")


@pytest.fixture
def resolve(tmp_path, monkeypatch, start):
    """Parses --indexfuse as a launcher does, and runs the step that holds both refusals."""

    # No worker has started in a launcher's process.
    monkeypatch.setattr(startup_of("sglang"), "_applied_with", None)

    def run(tp_size=1, **changes):
        monkeypatch.setenv("INDEXFUSE_ENABLE", "0")
        tiny_model(tmp_path, "deepseek-v3.2", **changes)
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        parser.parse_args(["--model-path", "any", "--indexfuse"])
        arguments = ServerArgs(model_path=str(tmp_path), tp_size=tp_size, **MODE)
        attention_hook.handle_deterministic_inference(arguments)
        return attention_hook.resolved_view(arguments)

    return run


def test_both_refusals_are_lifted_and_the_radix_cache_stays(resolve):
    resolved = resolve()
    assert (resolved.attention_backend, resolved.disable_radix_cache) == ("dsa", False)
    assert "dsa" not in choices.DETERMINISTIC_ATTENTION_BACKEND_CHOICES


@pytest.mark.parametrize(("ranks", "chosen", "channels"), [(4, None, "1"), (4, "8", "8"), (2, None, "8")])
def test_a_sum_over_more_than_two_ranks_takes_one_channel(resolve, ranks, chosen, channels):
    with mock.patch.dict(os.environ, {"SGLANG_DETERMINISTIC_NCCL_NCHANNELS": chosen} if chosen else {}):
        resolve(tp_size=ranks)
        assert os.environ["NCCL_MAX_NCHANNELS"] == channels


def test_the_refusal_stands_where_the_check_has_not_passed(resolve, monkeypatch):
    monkeypatch.setattr("indexfuse.patches.sglang.dsa.invariant.PASSED", "<0")
    with pytest.raises(ValueError, match="supported for deterministic inference"):
        resolve()


def test_the_refusal_stands_without_our_attention(resolve, under_verify, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_SKIP", "invariant-attention")
    with pytest.raises(ValueError, match="supported for deterministic inference"):
        resolve()


def test_the_refusal_stands_for_an_indexer_that_is_not_ours(resolve, under_verify):
    with pytest.raises(ValueError, match="supported for deterministic inference"):
        resolve(index_topk=4096)


def test_outside_the_mode_stock_attention_stays(start, under_verify):
    start(attention_backend="dsa")
    assert startup_of("sglang").patcher.outcomes["invariant-attention"].state is State.NOT_NEEDED


@pytest.mark.parametrize(
    "arguments",
    [
        {"tp_size": 4},
        {"tp_size": 2, "attn_dp_size": 2},
        {"pp_size": 2},
        {**MTP, "model_path": "/model", "speculative_draft_model_path": "/model"},
    ],
)
def test_the_set_ups_that_have_passed_get_the_mode(start, arguments):
    start(**MODE, **kernels("fa3", "fa3"), **arguments)
    assert startup_of("sglang").patcher.outcomes["invariant-attention"].state is State.APPLIED


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_algorithm": "NGRAM"}, "speculation other than MTP"),
        ({**MTP, "speculative_draft_model_path": "/another"}, "speculation other than MTP"),
        ({**MTP, "speculative_adaptive": True}, "a number of drafts that follows the batch"),
        ({"tp_size": 8, "enable_mscclpp": True}, "--enable-mscclpp"),
        ({"tp_size": 8, "enable_symm_mem": True}, "--enable-symm-mem"),
        ({"tp_size": 2, "ep_size": 2}, "expert parallelism"),
        ({"moe_a2a_backend": "deepep"}, "expert parallelism"),
        ({"moe_runner_backend": "deep_gemm"}, "a MoE runner other than Triton's"),
        ({"cpu_offload_gb": 1}, "the split path"),
        ({"model": "glm-5", "cpu_offload_gb": 1}, "the engine's front"),
        ({"model": "glm-5", "config": {"quantization_config": {"quant_method": "fp8"}}}, "FP8 weights without"),
    ],
)
def test_what_is_untried_stops_the_worker(start, options, cause):
    with pytest.raises(StartupError, match=f"not known to be batch-invariant with {cause}"):
        start(**MODE, **kernels("fa3", "fa3"), **options)


def test_block_fp8_weights_get_the_mode(start):
    start(**MODE, **kernels("fa3", "fa3"), fp8=True)
    assert startup_of("sglang").patcher.outcomes["invariant-attention"].state is State.APPLIED


def test_another_cache_layout_stops_the_worker(start, under_verify):
    with pytest.raises(StartupError, match="the DSA backend trtllm"):
        start(**MODE, **kernels("fa3", "trtllm"))


@pytest.mark.parametrize(
    ("kind", "dtype", "backends"),
    [
        (torch.bfloat16, torch.bfloat16, kernels("flashmla_sparse", "fa3")),
        (SCALED, torch.float8_e4m3fn, kernels("flashmla_sparse", "flashmla_kv")),
    ],
)
def test_a_short_prefill_and_a_decode_run_our_kernel(start, under_verify, monkeypatch, kind, dtype, backends):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr("sglang.srt.utils.get_device_sm", lambda: 90)
    runner, latents = start(**MODE, **backends), tokens((PAGES + 1) * 64, kind).view(kind)[:, None]
    pool = DSATokenToKVPool(PAGES * 64, 64, 512, dtype, 64, 1, "cpu", 128, False, latents.shape[2])
    pool.get_key_buffer(0).view(latents.dtype).copy_(latents)
    vars(runner).update(
        token_to_kv_pool=pool,
        req_to_token_pool=ReqToTokenPool(2, 256, "cpu", False),
        **{"page_size": 64, "kv_cache_dtype": dtype, "hisparse_coordinator": None, "runner_ids": None},
    )
    backend, layer = DeepseekSparseAttnBackend(runner), RadixAttention(2, 576, 0.05, 1, 0, v_head_dim=512)
    lengths = torch.tensor([3])
    slots = torch.randperm(PAGES * 64)[: 4 * TOP_K].view(4, TOP_K).int()
    slots[:, 3:] = -1
    q_latent, q_rope = torch.randn(3, 2, 512).bfloat16(), torch.randn(3, 2, 64).bfloat16()
    expected = reference_attention.sparse_attention(q_latent, q_rope, latents, slots[:3], 0.05)
    unread = ("dsa_cache_seqlens_int32", "dsa_cu_seqlens_q", "dsa_cu_seqlens_k", "dsa_max_seqlen_q")
    backend.forward_metadata = SimpleNamespace(**dict.fromkeys(unread), dcp_gathered_prefill=False)

    for mode, forward in [
        (ForwardMode.EXTEND, backend.forward_extend),
        (ForwardMode.DECODE, backend.forward_decode),
    ]:
        batch = ForwardBatch(mode, 1, None, torch.arange(1), lengths, None, 3, seq_lens_cpu=lengths)
        backend.set_dsa_prefill_impl(batch)
        with counting() as counted:
            attended = forward(q_latent, None, None, layer, batch, q_rope=q_rope, topk_indices=slots[:3])
        torch.testing.assert_close(attended.float(), expected, atol=0.03, rtol=0.03)
        assert (counted.attention_launches, counted.bad_slots) == (1, 0)

    with counting() as counted:
        dsa_attention._warm_up(
            startup_of("sglang").report.mode, runner, SimpleNamespace(layer_id=0, index_topk=TOP_K)
        )
    assert (counted.attention_launches, counted.bad_slots) == (2, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "fp8", "config"),
    [
        ("deepseek-v3.2", True, {}),
        ("glm-5", False, {}),
        ("deepseek-v3.2", False, {"index_apply_hadamard": False}),
    ],
)
def test_the_module_has_the_real_indexers_keys_and_picks(start, tmp_path, monkeypatch, model, fp8, config):
    if fp8:
        monkeypatch.setattr(
            "sglang.srt.layers.quantization.fp8.dispatch_w8a8_block_fp8_linear", lambda **_: None
        )
        quantised = functools.partial(build_indexer, quant_config=Fp8Config(True, weight_block_size=[128, 128]))
        monkeypatch.setattr("tests.patches.sglang.support.build_indexer", quantised)
    runner = start(model, **MODE, **kernels("fa3", "fa3"), fp8=fp8, config={"index_n_heads": 4, **config})
    server, watched = Server(runner, tmp_path, "paged"), Watched(tmp_path)
    watched.inspector.matched_engine = "sglang"
    server.step(watched.inspector, ForwardMode.EXTEND, [range(TOP_K), range(1)])
    server.step(watched.inspector, ForwardMode.EXTEND, [range(TOP_K, TOP_K + 3), range(1, 2)])
    server.step(watched.inspector, ForwardMode.DECODE, [range(TOP_K + 3, TOP_K + 4), range(2, 3)])
    assert [step.layers[0].parity for step in watched.finish()] == [""] * 3


def test_a_rotation_that_the_modules_lack_stays_the_engines(start, tmp_path, monkeypatch, caplog):
    server = Server(
        start("glm-5", **MODE, **kernels("fa3", "fa3"), config={"index_n_heads": 4}), tmp_path, "paged"
    )
    rotary, watched = server.indexer.rotary_emb, Watched(tmp_path)
    monkeypatch.setitem(rotary._buffers, "cos_sin_cache", rotary.cos_sin_cache[::2])
    watched.inspector.matched_engine = "sglang"
    server.step(watched.inspector, ForwardMode.EXTEND, [range(5), range(1)])
    assert watched.records()[0].layers[0].parity == "cached keys"
    assert "their picks will differ" in caplog.text


def test_the_query_projection_keeps_one_kernel(start, under_verify):
    start(**MODE, **kernels("fa3", "fa3"))
    layer = SimpleNamespace(
        _use_min_latency_q_b_gemm=True,
        q_b_proj=lambda latent: (latent + 1, None),
        num_local_heads=1,
        qk_head_dim=2,
    )
    assert DeepseekV2AttentionMLA.q_b_proj_forward(layer, torch.zeros(1, 2)).tolist() == [[[1, 1]]]


@pytest.mark.slow
def test_verify_judges_rows_under_the_modes_own_operators(start, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_invariant_ops, "get_dispatch_device_backend", lambda: "CPU")
    monkeypatch.setattr(batch_invariant_ops, "get_device_core_count", lambda *_: 2)
    server, watched = Server(start(), tmp_path, "paged"), Watched(tmp_path)
    judge = watched.inspector._row

    def judge_in_the_mode(*arguments):
        batch_invariant_ops.enable_batch_invariant_mode()
        try:
            return judge(*arguments)
        finally:
            batch_invariant_ops.disable_batch_invariant_mode()

    watched.inspector._row = judge_in_the_mode
    server.step(watched.inspector, ForwardMode.EXTEND, [range(TOP_K + 1), range(1)])
    (step,) = watched.finish()
    assert [0.9 < row.recall <= 1 for row in step.layers[0].rows] == [True]
