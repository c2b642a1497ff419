"""The portable path in vLLM's real attention layer, backend and metadata builders, on the CPU."""
# ruff: noqa: F811

from unittest.mock import MagicMock

import pytest
import torch

from tests.patches.vllm.support import (
    CPU,
    K_CACHE,
    LAYER,
    PAGES,
    build_metadata,
    common_metadata,
    is_stock,
    outcome,
    start,  # noqa: F401
)

# isort: split
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear, sparse_attn_indexer
from vllm.model_executor.layers.attention import kv_transfer_utils, mla_attention, sparse_mla_attention
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.common import kernels
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend
from vllm.v1.attention.ops.common import _PACK_SEQ_TRITON_KERNEL
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker.gpu_worker import Worker

from indexfuse import DSAIndexer
from indexfuse.kernels.attention import reference as reference_attention
from indexfuse.kernels.front import reference
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.select import reference as select_reference
from indexfuse.patches.vllm.dsa import patch
from indexfuse.patches.vllm.dsa import portable as dsa_portable
from tests.patches.support import TOP_K
from tests.support import counting


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setenv("INDEXFUSE_PORTABLE", "1")


def refusals_on_ampere():
    selection = (576, torch.bfloat16, "auto", 64, True, False, True, False, False, DeviceCapability(8, 0))
    return FlashAttnMLASparseBackend.validate_configuration(*selection, "decoder")


def test_a_sparse_backend_accepts_ampere_only_on_the_portable_path(start, monkeypatch):
    start()
    assert refusals_on_ampere()
    monkeypatch.setenv("INDEXFUSE_PORTABLE", "1")
    start()
    assert (refusals_on_ampere(), outcome().detail) == ([], "portable with our attention, fused, plain basis")


def test_an_fp8_kv_cache_is_refused_whole(start, portable):
    start(change=lambda config: setattr(config.cache_config, "cache_dtype", "fp8"))
    assert ("a KV cache other than bf16" in outcome().detail, is_stock()) == (True, True)


def test_the_metadata_leaves_an_importable_deep_gemm_alone(start, portable, monkeypatch):
    monkeypatch.setattr(indexer, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(indexer, "get_paged_mqa_logits_metadata", None)
    config = start().vllm_config
    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    metadata, *_ = build_metadata(config, torch.zeros(1, PAGES).int(), [range(9, 10)])
    assert metadata.num_decodes == 1


def build_layer(config, monkeypatch):
    """The whole layer, from its own constructor, as on a CUDA platform without DeepGEMM."""
    for module in (linear, parameter, attention, sparse_mla_attention):
        monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: 0, raising=False)
        monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(mla_attention, "get_attn_backend", lambda *_, **__: FlashAttnMLASparseBackend)
    monkeypatch.setattr(sparse_attn_indexer, "current_platform", MagicMock(wraps=current_platform))
    sparse_attn_indexer.current_platform.is_cuda.return_value = True
    model, registry = config.model_config.hf_text_config, JitWarmupRegistry(config)
    model.num_attention_heads, config.kernel_config.enable_jit_warmup = 2, True
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), registry.activate():
        layer = attention.DeepseekV32Attention(config, model, LAYER, torch.zeros(256, TOP_K).int())
        for weight in layer.parameters():
            weight.data.normal_(*((1, 0.1) if weight.ndim < 2 else (0, weight.shape[1] ** -0.5)))
        layer.process_weights_after_loading()
    assert _PACK_SEQ_TRITON_KERNEL not in registry._registrations
    for module in layer.modules():
        module.cpu_linear = torch.nn.functional.linear
    monkeypatch.setattr(layer.impl, "record_logical_topk_ready", lambda: None)
    layer.kv_cache = torch.zeros(2 * PAGES, 64, 576, dtype=torch.bfloat16)
    layer.indexer.k_cache.kv_cache = torch.zeros(2 * PAGES, 64, 132, dtype=torch.uint8)
    return layer


class WithoutFp8:
    """Stands for a kernel of vLLM's on an A100, where Triton cannot take FP8 tensors."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            assert torch.float8_e4m3fn not in [getattr(each, "dtype", None) for each in arguments]
            self._kernel[grid](*arguments, **options)

        return launch


@pytest.mark.parametrize(("model", "lora"), [("deepseek-v3.2", None), ("glm-5", LoRAConfig())])
def test_the_real_layer_selects_and_attends_without_stock_kernels(start, portable, monkeypatch, model, lora):
    """LoRA keeps vLLM's projections, as large tensor-parallel steps do."""
    monkeypatch.setattr(Worker, "compile_or_warm_up_model", lambda self: None)
    worker = start(model, lambda config: setattr(config, "lora_config", lora))
    config = worker.vllm_config
    for name in ("_fused_norm_rope_kernel", "_fused_q_kernel"):
        monkeypatch.setattr(kernels, name, WithoutFp8(getattr(kernels, name)))
    layer = build_layer(config, monkeypatch)
    spec = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    builder = FlashAttnMLASparseBackend.get_builder_cls()(spec, [layer.layer_name], config, CPU)
    builder.reorder_batch_threshold = 1
    table, spans = torch.randperm(2 * PAGES).view(2, PAGES).int(), [range(99, 100), range(3)]
    selection, requests, positions = build_metadata(config, table, spans)
    metadata = {K_CACHE: selection, layer.layer_name: builder.build(0, common_metadata(table, spans)[0])}
    hidden, slots = torch.randn(4, 256).bfloat16(), selection.slot_mapping
    cache = layer.indexer.k_cache.kv_cache.flatten(1)
    layer.kv_cache.normal_()
    reference.write_cache(cache, torch.arange(1024), *reference.quantize(torch.randn(1024, 128), True))
    expected_cache = cache.clone()
    # A KV connector's hook sits inside our seam, and finds the layer's name by position.
    connector = MagicMock()
    for name in ("has_kv_transfer_group", "is_v1_kv_transfer_group", "get_kv_transfer_group"):
        monkeypatch.setattr(kv_transfer_utils, name, lambda: connector)

    with torch.inference_mode(), counting() as counted:
        with set_forward_context(None, config):
            layer(positions, hidden)
        assert torch.equal(cache, expected_cache)
        with set_forward_context(metadata, config, slot_mapping=dict.fromkeys(metadata, slots)):
            output = layer(positions, hidden)
    assert (counted.attention_launches, counted.prepare_launches, counted.bad_slots) == (1, 2, 0)
    connector.wait_for_layer_load.assert_called_once_with(layer.layer_name)

    latent = layer.q_a_layernorm.forward_native(layer.fused_qkv_a_proj(hidden)[0][:, :128])
    alone = DSAIndexer.from_config(config.model_config.model)
    alone.fused, (wk, weights_proj) = False, layer.indexer.wk_weights_proj.weight.tensor_split([128])
    tensors = {
        name: layer.indexer.get_parameter(name) for name in ("wq_b.weight", "k_norm.weight", "k_norm.bias")
    }
    alone.load_weights(tensors | {"wk.weight": wk, "weights_proj.weight": weights_proj})
    queries = alone.prepare(hidden, latent, positions=positions, slots=slots, cache=expected_cache)
    best = select_reference.topk_paged(*queries, expected_cache, table, positions + 1, TOP_K, requests=requests)
    picked = layer.topk_indices_buffer[:4]
    assert torch.equal(picked[1:], best[1:])
    assert torch.isin(picked[0], best[0]).sum() >= TOP_K - 3
    keys, expected_keys = (score_reference.read_keys(each, table[1], 3) for each in (cache, expected_cache))
    torch.testing.assert_close(
        *(codes.float() * scales[:, None] for codes, scales in (keys, expected_keys)), atol=0.1, rtol=0.15
    )

    q_nope, q_rope = layer.q_b_proj(latent)[0].view(4, 2, -1).tensor_split([-64], dim=2)
    attended = reference_attention.sparse_attention(
        torch.einsum("thn,hnl->thl", q_nope, layer.W_UK_T),
        layer.rotary_emb.forward_native(positions, q_rope, q_rope)[0],
        *(layer.kv_cache, picked, layer.scale),
        block_table=table,
        requests=requests,
    )
    expected = layer.o_proj(torch.einsum("thl,hlv->thv", attended.bfloat16(), layer.W_UV).flatten(1))[0]
    assert ((output - expected).norm(dim=1) < 0.05 * expected.norm(dim=1)).all()
    monkeypatch.setattr(dsa_portable, "FEW_TOKENS", 1)
    monkeypatch.setattr(patch, "warm_up", lambda *_: None)
    with counting() as counted:
        worker.compile_or_warm_up_model()
    assert (counted.prepare_launches, counted.attention_launches) == (2, 2)
