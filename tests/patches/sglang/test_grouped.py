"""V4 and QSA in SGLang's real indexer classes, on the CPU."""
# ruff: noqa: F811

from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from tests.patches.sglang.support import outcome, start  # noqa: F401
from tests.patches.support import GROUPS, Watched

# isort: split
from sglang.kernels.ops.attention import fast_topk
from sglang.srt.layers import hyperconnection
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.attention.dsv4 import indexer as v4
from sglang.srt.layers.attention.dsv4.metadata import PagedIndexerMetadata
from sglang.srt.layers.attention.qsa import mqa
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer
from sglang.srt.layers.attention.qwen_sparse_attn_backend import QwenSparseAttnBackend
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner

from indexfuse import IndexerSpec, V4Indexer
from indexfuse.hooks import PatchContext
from indexfuse.hooks.patcher import State
from indexfuse.kernels.common.layout import Encoding
from indexfuse.kernels.front import reference
from indexfuse.kernels.grouped import reference as reference_groups
from indexfuse.kernels.select import reference as select_reference
from indexfuse.patches.sglang.harness import probe, qsa_baseline, qsa_probe, v4_probe
from indexfuse.patches.sglang.v4 import first_equal_rows
from indexfuse.settings import Settings
from indexfuse.tools.bench import cells, groups, inputs
from indexfuse.tools.bench.cases import Case, Scope
from indexfuse.tools.verify.truth import indexer_tensors
from tests.indexer.grouped_support import SMALL_QSA
from tests.support import counting, ints

LONG = 4 * GROUPS + 8


class Server:
    """Two requests on shuffled pages, watched by verify's probe."""

    def __init__(self, runner, folder, monkeypatch, request):
        self.runner, self.watched = runner, Watched(folder)
        ((layer, tensors),) = indexer_tensors(folder).items()
        pages = torch.randperm(3 * 4).view(3, 4) + 1
        self.slots = (pages[..., None] * self.page_tokens + torch.arange(self.page_tokens)).flatten(1).int()
        runner.req_to_token_pool = SimpleNamespace(req_to_token=self.slots)
        self.build(
            layer, {name.rpartition("indexer.")[2]: t for name, t in tensors.items()}, folder, monkeypatch
        )
        runner.model = torch.nn.ModuleList([self.indexer])
        self.tap = probe.LayerTap()
        self.tap.indexers[layer] = self.indexer
        self.tap.prepare(torch.device("cpu"))
        context = PatchContext(None, Settings())
        self.probe.watch(context, self.tap)
        for seam in context.seams:
            request.addfinalizer(seam.install())

    @torch.no_grad()
    def step(self, mode, spans, *, replayed=False):
        new, ends = ints([*map(len, spans)]), torch.tensor([span.stop for span in spans])
        self.requests = torch.arange(1, len(spans) + 1).repeat_interleave(new)
        positions = torch.tensor([position for span in spans for position in span])
        slots = self.slots[self.requests, positions].long()
        batch = ForwardBatch(
            mode, len(spans), positions, self.requests.unique(), ends, slots, int(ends.sum()), seq_lens_cpu=ends
        )
        batch.positions, batch.extend_seq_lens, batch.extend_seq_lens_cpu = positions, new, new.tolist()
        batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = ends - new, (ends - new).tolist()
        if mode == ForwardMode.TARGET_VERIFY:
            batch.extend_seq_lens, batch.seq_lens = None, ends - new
            batch.seq_lens_cpu, batch.spec_info = batch.seq_lens, SimpleNamespace(draft_token_num=len(spans[0]))
        self.runner.attn_backend.init_forward_metadata(batch)
        assert self.watched.inspector.begin_step()
        self.tap.start()
        self.forward(torch.randn(len(positions), 256, dtype=torch.bfloat16), batch)
        (copies,) = self.tap.stop().values()
        copies.replayed, step = replayed, probe.Batch(self.runner, batch)
        self.watched.inspector.end_step(step.kind, [self.probe.describe(step, self.indexer, copies)])

    def serve(self):
        self.step(ForwardMode.EXTEND, [range(LONG)])
        self.step(ForwardMode.EXTEND, [range(LONG, LONG + 3), range(5)])
        self.step(ForwardMode.DECODE, [range(LONG + 3, LONG + 4), range(5, 6)], replayed=True)
        self.step(ForwardMode.TARGET_VERIFY, [range(LONG + 4, LONG + 7), range(6, 9)], replayed=True)
        steps = self.watched.finish()
        assert [step.kind for step in steps] == ["prefill", "prefill", "decode", "drafts"]
        assert all(step.layers[0].rows and step.counters["select_launches"] for step in steps)
        return steps


class QSAServer(Server):
    name, patch, probe, page_tokens = "qwen-qsa", "qsa-indexer", qsa_probe, 16

    def build(self, layer, tensors, folder, monkeypatch):
        config = self.runner.model_config.hf_text_config
        # SGLang insists on 512 groups, which only its own selector needs.
        config.indexer_budget = 2048
        rotary = get_rope(256, 64, 512, 10_000_000, rope_scaling=config.rope_parameters, dtype=torch.float32)
        self.indexer = QSAIndexer(config, layer, rotary_emb=rotary).bfloat16()
        self.indexer.load_state_dict(tensors, strict=False)
        self.indexer.token_topk, self.indexer.block_topk = 4 * GROUPS, GROUPS
        for norm in (self.indexer.q_layernorm, self.indexer.k_layernorm):
            norm.forward = norm.forward_native
        self.runner.device = "cpu"
        self.runner.token_to_kv_pool = QSATokenToKVPool(
            **{"size": 12 * 16, "dtype": torch.bfloat16, "page_size": 16, "head_num": 2, "head_dim": 256},
            **{
                "full_attention_layer_ids": [layer],
                "device": "cpu",
                "mamba_pool": None,
                "num_request_slots": 3,
            },
            **{"qsa_index_kv_heads": 1, "qsa_index_head_dim": 128, "qsa_compress_ratio": 4},
            qsa_token_topk=4 * GROUPS,
            qsa_max_rows_per_request=3,
        )
        self.runner.attn_backend = QwenSparseAttnBackend(self.runner)

    def forward(self, hidden, batch):
        metadata = self.runner.attn_backend.get_indexer_metadata(self.indexer.layer_id, batch)
        self.indexer.forward_cuda(hidden, batch.positions, batch, metadata)


class V4Backend(v4.C4IndexerBackendMixin):
    """The real mixin. SGLang's metadata and key writer need CUDA, so this fills both in."""

    hisparse_coordinator = None

    def __init__(self, server, keys):
        super().__init__()
        self._server, self._keys, self._state = server, keys, keys.new_state(3, drafts=3)
        self._table = server.slots[:, ::256] // 256
        self._cache = torch.zeros(13, 8448, dtype=torch.uint8)
        self.token_to_kv_pool = SimpleNamespace(get_index_k_with_scale_buffer=lambda layer_id: self._cache)

    def init_forward_metadata(self, batch):
        lengths, poison = (
            ((batch.positions + 1) // 4).int(),
            torch.full((len(batch.positions), GROUPS), 7).int(),
        )
        is_prefill = batch.forward_mode == ForwardMode.EXTEND
        self.forward_metadata = SimpleNamespace(
            indexer_metadata=PagedIndexerMetadata(256, 64, self._table[self._server.requests], lengths, False),
            core_metadata=SimpleNamespace(
                positions=batch.positions,
                c4_sparse_page_indices=poison,
                c4_sparse_raw_indices=poison.clone() if is_prefill else None,
            ),
        )

    def forward_indexer_compressor(self, x, forward_batch, **_):
        step = {"positions": forward_batch.positions, "requests": self._server.requests, "state": self._state}
        self._keys.write_keys(x, cache=self._cache, block_table=self._table, **step)


def stock_v4_queries(q_input, weight, weight_scale, freqs_cis, positions):
    angles = freqs_cis[positions, None]
    exact = reference_groups.exact_v4(
        Encoding(hadamard=True), q_input, torch.cat([angles.real, angles.imag], -1)
    )
    q_fp8, scales = reference.quantize(exact, False)
    return q_fp8, (weight.float() * weight_scale * scales)[..., None]


def stand_in_for_v4_queries(monkeypatch):
    """SGLang's kernel needs CUDA. Call this before the patch wraps it."""
    monkeypatch.setattr(v4, "fused_q_indexer_rope_hadamard_quant", stock_v4_queries)


class V4Server(Server):
    name, patch, probe, page_tokens = "deepseek-v4", "v4-indexer", v4_probe, 256

    def build(self, layer, tensors, folder, monkeypatch):
        monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
        keys = V4Indexer(IndexerSpec.from_config(folder, hadamard=True), fused=False)
        keys.load_weights(tensors)

        angles = torch.complex(*keys.cos_sin.chunk(2, dim=1))
        self.indexer = v4.C4Indexer(self.runner.model_config.hf_text_config, layer, angles)
        self.indexer.load_state_dict(tensors, strict=False)
        self.runner.attn_backend = V4Backend(self, keys)
        self.runner.token_to_kv_pool = self.runner.attn_backend.token_to_kv_pool

    def forward(self, hidden, batch):
        backend = self.runner.attn_backend
        self.indexer(hidden, torch.randn(len(hidden), 128, dtype=torch.bfloat16), batch, backend)
        core = backend.forward_metadata.core_metadata
        if (raw := core.c4_sparse_raw_indices) is not None:
            slots = self.slots[self.requests[:, None], raw * 4] // 4
            assert torch.equal(core.c4_sparse_page_indices, slots.where(raw >= 0, -1))


@pytest.fixture
def serve(start, tmp_path, monkeypatch, request):
    monkeypatch.setattr(ModelRunner, "init_cuda_graphs", lambda self: "captured")
    stand_in_for_v4_queries(monkeypatch)
    return lambda kind: kind(start(kind.name), tmp_path, monkeypatch, request)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("kind", [V4Server, QSAServer])
def test_the_real_indexer_selects_through_our_kernels(serve, monkeypatch, kind, split):
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", str(split))
    server = serve(kind)
    assert (outcome(kind.patch).state, outcome(kind.patch).detail.startswith("selection alone")) == (
        State.APPLIED,
        split,
    )
    with counting() as warm_up:
        assert server.runner.init_cuda_graphs() == "captured"
    assert warm_up.select_launches > 0
    assert {step.counters["score_launches"] > 0 for step in server.serve()} == {not split}


def test_v4_takes_our_query_kernel_only_in_large_steps(serve, monkeypatch):
    monkeypatch.setattr("indexfuse.patches.sglang.v4.FEW_TOKENS", LONG - 1)
    assert [step.counters["prepare_launches"] for step in serve(V4Server).serve()] == [1, 0, 0, 0]


def test_v4_is_ours_whichever_top_k_backend_was_asked_for(serve):
    server = serve(V4Server)
    for backend in (DSATopKBackend.TORCH, DSATopKBackend.FLASHINFER):
        server.runner.attn_backend.dsa_topk_backend = backend
        server.step(ForwardMode.EXTEND, [range(LONG), range(4)])
    assert all(step.counters["score_launches"] for step in server.watched.finish())


def test_only_equal_table_rows_share_their_reads():
    assert first_equal_rows(ints([[1, 2], [1, 2], [1, 3], [1, 3], [1, 2]])).tolist() == [0, 0, 2, 2, 4]


def test_graph_drafts_share_a_table_row_and_ignore_padded_heads(serve):
    indexer = serve(QSAServer).indexer
    cache, q = torch.randn(8, 4, 1, 128).bfloat16(), torch.randn(4, 8, 128).bfloat16()
    table, lengths = torch.randperm(8).view(2, 4).repeat_interleave(2, dim=0).int(), ints([12, 13, 3, 3])
    groups = indexer.select_decode_tokens(q, cache, table, lengths, 16, None, None, True, rows_per_request=2)
    assert torch.equal(
        groups, select_reference.topk_paged(q[:, :4], torch.ones(4, 4), cache[:, :, 0], table, lengths, GROUPS)
    )


def test_split_qsa_decode_keeps_every_winner_among_crowded_scores(start, monkeypatch):
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", "1")
    start("qwen-qsa")
    scores = 1 + torch.arange(8192.0)[None] * 2**-20
    assert fast_topk.fast_topk(scores, ints([8192]), 512).tolist() == [[*range(7680, 8192)]]


@pytest.mark.parametrize(("model", "uses_atomics"), [("qwen-qsa", False), ("deepseek-v3.2", True)])
def test_only_qsa_models_give_up_the_atomic_mix(start, model, uses_atomics):
    start(model)
    rows = torch.zeros(2, 2048, dtype=torch.bfloat16).as_subclass(
        type("OnGPU", (torch.Tensor,), {"is_cuda": True})
    )
    assert hyperconnection.fused_hc_mix_supported(rows, rows, rows) == uses_atomics


def test_a_megakernel_runs_stock_and_keeps_the_fast_mix(start):
    start("qwen-qsa", enable_nvidia_megakernel=True)
    assert (outcome("qsa-indexer").state, outcome("qsa-steady-mix").state) == (State.FAILED, State.NOT_NEEDED)


def test_an_fp4_v4_cache_gets_the_selection_alone(start):
    start("deepseek-v4", enable_deepseek_v4_fp4_indexer=True)
    assert outcome("v4-indexer").detail == "selection alone: an FP4 index cache"


def only_pad_heads(qk, *_, q_heads_padded, out_dtype):
    """SGLang's query kernel needs CUDA."""
    q = qk.unflatten(1, (-1, 128))[:, :-1].to(out_dtype)
    return torch.nn.functional.pad(q, (0, 0, 0, (q_heads_padded or q.shape[1]) - q.shape[1]))


@pytest.mark.parametrize(
    "case", [Case(Scope.SELECT, 2, 1, 100), Case(Scope.SELECT, 1, 5, 100, is_prefill=True)]
)
def test_the_qsa_baseline_selects_what_we_do_and_insists_on_tilelang(monkeypatch, case):
    with pytest.raises(RuntimeError, match="needs TileLang"):
        qsa_baseline.Baseline()
    monkeypatch.setattr(mqa, "HAS_TILELANG", True)
    monkeypatch.setattr(
        qsa_baseline,
        "qsa_index_q_norm_rope_store",
        create_autospec(qsa_baseline.qsa_index_q_norm_rope_store, side_effect=only_pad_heads),
    )
    monkeypatch.setattr(inputs, "DEVICE", "cpu")
    monkeypatch.setattr(inputs, "ROTATED_LAYERS", 1)
    monkeypatch.setattr(cells, "time_sides", lambda *_: "checked")
    assert groups.measure(IndexerSpec.from_config(SMALL_QSA), case, qsa_baseline.Baseline(), 1e3) == "checked"
