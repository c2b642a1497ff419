"""VLLM_BATCH_INVARIANT=1 against vLLM's real backends and metadata builder, on the CPU."""
# ruff: noqa: F811

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.patches.vllm.support import (
    CPU,
    K_CACHE,
    LAYER,
    PAGES,
    build_layer,
    common_metadata,
    outcome,
    start,  # noqa: F401
)
from tests.patches.vllm.support import build_metadata as build_indexer_metadata

# isort: split
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor import parameter
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLAPrefillRoute
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.models import deepseek_v2
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker import gpu_worker

from indexfuse.hooks.seams import resolve
from indexfuse.kernels.attention import reference as reference_attention
from indexfuse.kernels.attention import sparse
from indexfuse.patches.common import self_check
from indexfuse.patches.common.harness.driver import LayerStep
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.dsa import attention as dsa_attention
from indexfuse.plugin.startup import StartupError
from indexfuse.tools.models.small import quantize_blocks
from indexfuse.tools.verify.parity import ModuleTwin
from indexfuse.tools.verify.truth import indexer_tensors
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
    impl.num_heads = 2
    impl.scale, impl.topk_indices_buffer = 0.05, last_keys.clamp(min=-1).int().repeat(2, 1)
    q = torch.randn(4, 2, 512).bfloat16(), torch.randn(4, 2, 64).bfloat16()
    with counting() as counted:
        attended, _ = impl.forward_mqa(q, cache, metadata, None)
    expected = reference_attention.sparse_attention(
        *q, cache, last_keys, 0.05, block_table=table, requests=requests
    )
    torch.testing.assert_close(attended.float(), expected, atol=0.03, rtol=0.03)
    assert (counted.attention_launches, counted.bad_slots) == (1, 0)

    layer = SimpleNamespace(num_local_heads=2, topk_indices_buffer=impl.topk_indices_buffer, kv_cache=cache)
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


def test_all_ranks_heads_are_tiled_as_one_ranks_are(start, under_verify, monkeypatch):
    start()
    impl, tiled = object.__new__(BACKENDS[0].get_impl_cls()), []
    impl.num_heads, impl.scale, impl.topk_indices_buffer = 8, 1.0, torch.zeros(1, 4, dtype=torch.int32)
    tiling_for = sparse._tiling_for
    monkeypatch.setattr(
        sparse, "_tiling_for", lambda heads, *rest: tiled.append(heads) or tiling_for(heads, *rest)
    )
    zero = torch.zeros(1, dtype=torch.int32)
    metadata = SimpleNamespace(topk_start=0, block_table=zero[None], req_id_per_token=zero)
    q, cache = torch.randn(2, 64, 576).bfloat16().split(1)
    assert (impl.forward_mqa(q, cache, metadata, None)[0].shape, tiled) == ((1, 64, 512), [8])


def quantised(linear, tensors, name):
    linear.weight = torch.nn.Parameter(tensors[f"{name}.weight"], requires_grad=False)
    linear.weight_scale_inv = tensors[f"{name}.weight_scale_inv"]
    linear.quant_method = object.__new__(Fp8LinearMethod)


@pytest.mark.parametrize(("model", "fp8"), [("deepseek-v3.2", False), ("glm-5", True)])
def test_the_module_has_the_real_layers_keys_and_picks(start, under_verify, tmp_path, monkeypatch, model, fp8):
    config = start(model, fp8=fp8, index_n_heads=4, index_topk=TOP_K).vllm_config
    layer, table = build_layer(config, tmp_path, monkeypatch), torch.randperm(PAGES)[None].int()
    tensors, cache = indexer_tensors(tmp_path)[0], layer.indexer.k_cache.kv_cache.flatten(1)
    if fp8:
        quantised(layer.indexer.wq_b, tensors, f"{LAYER}.indexer.wq_b")
    twins = [ModuleTwin(engine, tmp_path, tensors, cache) for engine in ("vllm", "sglang")]
    latents, attend = [], layer._sparse_indexer_and_attn
    layer._sparse_indexer_and_attn = lambda positions, q_c, *rest: (
        latents.append(q_c),
        attend(positions, q_c, *rest),
    )
    for span in (range(TOP_K + 3), range(TOP_K + 3, TOP_K + 4)):
        metadata, requests, positions = build_indexer_metadata(config, table, [span])
        hidden = torch.randn(len(span), 256, dtype=torch.bfloat16)
        slots = dict.fromkeys((K_CACHE, layer.layer_name), metadata.slot_mapping)
        with (
            set_forward_context({K_CACHE: metadata, layer.layer_name: None}, config, slot_mapping=slots),
            counting() as counted,
        ):
            layer(positions, hidden)
        assert (counted.project_launches, counted.prepare_launches) == (2, 1)
        step = LayerStep(
            layer=0, hidden=hidden, q_latent=latents[-1], positions=positions, requests=requests, cache=cache,
            block_table=table, queries=None, picked=layer.topk_indices_buffer[: len(span)], recompute=None,
        )  # fmt: skip
        assert twins[0].difference(step) == ""
    assert twins[1].difference(step) == "cached keys"
    assert twins[0].difference(replace(step, picked=step.picked.flip(1))) == "indices"


@pytest.mark.parametrize(("name", "is_requantised"), [("indexer.wq_b", False), ("q_b_proj", True)])
def test_only_the_indexers_queries_keep_the_checkpoints_scales(
    start, under_verify, monkeypatch, name, is_requantised
):
    start()
    monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", lambda sf, **_: sf)
    kernel = object.__new__(resolve(releases.BLOCK_FP8_LINEAR))
    kernel.use_deep_gemm_e8m0 = kernel.is_deep_gemm_supported = True
    linear, (codes, scales) = torch.nn.Module(), quantize_blocks(torch.randn(128, 256))
    linear.weight, linear.weight_scale_inv = (torch.nn.Parameter(x.clone(), False) for x in (codes, scales))
    linear.prefix, linear.weight_block_size = f"{LAYER}.{name}", [128, 128]
    kernel.process_weights_after_loading(linear)
    assert torch.equal(linear.weight_scale_inv, scales) != is_requantised


@pytest.mark.parametrize("deterministic", ["0", "1"])
def test_the_fused_projection_keeps_one_kernel(start, under_verify, monkeypatch, deterministic):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", deterministic)
    config = start().vllm_config
    monkeypatch.setattr(deepseek_v2, "current_platform", MagicMock())
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_world_size", lambda: 1)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
        projection = deepseek_v2.DeepSeekV2FusedQkvAProjLinear(7168, [1536, 576])
    assert bool(projection._use_min_latency_gemm) == (deterministic == "0")


def test_the_self_check_avoids_the_modes_softmax():
    def refuse(*_):
        pytest.fail("vLLM's softmax has no fp64")

    with torch.library._scoped_library("aten", "IMPL") as overrides:
        overrides.impl("aten::_softmax", refuse, "CPU")
        with counting() as counted:
            self_check.check_attention(TARGET, CPU)
    assert counted.attention_launches == 2
