"""VLLM_BATCH_INVARIANT=1 against vLLM's real backends and metadata builder, on the CPU."""
# ruff: noqa: F811

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.patches.vllm.support import (
    CPU,
    PAGES,
    build_layer,
    common_metadata,
    outcome,
    start,  # noqa: F401
)

# isort: split
from vllm.config import SpeculativeConfig
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLAPrefillRoute
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker import gpu_worker

from indexfuse.kernels.attention import reference as reference_attention
from indexfuse.patches.common import self_check
from indexfuse.patches.vllm.dsa import attention as dsa_attention
from indexfuse.plugin.startup import StartupError
from tests.kernels.attention.test_sparse import SCALED, tokens
from tests.patches.support import TOP_K
from tests.support import TARGET, counting

BACKENDS = (FlashAttnMLASparseBackend, FlashMLASparseBackend, DeepseekV32IndexerBackend)


@pytest.fixture
def under_verify(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("INDEXFUSE_ASSUME_INVARIANT", "1")


def refused():
    selection = (576, torch.bfloat16, "auto", 64, True, False, True, False, False, DeviceCapability(9, 0))
    reasons = (
        each.validate_configuration(*selection, "decoder", use_batch_invariant=True) for each in BACKENDS
    )
    return ["batch invariance" in " ".join(each) for each in reasons]


def test_outside_the_mode_stock_attention_stays(start):
    stock = [backend.get_impl_cls().forward_mqa for backend in BACKENDS[:2]]
    start()
    assert all(refused())
    assert [backend.get_impl_cls().forward_mqa for backend in BACKENDS[:2]] == stock


def test_the_refusal_stands_where_the_check_has_not_passed(start, monkeypatch):
    monkeypatch.setattr("indexfuse.patches.vllm.dsa.invariant.PASSED", "<0")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(StartupError, match="not known to be batch-invariant with this release"):
        start()
    assert all(refused())


def test_an_untried_configuration_needs_the_operators_word(start, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", "1")
    with pytest.raises(StartupError, match=r"the split path\..*INDEXFUSE_ASSUME_INVARIANT=1"):
        start()
    monkeypatch.setenv("INDEXFUSE_ASSUME_INVARIANT", "1")
    start()
    assert not any(refused())


@pytest.mark.parametrize("size", ["tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"])
def test_the_kinds_of_parallelism_that_have_passed_get_the_mode(start, monkeypatch, size):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")

    def parallel(**others):
        return lambda config: vars(config.parallel_config).update({size: 2}, **others)

    with pytest.raises(StartupError, match="not known to be batch-invariant with expert parallelism"):
        start(change=parallel(enable_expert_parallel=True))
    start(change=parallel())
    assert not any(refused())


def test_mtp_gets_the_mode_with_a_fixed_number_of_drafts(start, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")

    def speculate(**fields):
        drafts = object.__new__(SpeculativeConfig)
        vars(drafts).update({"method": "mtp", "num_speculative_tokens": 3} | fields)
        return lambda config: setattr(config, "speculative_config", drafts)

    for fields, cause in (
        ({"method": "ngram"}, "speculation other than MTP"),
        ({"num_speculative_tokens_per_batch_size": [(1, 8, 3)]}, "a number of drafts"),
        ({"enable_adaptive_verification": True}, "a number of drafts"),
    ):
        with pytest.raises(StartupError, match=f"not known to be batch-invariant with {cause}"):
            start(change=speculate(**fields))
    start(change=speculate())
    assert not any(refused())


def test_processed_logprobs_get_the_mode_only_where_vllm_keeps_their_order(start, monkeypatch):
    def processed(config):
        config.model_config.logprobs_mode = "processed_logprobs"

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr("indexfuse.patches.vllm.dsa.invariant.UNSTEADY_LOGPROBS", ">0")
    with pytest.raises(StartupError, match="not known to be batch-invariant with processed logprobs"):
        start(change=processed)
    monkeypatch.setattr("indexfuse.patches.vllm.dsa.invariant.UNSTEADY_LOGPROBS", "<0")
    start(change=processed)
    assert not any(refused())


def test_fp8_weights_get_the_mode_only_in_blocks(start, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")

    def quantize(**blocks):
        def change(config):
            config.model_config.quantization = "fp8"
            config.model_config.hf_text_config.quantization_config = {"quant_method": "fp8", **blocks}

        return change

    with pytest.raises(StartupError, match="not known to be batch-invariant with FP8 weights without"):
        start(change=quantize())
    start(change=quantize(weight_block_size=[128, 128]))
    assert not any(refused())


def test_the_split_path_warms_up_its_invariant_gemm(start, under_verify, monkeypatch, tmp_path):
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", "1")
    monkeypatch.setattr(gpu_worker.Worker, "compile_or_warm_up_model", lambda self: None)
    monkeypatch.setattr(dsa_attention, "_warm_up", lambda *_: None)
    worker = start()
    layer = build_layer(worker.vllm_config, tmp_path, monkeypatch)
    with counting() as counted:
        worker.compile_or_warm_up_model()
    assert (counted.project_launches, counted.prepare_launches) == (16, 0)
    assert not layer.indexer.k_cache.kv_cache.any()


def test_a_server_gets_the_mode_on_a_release_that_has_passed(start, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    start()
    assert not any(refused())


@pytest.mark.parametrize(
    ("name", "value"), [("INDEXFUSE_SKIP", "dsa-indexer"), ("INDEXFUSE_SELECTION_ONLY", "1")]
)
def test_our_attention_needs_our_whole_indexer(start, under_verify, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match="invariant-attention could not apply"):
        start()
    assert all(refused())


def build_metadata(config, table, spans):
    layer = MagicMock(use_shardq=False, get_attn_backend=lambda: FlashAttnMLASparseBackend)
    config.compilation_config.static_forward_context["attention"] = layer
    spec = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    builder = FlashAttnMLASparseBackend.get_builder_cls()(spec, ["attention"], config, CPU)
    builder.reorder_batch_threshold = 1
    common, requests, positions = common_metadata(table, spans)
    return builder.build(0, common), requests, positions


@pytest.mark.parametrize(("backend", "kind"), [(BACKENDS[0], torch.bfloat16), (BACKENDS[1], SCALED)])
def test_a_short_prefill_stays_sparse_and_runs_our_kernel(start, under_verify, backend, kind):
    table, spans = torch.randperm(2 * PAGES).view(2, PAGES).int(), [range(99, 100), range(3)]
    config = start().vllm_config
    assert not any(refused())
    metadata, requests, positions = build_metadata(config, table, spans)
    assert metadata.prefill.route is SparseMLAPrefillRoute.SPARSE_MQA

    impl, cache = (
        object.__new__(backend.get_impl_cls()),
        tokens(2 * PAGES * 64, kind).view(kind).unflatten(0, (-1, 64)),
    )
    last_keys = positions[:, None] - torch.arange(TOP_K)
    impl.scale, impl.topk_indices_buffer = 0.05, last_keys.clamp(min=-1).int().repeat(2, 1)
    q = torch.randn(4, 2, 512).bfloat16(), torch.randn(4, 2, 64).bfloat16()
    with counting() as counted:
        attended, _ = impl.forward_mqa(q, cache, metadata, None)
    expected = reference_attention.sparse_attention(
        *q, cache, last_keys, 0.05, block_table=table, requests=requests
    )
    torch.testing.assert_close(attended.float(), expected, atol=0.03, rtol=0.03)
    assert (counted.attention_launches, counted.bad_slots) == (1, 0)

    layer = SimpleNamespace(
        num_local_heads=2, use_shardq=False, topk_indices_buffer=impl.topk_indices_buffer, kv_cache=cache
    )
    with counting() as counted:
        dsa_attention._warm_up(outcome().result, layer, range(1))
    assert (counted.attention_launches, counted.bad_slots) == (2, 0)


def test_without_the_mode_that_prefill_is_dense(start):
    table = torch.arange(2 * PAGES).view(2, PAGES).int()
    metadata, *_ = build_metadata(start().vllm_config, table, [range(99, 100), range(3)])
    assert metadata.prefill.route is SparseMLAPrefillRoute.DENSE_MHA


def test_tensor_parallelism_starts_with_vllms_own_split(start, under_verify):
    config = start(change=lambda config: setattr(config.parallel_config, "tensor_parallel_size", 2)).vllm_config
    assert config.attention_config.sparse_mla_shard_q
    assert not any(refused())


def test_the_kernel_for_all_ranks_heads_is_warmed_up_too(start, under_verify, monkeypatch):
    start()
    warmed = []
    monkeypatch.setattr(dsa_attention, "get_tensor_model_parallel_world_size", lambda: 8)
    monkeypatch.setattr(dsa_attention, "warm_up_attention", lambda heads, *_, paged: warmed.append(heads))
    indices = torch.zeros(1, 4)
    layer = SimpleNamespace(num_local_heads=8, use_shardq=True, topk_indices_buffer=indices, kv_cache=None)
    dsa_attention._warm_up(outcome().result, layer, range(1))
    assert sorted(warmed) == [8, 64]


@pytest.mark.parametrize(
    ("tokens", "groups", "expected"), [(2100, 1, [1024, 1024, 52]), (1024, 1, [1024]), (2100, 8, [2100])]
)
def test_a_router_of_one_group_never_reaches_its_other_kernel(
    start, under_verify, monkeypatch, tokens, groups, expected
):
    sizes, is_padding = [], torch.arange(tokens) % 7 == 0

    def route(hidden_states, gating_output, topk, num_expert_group, is_padding=None, **others):
        assert len(hidden_states) == len(gating_output)
        sizes.append(len(gating_output))
        weights, experts = gating_output.topk(topk)
        return weights, experts.masked_fill(is_padding[:, None], -1)

    monkeypatch.setattr(grouped_topk_router, "grouped_topk", route)
    monkeypatch.setattr(grouped_topk_router, "get_moe_padding_mask", lambda tokens: is_padding)
    start()
    router, logits = grouped_topk_router.GroupedTopKRouter(2, 32, groups, 1), torch.randn(tokens, 32)
    routed = router._compute_routing(logits, logits, None)
    assert sizes == expected
    assert all(map(torch.equal, routed, route(logits, logits, 2, groups, is_padding)))


def test_the_self_check_avoids_the_modes_softmax():
    def refuse(*_):
        pytest.fail("vLLM's softmax has no fp64")

    with torch.library._scoped_library("aten", "IMPL") as overrides:
        overrides.impl("aten::_softmax", refuse, "CPU")
        with counting() as counted:
            self_check.check_attention(TARGET, CPU)
    assert counted.attention_launches == 3
