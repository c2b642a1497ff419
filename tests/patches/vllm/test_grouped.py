"""V4 and QSA in vLLM's real models, loader, key writers and metadata builders, on the CPU."""

import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.patches.vllm.support import CPU, load_worker, outcome, plugin_on_a_cpu

# isort: split
from vllm import ModelRegistry
from vllm.config import CacheConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import indexer_topk
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.models.deepseek_v4 import DeepseekV4ForCausalLM, compressor
from vllm.models.qwen4_exp.common.qsa_indexer import QSAIndexerMetadataBuilder
from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpForCausalLM, Qwen4ExpForConditionalGeneration
from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer as qsa_ops
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.worker import gpu_worker

from indexfuse.hooks import PatchContext
from indexfuse.hooks.patcher import State
from indexfuse.kernels.select import reference as select_reference
from indexfuse.patches.common.harness.baseline import Keys
from indexfuse.patches.vllm.harness import probe, qsa_baseline, qsa_probe, v4_probe
from indexfuse.settings import Settings
from indexfuse.tools.models.qsa import as_multimodal
from tests.patches.support import GROUPS, Watched, tiny_grouped_model
from tests.support import counting, ints

MODELS = {"deepseek-v4": DeepseekV4ForCausalLM, "qwen-qsa": Qwen4ExpForCausalLM}
MAX_TOKENS = 512
LONG = 4 * GROUPS + 8


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a worker for a tiny V4 or QSA model, on a platform that poses as one H100."""
    alone = MagicMock(world_size=1, rank_in_group=0, rank=0, is_first_rank=True, is_last_rank=True)
    alone.device_group.size, alone.device_group.rank = lambda: 1, lambda: 0
    for group in ("_TP", "_PP", "_DP", "_EP", "_DCP", "_PCP", "_WORLD"):
        monkeypatch.setattr(parallel_state, group, alone)
    platform = {
        "device_type": "cpu",
        "current_device": lambda: CPU,
        "get_device_capability": lambda *_, **__: DeviceCapability(9, 0),
        "supports_fp8": lambda: True,
    }
    for name, value in platform.items():
        monkeypatch.setattr(current_platform, name, value, raising=False)
    monkeypatch.setattr(
        moe, "select_unquantized_moe_backend", lambda **_: (moe.UnquantizedMoeBackend.TRITON, MagicMock())
    )
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "Event", MagicMock())
    monkeypatch.setattr(gpu_worker.Worker, "compile_or_warm_up_model", lambda self: "captured")

    def start_worker(name, change=lambda config: None):
        def without_jit_warm_up(config):
            config.kernel_config.enable_jit_warmup = False
            change(config)

        tiny_grouped_model(tmp_path, name, "vllm")
        cache = {"cache_dtype": "fp8", "block_size": 256} if "v4" in name else {"block_size": 48}
        return load_worker(tmp_path, MAX_TOKENS, without_jit_warm_up, cache_config=CacheConfig(**cache))

    with plugin_on_a_cpu(monkeypatch), contextlib.ExitStack() as undo:
        start_worker.on_exit = undo.callback
        yield start_worker


class Server:
    """The real model with its checkpoint. Only the layer with the indexer runs, without its attention."""

    def __init__(self, start, name, folder, change=lambda config: None):
        self.worker = start(name, change)
        self.config = self.worker.vllm_config
        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16):
            model = MODELS[name](vllm_config=self.config)
            loaded = model.load_weights(load_file(folder / "model.safetensors").items())
        assert loaded >= dict(model.named_parameters()).keys()
        self.attention = next(layer for layer in model.modules() if getattr(layer, "indexer", None) is not None)
        self.bind_caches(self.attention.indexer)
        self.watched, self.tap = Watched(folder), probe.LayerTap(2)
        self.tap.prepare(CPU)
        context = PatchContext(None, Settings())
        self.probe.watch(context, self.tap)
        for seam in context.seams:
            start.on_exit(seam.install())

    def metadata_of(self, cache, builder_class, table, spans, page_tokens):
        sizes, ends = ints([*map(len, spans)]), ints([span.stop for span in spans])
        starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
        slots = (
            table[self.requests, self.positions // page_tokens].long() * page_tokens
            + self.positions % page_tokens
        )
        sizes = (len(spans), len(slots), int(sizes.max()), int(ends.max()))
        common = CommonAttentionMetadata(
            starts, starts, ends, *sizes, table[: len(spans)], slots, seq_lens_cpu_upper_bound=ends
        )
        common.positions = self.positions
        extra = (
            {"block_table_width": table.shape[1]}
            if builder_class is indexer.DeepseekV32IndexerMetadataBuilder
            else {}
        )
        builder = builder_class(
            cache.get_kv_cache_config(self.config).spec, [cache.prefix], self.config, CPU, **extra
        )
        return {cache.prefix: builder.build(0, common)}

    @torch.inference_mode()
    def step(self, spans, *, replayed=False):
        self.requests = torch.arange(len(spans)).repeat_interleave(torch.tensor([*map(len, spans)]))
        self.positions = torch.tensor([position for span in spans for position in span])
        sizes = np.array([*map(len, spans)])
        batch = SimpleNamespace(
            num_reqs=len(spans), num_draft_tokens=0, positions=self.positions, is_padding=None
        )
        batch.num_scheduled_tokens, batch.is_prefilling_np = sizes, sizes > 1
        state = SimpleNamespace(
            input_batch=batch, attn_metadata=self.metadata(spans), slot_mappings_by_layer={}
        )
        assert self.watched.inspector.begin_step()
        self.tap.start()
        with set_forward_context(state.attn_metadata, self.config):
            self.forward(torch.randn(len(self.positions), 256, dtype=torch.bfloat16))
        ((layer, copies),) = self.tap.stop().items()
        copies.replayed = replayed
        step = probe.Batch(SimpleNamespace(vllm_config=self.config, execute_model_state=state))
        self.watched.inspector.end_step(
            step.kind, [self.probe.describe(step, layer, self.tap.modules[layer], copies)]
        )

    def serve(self, **limits):
        """Chunks that end inside groups, a request too short for any group, a mixed step and a decode."""
        self.step([range(LONG + 1), range(2)])
        self.step([range(LONG + 1, LONG + 2), range(2, 9), range(3)], replayed=True)
        self.step([range(LONG + 2, LONG + 3), range(9, 10), range(3, 4)])
        self.step([range(LONG + 3, LONG + 4)], replayed=True)
        return self.watched.finish(**limits)


class V4Server(Server):
    probe = v4_probe

    def bind_caches(self, module):
        self.table, self.state_table = (
            torch.randperm(3 * n).view(3, n).int() + 1 for n in (2, MAX_TOKENS // 4)
        )
        # Pages are padded, as in the engine's shared pool.
        module.k_cache.kv_cache = torch.zeros(7, 8640, dtype=torch.uint8)[:, :8448].view(7, 64, 132)
        module.compressor.state_cache.kv_cache = torch.zeros(self.state_table.numel() + 1, 4, 512)
        module.topk_indices_buffer.fill_(7)
        self.attention.forward_mqa = MagicMock()

    def metadata(self, spans):
        module = self.attention.indexer
        return {
            **self.metadata_of(
                module.k_cache, indexer.DeepseekV32IndexerMetadataBuilder, self.table, spans, 256
            ),
            **self.metadata_of(
                module.compressor.state_cache, compressor.CompressorMetadataBuilder, self.state_table, spans, 4
            ),
        }

    def forward(self, hidden):
        layer, module = self.attention, self.attention.indexer
        latent = torch.randn(len(hidden), 128, dtype=torch.bfloat16)
        rows = hidden.float() @ module.compressor.fused_wkv_wgate.weight.float().T
        queries = module(
            hidden, latent, rows, module.weights_proj(hidden)[0], self.positions, layer.indexer_rotary_emb
        )
        layer._sparse_indexer_and_attn(hidden, *queries, None, None, self.positions, None)


class QSAServer(Server):
    probe = qsa_probe

    def bind_caches(self, module):
        self.table, self.rings = torch.randperm(33).view(3, 11).int() + 1, ints([[2], [3], [1]])
        for cache, shape in ((module.compressed_key_cache, (34, 1, 12)), (module.raw_key_cache, (4, 1, 4))):
            cache.bind_kv_cache(torch.zeros(*shape, cache.head_size, dtype=cache.dtype))
        vars(self.attention).update(
            impl=MagicMock(),
            kv_cache=torch.zeros(34, 2, 48, 512, dtype=torch.bfloat16),
            use_fused_qsa_prepare=True,
        )
        self.attention.process_weights_after_loading()
        # vLLM's kernel computes in this table's type, and the interpreter has no bf16 arithmetic.
        module.rotary_emb.cos_sin_cache = module.rotary_emb.cos_sin_cache.float()

    def metadata(self, spans):
        module, unstored = self.attention.indexer, torch.full_like(self.positions, -1)
        return {
            **self.metadata_of(module.compressed_key_cache, QSAIndexerMetadataBuilder, self.table, spans, 48),
            **self.metadata_of(module.raw_key_cache, QSAIndexerMetadataBuilder, self.rings, spans, MAX_TOKENS),
            self.attention.layer_name: SimpleNamespace(
                num_actual_tokens=len(unstored), slot_mapping=unstored, max_query_len=1
            ),
        }

    def forward(self, hidden):
        self.attention(self.positions.repeat(3, 1), hidden)


@pytest.mark.parametrize(
    ("kind", "name", "patch"), [(V4Server, "deepseek-v4", "v4-indexer"), (QSAServer, "qwen-qsa", "qsa-indexer")]
)
def test_the_real_layer_selects_through_our_kernels(start, tmp_path, kind, name, patch):
    server = kind(start, name, tmp_path)
    assert (outcome(patch).state, outcome(patch).result.scores, outcome(patch).untested) == (
        State.APPLIED,
        True,
        False,
    )
    assert outcome("dsa-indexer").state is State.NOT_NEEDED
    with counting() as warm_up:
        assert server.worker.compile_or_warm_up_model() == "captured"
    assert warm_up.select_launches == 8
    steps = server.serve()
    assert [step.kind for step in steps] == ["prefill", "mixed", "decode", "decode"]
    assert all(step.layers[0].rows and step.counters["score_launches"] for step in steps)
    assert {step.counters["prepare_launches"] for step in steps} == {int(kind is V4Server)}


def test_qsa_attends_with_the_groups_that_we_select(start, tmp_path):
    server = QSAServer(start, "qwen-qsa", tmp_path)
    server.step([range(LONG), range(9)])
    server.watched.finish()
    groups = server.attention.impl.forward.call_args.kwargs["block_indices"]
    assert groups[-1].tolist() == [0, 1, -1, -1]


def test_qwen4_moe_is_the_same_model_under_another_name(start, tmp_path):
    # Given as a class, it is inspected in this process.
    name = "Qwen4MoeForConditionalGeneration"
    ModelRegistry.register_model(name, Qwen4ExpForConditionalGeneration)
    tiny_grouped_model(tmp_path, "qwen-qsa", "vllm")
    config = as_multimodal(json.loads((tmp_path / "config.json").read_text()))
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"architectures": [name], "model_type": "qwen4_moe"})
    )
    load_worker(tmp_path, MAX_TOKENS, lambda config: None)
    assert outcome("qsa-indexer").state is State.APPLIED


@pytest.mark.parametrize("is_prefill", [False, True])
def test_the_qsa_baseline_selects_groups(monkeypatch, is_prefill):
    def top_k(logits, lengths, token_topk, compress_ratio, out, *_, **__):
        out.copy_(select_reference.select_topk(logits, lengths, token_topk // compress_ratio))

    # It is the one part that needs a GPU.
    monkeypatch.setattr(qsa_ops, "_topk", top_k)
    baseline = qsa_baseline.Baseline()
    cache = torch.randn(2, baseline.qsa_page_keys, 128).to(torch.float8_e4m3fn)
    q, table, lengths = torch.randn(2, 4, 128).to(cache.dtype), ints([[1, 0]]), ints([199, 200])
    keys = Keys(cache=cache, block_table=table, lengths=lengths, keys=200, top_k=GROUPS, is_prefill=is_prefill)
    expected = select_reference.topk_paged(
        q, torch.ones(2, 4), cache, table, lengths, GROUPS, requests=ints([0, 0])
    )
    assert torch.equal(baseline.select(keys)(q, None), expected)


def test_v4_prefills_without_a_group_leave_no_stale_rows(start, tmp_path, monkeypatch):
    # Each request is then a chunk of its own, and vLLM drops the first.
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "0")
    server = V4Server(start, "deepseek-v4", tmp_path)
    server.step([range(3), range(LONG)])
    assert server.attention.topk_indices_buffer[:3].unique().tolist() == [-1]
    # Five rows of six keys say little about the formula, which the other cases check.
    server.watched.finish(max_error=0.4)


def test_a_v4_shortcut_frozen_into_a_graph_is_caught(start, tmp_path):
    server = V4Server(start, "deepseek-v4", tmp_path)
    metadata, forward = server.metadata, server.forward

    def as_captured(hidden):
        """The forward sees a dummy batch's length, and the eager recomputation the real one."""
        known = server.built[server.attention.indexer.k_cache.prefix]
        real, known.max_seq_len = known.max_seq_len, 2
        forward(hidden)
        known.max_seq_len = real

    server.metadata = lambda spans: vars(server).setdefault("built", metadata(spans))
    server.forward = as_captured
    server.step([range(LONG + 12)], replayed=True)
    with pytest.raises(AssertionError):
        server.watched.finish()
    assert server.watched.steps[0].layers[0].replay_difference == "indices"


def test_v4_profiling_reserves_the_scratch_cap(start, tmp_path, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_SCRATCH_MIB", "32")
    server, hidden = V4Server(start, "deepseek-v4", tmp_path), torch.zeros(2, 256)
    with set_forward_context(None, server.config), torch.profiler.profile(profile_memory=True) as profile:
        server.attention.indexer.indexer_op.forward_cuda(hidden, hidden, None, hidden)
    assert [size for event in profile.events() if (size := event.self_cpu_memory_usage) > 2**20] == [32 << 20]


def test_split_v4_selects_from_the_hosts_scores(start, monkeypatch):
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", "1")
    start("deepseek-v4")
    assert outcome("v4-indexer").detail.startswith("selection alone")
    top_k = object.__new__(indexer_topk.SparseIndexerTopk)
    scores, starts, ends = torch.randn(4, 90), ints([0, 5, 9, 0]), ints([90, 70, 12, 0])
    out = torch.full((4, GROUPS), 7, dtype=torch.int32)
    top_k.forward(scores, ends.view(2, 2), 2, out, GROUPS, 90)
    assert torch.equal(out, select_reference.select_topk(scores, ends, GROUPS))
    top_k.forward_prefill(scores, starts, ends, out, GROUPS)
    assert torch.equal(out, select_reference.select_topk(scores, ends - starts, GROUPS, starts=starts))


def test_split_qsa_keeps_the_hosts_scorer(start, tmp_path, monkeypatch):
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", "1")
    # The interpreter cannot run that scorer's bf16 dot.
    server = QSAServer(
        start, "qwen-qsa", tmp_path, lambda config: setattr(config.attention_config, "indexer_kv_dtype", "fp8")
    )
    # It also rounds some of the host's casts to FP8 wrongly.
    steps = server.serve(max_error=0.4)
    assert all(step.counters["select_launches"] and not step.counters["score_launches"] for step in steps)


@pytest.mark.parametrize(
    ("variables", "change", "reason"),
    [
        ({"INDEXFUSE_HADAMARD": "1"}, {}, "cannot reach the engine's key writer"),
        ({}, {"decode_context_parallel_size": 2}, "context parallelism"),
    ],
)
def test_other_v4_modes_run_stock(start, monkeypatch, variables, change, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    start("deepseek-v4", lambda config: vars(config.parallel_config).update(change))
    assert (outcome("v4-indexer").state, reason in outcome("v4-indexer").detail) == (State.FAILED, True)


@pytest.mark.slow
def test_the_qsa_patch_can_be_the_first_to_import_the_model():
    """So it is in a worker, and two of the model's modules import each other."""
    allow = "from tests.patches.support import allow_missing_torchvision as allow; allow()"
    subprocess.run([sys.executable, "-c", f"{allow}; import indexfuse.patches.vllm.qsa"], check=True)
