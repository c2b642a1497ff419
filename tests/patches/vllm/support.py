"""vLLM's real start-up, DSA layer and metadata builder, on the CPU.

Import this before vLLM, which keeps what its first import finds.
"""
# ruff: noqa: E402

import contextlib
import logging
import os
from types import SimpleNamespace
from unittest import mock
from unittest.mock import MagicMock

import pytest
import torch

from tests.patches.support import allow_missing_flash_attention, allow_missing_torchvision

# Without a driver, vLLM leaves Triton on only if this is empty.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
allow_missing_torchvision()
allow_missing_flash_attention()

from vllm import ModelRegistry
from vllm.config import DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear, rotary_embedding
from vllm.model_executor.layers.quantization.utils.quant_utils import scaled_dequantize
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker import gpu_worker

from indexfuse.plugin.entry import startup_of
from indexfuse.tools.verify.truth import indexer_tensors
from tests.patches.support import TOP_K, tiny_model, use_vllms_gpu_models
from tests.support import ints

load_general_plugins()
use_vllms_gpu_models()
ModelRegistry.register_model("GlmMoeDsaForCausalLM", DeepseekV32ForCausalLM)

CPU = torch.device("cpu")
LAYER = "model.layers.0.self_attn"
K_CACHE = f"{LAYER}.indexer.k_cache"
PAGES, REQUESTS = 8, 4
STOCK = (attention.sparse_attn_indexer, dict(vars(attention.DeepseekV32Attention)))


class Reached(Exception):
    pass


def stop(*_, **__):
    raise Reached


@contextlib.contextmanager
def plugin_on_a_cpu(monkeypatch):
    """Turns the plugin on. Afterwards, takes back what a worker does to its process."""
    monkeypatch.setattr(indexer, "num_compute_units", lambda device: 132)
    monkeypatch.setattr(indexer, "async_tensor_h2d", lambda values, device: torch.as_tensor(values))
    for module in ("sparse_mla_attention", "mla_attention"):
        monkeypatch.setattr(f"vllm.model_executor.layers.attention.{module}.PIN_MEMORY", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setenv("INDEXFUSE_ENABLE", "1")
    # vLLM writes a model's defaults to the environment, and shares RoPE modules between models.
    with mock.patch.dict(os.environ), mock.patch.dict(rotary_embedding._ROPE_DICT):
        yield
    startup_of("vllm").patcher.undo()


def load_worker(folder, max_model_len, change, **configs):
    """Runs the real Worker.load_model until it would build the model, and returns the worker."""
    config = VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, max_model_len=max_model_len),
        scheduler_config=SchedulerConfig(
            max_num_seqs=REQUESTS, max_model_len=max_model_len, is_encoder_decoder=False
        ),
        device_config=DeviceConfig("cpu"),
        **configs,
    )
    change(config)
    worker = object.__new__(gpu_worker.Worker)
    worker.vllm_config, worker.model_runner = config, SimpleNamespace(load_model=stop)
    worker._maybe_get_memory_pool_context = stop
    with pytest.raises(Reached):
        worker.load_model()
    return worker


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a worker for a tiny DSA model."""

    def start_worker(model="deepseek-v3.2", change=lambda config: None, **sizes):
        tiny_model(tmp_path, model, **sizes)
        return load_worker(tmp_path, PAGES * 64, change)

    with plugin_on_a_cpu(monkeypatch):
        yield start_worker


def outcome(name="dsa-indexer"):
    return startup_of("vllm").patcher.outcomes[name]


def listen(caplog, monkeypatch):
    """Collects our messages once each, whether or not an earlier test had vLLM set up its logging."""
    logger = logging.getLogger("vllm.indexfuse")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)


def is_stock():
    return (attention.sparse_attn_indexer, dict(vars(attention.DeepseekV32Attention))) == STOCK


def common_metadata(table, spans):
    sizes, ends = ints([len(span) for span in spans]), ints([span.stop for span in spans])
    starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
    requests, positions = (
        torch.arange(len(spans)).repeat_interleave(sizes),
        torch.tensor([p for s in spans for p in s]),
    )
    slots = table[requests, positions // 64].long() * 64 + positions % 64
    common = CommonAttentionMetadata(
        *(starts, starts, ends, len(spans), len(slots), int(sizes.max()), int(ends.max()), table, slots),
        seq_lens_cpu_upper_bound=ends,
    )
    return common, requests, positions


def build_metadata(config, table, spans, drafts=0, use_shardq=False):
    """vLLM's own metadata for requests that each bring the positions in one span."""
    speculation = SimpleNamespace(num_speculative_tokens=drafts, enable_adaptive_verification=False)
    config.speculative_config = speculation if drafts else None
    spec = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=132, dtype=torch.uint8)
    builder = indexer.DeepseekV32IndexerMetadataBuilder(
        spec, [K_CACHE], config, CPU, block_table_width=table.shape[1]
    )
    builder.use_shardq, builder.use_sp_shardq = use_shardq, False
    common, requests, positions = common_metadata(table, spans)
    metadata = builder.build(0, common)
    config.speculative_config = None
    return metadata, requests, positions


def build_layer(config, folder, monkeypatch):
    """The real layer's forward and indexer. MLA's own weights are random, and its attention is left out."""
    for module in (linear, parameter):
        monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: 0)
        monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(attention, "SparseAttnIndexer", MagicMock())
    model = config.model_config.hf_text_config
    interleaved = getattr(model, "indexer_rope_interleave", False)
    rope = {
        **model.rope_parameters,
        **({"rope_type": "deepseek_yarn"} if "factor" in model.rope_parameters else {}),
    }
    layer = object.__new__(attention.DeepseekV32Attention)
    torch.nn.Module.__init__(layer)
    buffer = torch.zeros(256, TOP_K, dtype=torch.int32)
    with set_current_vllm_config(config):
        layer.indexer = attention.DeepseekV32Indexer(
            config, model, 256, 128, None, config.cache_config, buffer, f"{LAYER}.indexer"
        )
        layer.rotary_emb = layer.indexer_rope_emb = get_rope(64, 8192, not interleaved, rope)
    tensors = {name.rpartition("indexer.")[2]: tensor for name, tensor in indexer_tensors(folder)[0].items()}
    layer.indexer.wq_b.bfloat16()
    if "wk.weight_scale_inv" in tensors:
        scales = tensors.pop("wk.weight_scale_inv")
        tensors["wk.weight"] = scaled_dequantize(tensors["wk.weight"], scales, (128, 128), torch.bfloat16)
    layer.indexer.wk_weights_proj.weight = torch.cat(
        [tensors.pop("wk.weight"), tensors.pop("weights_proj.weight")]
    )
    layer.indexer.load_state_dict(tensors, strict=False)
    layer.indexer.k_cache.kv_cache = torch.zeros(2 * PAGES, 64, 132, dtype=torch.uint8)

    def projection(inputs, outputs):
        weight = torch.randn(inputs, outputs, dtype=torch.bfloat16) * inputs**-0.5
        return lambda values: (values @ weight, None)

    def norm(size):
        return SimpleNamespace(weight=torch.ones(size), variance_epsilon=1e-6)

    one, nothing = (
        torch.ones(1),
        ("use_sp_shardq", "sequence_parallel_moe", "use_pcp", "_fp8_query", "skip_topk"),
    )
    vars(layer).update(
        dict.fromkeys((*nothing, "pcp_shard_decode_requests"), False),
        **{"hisparse_cache": None, "dcp_manager": None, "_vllm_config": config, "impl": MagicMock()},
        **{
            "q_lora_rank": 128,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 64,
            "qk_head_dim": 128,
        },
        **{"num_local_heads": 2, "num_query_heads": 2, "v_head_dim": 64, "kv_cache_dtype": "auto"},
        **{"_k_scale": one, "_q_scale": one, "_k_scale_float": 1.0, "_index_rope_interleave": interleaved},
        **{"layer_name": f"{LAYER}.attn", "_dense_mha_metadata_layer_name": "", "topk_indices_buffer": buffer},
        fused_qkv_a_proj=projection(256, 128 + 576),
        q_b_proj=projection(128, 256),
        o_proj=projection(128, 256),
        q_a_layernorm=norm(128),
        kv_a_layernorm=norm(512),
        W_UK_T=torch.randn(2, 64, 512, dtype=torch.bfloat16),
        kv_cache=torch.zeros(2 * PAGES, 64, 576, dtype=torch.bfloat16),
    )
    config.compilation_config.static_forward_context[layer.layer_name] = layer
    return layer
