"""Loads the plugin through SGLang's own loader, starts a worker, and drives its DSA indexer."""
# ruff: noqa: E402

from types import SimpleNamespace

import pytest
import torch

from tests.patches.support import TINY_GROUPED, TOP_K, allow_missing_torchvision, tiny_grouped_model, tiny_model

allow_missing_torchvision()

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.deepseek_common import deepseek_weight_loader

from indexfuse.patches.common.harness.driver import Copies
from indexfuse.patches.sglang.harness import dsa_probe, probe
from indexfuse.plugin.entry import startup_of
from indexfuse.tools.verify.truth import indexer_tensors

STOCK = dict(vars(dsa_indexer.Indexer))
PAGES = 16


class ReachedStockLoader(Exception):
    pass


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the real ModelRunner.load_model up to its first statement that needs a GPU."""

    def stop(*_):
        raise ReachedStockLoader

    monkeypatch.setattr("sglang.srt.model_executor.model_runner.get_available_gpu_memory", stop)
    monkeypatch.setattr("sglang.srt.layers.rotary_embedding.rope_variant.get_device", lambda: "cpu")
    monkeypatch.setattr(dsa_indexer, "_is_cuda", True)
    monkeypatch.setattr(dsa_indexer, "resolve_num_sms", lambda: 132, raising=False)
    monkeypatch.setenv("INDEXFUSE_ENABLE", "1")

    def start_worker(model="deepseek-v3.2", *, config=(), fp8=False, **arguments):
        if model in TINY_GROUPED:
            tiny_grouped_model(tmp_path, model, "sglang")
        else:
            tiny_model(tmp_path, model, fp8=fp8, **dict(config))
        override = runtime_context.get_context().override_server_args(device="cuda", **arguments)
        override.install()
        restores.append(override.restore)
        runner = object.__new__(ModelRunner)
        vars(runner).update(
            is_draft_worker=False, device="cpu", gpu_id=0, model_config=ModelConfig(str(tmp_path))
        )
        with pytest.raises(ReachedStockLoader):
            runner.load_model()
        return runner

    restores = []
    with runtime_context.get_parallel().override(
        dp_rank=None, pp_rank=0, tp_rank=0, attn_tp_rank=0, attn_dcp_rank=0
    ):
        yield start_worker
    startup_of("sglang").patcher.undo()
    for restore in reversed(restores):
        restore()


def outcome(patch="dsa-indexer"):
    return startup_of("sglang").patcher.outcomes.get(patch)


def is_stock():
    return dict(vars(dsa_indexer.Indexer)) == STOCK


@set_default_torch_dtype(torch.bfloat16)
def build_indexer(runner, config=None, **arguments):
    config = config or runner.model_config.hf_text_config
    rope = config.rope_parameters
    return dsa_indexer.Indexer(
        hidden_size=config.hidden_size,
        index_n_heads=config.index_n_heads,
        index_head_dim=128,
        rope_head_dim=64,
        index_topk=config.index_topk,
        q_lora_rank=config.q_lora_rank,
        max_position_embeddings=config.max_position_embeddings,
        rope_theta=rope["rope_theta"],
        layer_id=0,
        scale_fmt="ue8m0",
        rope_scaling={**rope, "rope_type": "deepseek_yarn"} if "factor" in rope else None,
        is_neox_style=not getattr(config, "indexer_rope_interleave", False),
        config=config,
        **arguments,
    )


def load_fused(indexer, tensors):
    parameters = dict(indexer.named_parameters(prefix="model.layers.0.self_attn.indexer"))
    pending = {}
    for name, tensor in tensors.items():
        is_merged = ".wk." in name or ".weights_proj." in name
        if is_merged and deepseek_weight_loader._load_fused_indexer_wk(name, tensor, parameters, pending, None):
            continue
        if name in parameters:
            parameters[name].data.copy_(tensor)


class Server:
    """SGLang's own indexer, pool, batch and metadata classes, filled as its scheduler fills them."""

    def __init__(self, runner, model_folder, method):
        self.runner, self.method = runner, method
        self.indexer = build_indexer(runner)
        load_fused(self.indexer, indexer_tensors(model_folder)[0])
        self.table = (torch.randperm(PAGES) + 1).view(2, -1).int()
        self.slots = (self.table[:, :, None] * 64 + torch.arange(64)).flatten(1).int()
        self.backend = object.__new__(dsa_backend.DeepseekSparseAttnBackend)
        vars(self.backend).update(
            token_to_kv_pool=DSATokenToKVPool(
                PAGES * 64, 64, 512, torch.bfloat16, 64, 1, "cpu", 128, False, 576
            ),
            use_fused_topk=method is not None,
            hisparse_coordinator=None,
            dsa_topk_backend=DSATopKBackend.SGL_KERNEL,
            dsa_packed_extend_topk=False,
            dsa_shards_index_k=False,
            attn_dcp_size=1,
            get_topk_transform_method=self._method_for,
        )
        vars(runner).update(
            attn_backend=self.backend,
            token_to_kv_pool=self.backend.token_to_kv_pool,
            req_to_token_pool=SimpleNamespace(req_to_token=self.slots),
        )

    def _method_for(self, mode):
        ragged = self.method == "ragged" and mode == ForwardMode.EXTEND
        return TopkTransformMethod.RAGGED if ragged else TopkTransformMethod.PAGED

    def batch(self, mode, spans, padding=0):
        new, ends = [len(span) for span in spans], torch.tensor([span.stop for span in spans])
        requests = torch.arange(2).repeat_interleave(torch.tensor(new))
        positions = torch.tensor([position for span in spans for position in span])
        unused = dict.fromkeys(
            ["cu_seqlens_q", "cu_seqlens_k", "page_table_1", "max_seq_len_q", "max_seq_len_k"]
        )
        unused |= dict.fromkeys(["dsa_cache_seqlens_int32", "dsa_cu_seqlens_q", "dsa_cu_seqlens_k"])
        self.backend.forward_metadata = dsa_backend.DSAMetadata(
            **unused,
            page_size=64,
            cache_seqlens_int32=ends.int(),
            real_page_table=self.table if mode == ForwardMode.EXTEND else self.table[requests],
            dsa_extend_seq_lens_list=new,
            dsa_seqlens_expanded=(positions + 1).int(),
            indexer_seq_lens_cpu=ends,
            token_to_batch_idx=requests.int() if mode == ForwardMode.EXTEND else None,
            topk_indices_offset=(ends.cumsum(0) - ends)[requests].int(),
        )
        slots = torch.nn.functional.pad(self.slots[requests, positions].long(), (0, padding))
        batch = ForwardBatch(mode, 2, None, torch.arange(2), ends, slots, int(ends.sum()), seq_lens_cpu=ends)
        batch.extend_seq_lens = torch.tensor(new)
        return batch, torch.nn.functional.pad(positions, (0, padding))

    def step(self, inspector, mode, spans, padding=0):
        batch, positions = self.batch(mode, spans, padding)
        tensors = {
            "x": torch.randn(len(positions), 256, dtype=torch.bfloat16),
            "q_lora": torch.randn(len(positions), 128, dtype=torch.bfloat16),
            "positions": positions,
        }
        arguments = {**tensors, "forward_batch": batch, "layer_id": 0}
        assert inspector.begin_step()
        with forward_context(ForwardContext(attn_backend=self.backend)), torch.no_grad():
            tensors["indices"] = self.indexer.forward_cuda(**arguments)
            if max(span.stop for span in spans) > TOP_K:
                queries = self.indexer._fused_q_prepare_and_store(**arguments, act_quant=None)
                tensors["q_fp8"], tensors["weights"] = queries
        live = sum(map(len, spans))
        assert (tensors["indices"][live:] == -1).all()
        batch.out_cache_loc = batch.out_cache_loc[:live]
        step = probe.Batch(self.runner, batch)
        inspector.end_step(step.kind, [dsa_probe.describe(step, self.indexer, Copies(tensors, replayed=True))])
