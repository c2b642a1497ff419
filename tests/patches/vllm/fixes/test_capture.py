"""The capture patches against vLLM's real start-up, graph manager and metadata builders, on the CPU.

Only the recording of graphs is left out: what a forward sees here is what a graph would keep.
"""

import contextlib
import importlib.metadata
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.patches.vllm.support import (
    CPU,
    REQUESTS,
    Reached,
    listen,
    load_worker,
    outcome,
    plugin_on_a_cpu,
    stop,
)

# isort: split
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.static_sink_attention import create_static_sink_attention_backend
from vllm.models.deepseek_v4 import attention, compressor
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLABackend
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.flex_attention import FlexAttentionBackend
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MLAAttentionSpec
from vllm.v1.worker.gpu import attn_utils, cudagraph_utils
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.encoder_only import EncoderOnlyModelState
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager
from vllm.v1.worker.utils import AttentionGroup

from indexfuse.hooks.patcher import State
from scripts import frozen_shortcut
from tests.hooks.test_capture import answering

LAYER = "layer"
MAX_MODEL_LEN, GRAPH_TOKENS = 65536, 16
DUMMY_LENGTH = GRAPH_TOKENS // REQUESTS
V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": 128,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "compress_ratios": [4, 128],
    "index_topk": 512,
    "max_position_embeddings": MAX_MODEL_LEN,
}
DENSE = TritonAttentionBackend, AttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.half)
ONE_HEAD = {"num_kv_heads": 1, "head_size": 512, "dtype": torch.uint8}
INDEXER = indexer.DeepseekV32IndexerBackend, MLAAttentionSpec(block_size=256, tokens_per_state=4, **ONE_HEAD)
RATIO_128 = DeepseekV4FlashMLABackend, MLAAttentionSpec(block_size=256, tokens_per_state=128, **ONE_HEAD)
COMPRESSOR = compressor.CompressorBackend, MLAAttentionSpec(block_size=8, **ONE_HEAD)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a worker for V4 with graphs, and returns the engine's config."""
    one_rank = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    no_stream = contextlib.nullcontext(SimpleNamespace(stream=None))
    monkeypatch.setattr(cudagraph_utils, "get_pp_group", lambda: one_rank)
    monkeypatch.setattr(cudagraph_utils, "graph_capture", lambda *_, **__: no_stream)
    monkeypatch.setattr(cudagraph_utils, "current_platform", MagicMock())
    monkeypatch.setattr(cudagraph_utils, "has_compiled_submodule", lambda model: True)
    monkeypatch.setenv("INDEXFUSE_SKIP", "dsa-indexer")

    def start_worker(mode=CUDAGraphMode.PIECEWISE, **changes):
        def with_graphs(config):
            config.compilation_config.cudagraph_mode = mode
            config.compilation_config.prefill_cudagraph_capture_token_sizes = [GRAPH_TOKENS]

        (tmp_path / "config.json").write_text(json.dumps(V4 | changes))
        return load_worker(tmp_path, MAX_MODEL_LEN, with_graphs).vllm_config

    with plugin_on_a_cpu(monkeypatch):
        yield start_worker


def batch_parts(config, backend, spec):
    """What vLLM's capture takes, for one layer."""
    cache_group = KVCacheGroup.from_layers({LAYER: FullAttentionManager.layer_config(spec)})
    group = AttentionGroup(backend, [LAYER], spec, 0)
    group.create_metadata_builders(config, CPU, kv_cache_group=cache_group)
    # The real class needs pinned memory.
    block_tables = SimpleNamespace(
        cp_size=1,
        get_dummy_block_tables=lambda rows: [torch.zeros(rows, MAX_MODEL_LEN // spec.block_size).int()],
        get_dummy_slot_mappings=lambda tokens: torch.full((1, tokens), -1),
    )
    return {
        "model_state": DefaultModelState(config, torch.nn.Module(), None, CPU),
        "input_buffers": InputBuffers(REQUESTS, GRAPH_TOKENS, CPU),
        "block_tables": block_tables,
        "attn_groups": [[group]],
        "kv_cache_config": KVCacheConfig(1, [], [cache_group]),
    }


def capture(config, parts, *, breakable=True, forward=lambda: get_forward_context().attn_metadata[LAYER]):
    """What `forward` returns in the run that vLLM would record."""
    seen = []

    def model(**_):
        seen.append(forward())
        return torch.zeros(GRAPH_TOKENS, 1)

    graphs = cudagraph_utils.ModelCudaGraphManager(config, CPU, CUDAGraphMode.PIECEWISE, {1: REQUESTS})
    graphs.use_breakable_cg, graphs.breakable_cg_runner = breakable, model
    graphs.capture(model, intermediate_tensors=None, **parts)
    return seen[-1]


@pytest.mark.parametrize("breakable", [True, False], ids=["breakable", "compiled"])
@pytest.mark.parametrize(("enable", "expected"), [("0", DUMMY_LENGTH), ("1", MAX_MODEL_LEN)])
def test_capture_sees_the_worst_case_only_with_the_plugin(start, monkeypatch, breakable, enable, expected):
    monkeypatch.setenv("INDEXFUSE_ENABLE", enable)
    config = start()
    metadata = capture(config, batch_parts(config, *DENSE), breakable=breakable)
    assert metadata.max_seq_len == expected
    assert metadata.max_query_len == DUMMY_LENGTH
    assert metadata.seq_lens.tolist() == [DUMMY_LENGTH] * REQUESTS


@pytest.mark.parametrize(("skip", "expected"), [("dsa-indexer,capture-bounds", False), ("dsa-indexer", True)])
def test_an_unguarded_shortcut_is_not_captured(start, monkeypatch, skip, expected):
    """No stream is capturing here, so V4's own guard does nothing."""
    monkeypatch.setenv("INDEXFUSE_SKIP", skip)
    monkeypatch.setattr(attention, "fill_short_context_topk_indices", MagicMock())
    layer = MagicMock(k_cache=SimpleNamespace(prefix=LAYER), compress_ratio=4, topk_tokens=512)

    def scores():
        query, _, _ = attention.DeepseekV4Indexer.forward(layer, *[None] * 6, skip_compressor=True)
        return query is not None

    layer._q_rope_quant.return_value = "query", "weights"
    config = start()
    assert capture(config, batch_parts(config, *INDEXER), forward=scores) is expected


def test_a_width_that_follows_the_bound_fits_its_buffer(start):
    config = start()
    metadata = capture(config, batch_parts(config, *RATIO_128))
    assert metadata.c128a_prefill_topk_indices.shape == (GRAPH_TOKENS, MAX_MODEL_LEN // 128)


def test_the_bound_follows_a_limit_that_was_lowered_after_loading(start):
    config = start()
    config.model_config.max_model_len = 4096
    assert capture(config, batch_parts(config, *DENSE)).max_seq_len == 4096


def test_a_speculator_is_covered(start):
    config, seen = start(), []
    graphs = SpeculatorCudaGraphManager(config, CPU, CUDAGraphMode.PIECEWISE, {2: REQUESTS})
    graphs.capture(lambda _, __, metadata, *rest: seen.append(metadata[LAYER]), **batch_parts(config, *DENSE))
    assert {metadata.max_seq_len for metadata in seen} == {MAX_MODEL_LEN}


def test_an_encoder_is_covered(start):
    config = start()
    parts = batch_parts(config, *DENSE)
    encoder = EncoderOnlyModelState(config, torch.nn.Module(), None, CPU)
    encoder.encoder_attn_groups = parts["attn_groups"][0]
    assert capture(config, parts | {"model_state": encoder, "attn_groups": [[]]}).max_seq_len == MAX_MODEL_LEN


def test_metadata_is_stock_outside_capture_even_after_a_failed_one(start, monkeypatch):
    config = start()
    parts = batch_parts(config, *DENSE)
    with monkeypatch.context() as broken:
        broken.setattr(parts["model_state"], "prepare_attn", stop)
        with pytest.raises(Reached):
            capture(config, parts)
    assert attn_utils.CommonAttentionMetadata is CommonAttentionMetadata
    metadata, _ = cudagraph_utils.prepare_inputs_to_capture(
        REQUESTS, GRAPH_TOKENS, **parts, full_cudagraph=False
    )
    assert metadata[LAYER].max_seq_len == DUMMY_LENGTH


@pytest.mark.parametrize(
    "backend", [FlexAttentionBackend, create_static_sink_attention_backend(TritonAttentionBackend, 16)]
)
def test_a_backend_that_needs_exact_lengths_keeps_them(start, monkeypatch, caplog, backend):
    listen(caplog, monkeypatch)
    config = start()
    layers = {"experts": torch.nn.Module(), LAYER: SimpleNamespace(get_attn_backend=lambda: backend)}
    config.compilation_config.static_forward_context.update(layers)
    assert [capture(config, batch_parts(config, *DENSE)).max_seq_len for _ in range(2)] == [DUMMY_LENGTH] * 2
    assert caplog.text.count("needs exact lengths") == 1


def test_nothing_is_patched_without_graphs(start):
    start(CUDAGraphMode.NONE)
    assert outcome("capture-bounds").state is State.NOT_NEEDED


def test_an_extension_adds_a_bound(start, install):
    install("toy_a", answering("{'max_query_len': capture.num_tokens}"))
    config = start()
    metadata = capture(config, batch_parts(config, *DENSE))
    assert (metadata.max_query_len, metadata.max_seq_len) == (GRAPH_TOKENS, MAX_MODEL_LEN)
    assert outcome("capture-bounds").detail == "max_query_len and max_seq_len"


def test_an_exact_size_is_refused_as_a_bound_before_the_model_loads(start, install):
    install("toy_a", answering("{'num_reqs': 99}"))
    start()
    assert outcome("capture-bounds").state is State.FAILED
    assert "toy_a names the bound 'num_reqs'" in outcome("capture-bounds").detail


@pytest.mark.parametrize(
    ("release", "model_type", "state", "ends_a_group"),
    [
        ("0.29.0", "deepseek_v4", State.NOT_NEEDED, False),
        ("0.30.0", "deepseek_v4", State.APPLIED, None),
        ("0.32.0", "deepseek_v4", State.APPLIED, None),
        ("0.32.0", "llama", State.NOT_NEEDED, False),
        ("0.33.0", "deepseek_v4", State.NOT_NEEDED, False),
        ("0.36.0", "deepseek_v4", State.NOT_NEEDED, False),
    ],
)
def test_the_ratio_128_store_is_kept_where_it_would_be_lost(
    start, monkeypatch, release, model_type, state, ends_a_group
):
    """Later releases compute the same flag, and only ignore it while a stream is capturing."""
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: release if name == "vllm" else version(name)
    )
    config = start(model_type=model_type)
    assert outcome("v4-compressor-boundary").state is state
    assert capture(config, batch_parts(config, *COMPRESSOR)).c128_boundary is ends_a_group


def test_the_gpu_proof_removes_only_the_guard(tmp_path):
    frozen_shortcut.copy_vllm_without_guard(tmp_path)
    (changed,) = (path for path in tmp_path.rglob("*.py") if not path.is_symlink())
    stock = Path(attention.__file__).read_text()
    assert changed.read_text().split() == stock.replace(frozen_shortcut.GUARD, "").split()
