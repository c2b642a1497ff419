"""SGLang's real indexer, attention method and process group, on gloo ranks."""
# ruff: noqa: F811

import functools
from types import SimpleNamespace

import pytest
import torch

from tests.patches.sglang.dsa.test_invariant import MODE, kernels
from tests.patches.sglang.support import Server, outcome, start  # noqa: F401
from tests.patches.sglang.test_grouped import LONG, V4Backend, V4Server, stand_in_for_v4_queries
from tests.patches.support import Watched

# isort: split
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner

from indexfuse.hooks.patcher import State
from indexfuse.indexer.sharding import links
from indexfuse.indexer.sharding.shards import GATHERS, SHARED_ATTENTIONS, exchanges, shards_of
from indexfuse.patches.sglang import row_shards
from tests.ranks import on_ranks

HEADS, TOP_K = 8, 8
PROMPTS = [range(TOP_K + 9), range(3)]


@pytest.fixture
def parallel(start, monkeypatch):
    """Starts a worker that shares every step. Its group is made by `join`, on each rank."""
    monkeypatch.setenv("INDEXFUSE_SHARD_ROWS", "always")
    monkeypatch.setattr(links, "TIMED_ROWS", 8)
    monkeypatch.setattr(row_shards, "group_size", lambda context: 2)
    for name in ("alloc_memory_pool", "init_cuda_graphs"):
        monkeypatch.setattr(ModelRunner, name, lambda self: getattr(self, "meanwhile", lambda: None)())
    # The real ones need CUDA. `Server` has filled the metadata.
    monkeypatch.setattr(DeepseekSparseAttnBackend, "init_forward_metadata", lambda self, forward_batch: None)
    monkeypatch.setattr(DeepseekV4AttnBackend, "init_forward_metadata", lambda self, forward_batch: None)
    return functools.partial(start, config={"index_topk": TOP_K})


def join(runner, monkeypatch, size, **others):
    group = parallel_state.init_model_parallel_group(
        [list(range(size))], 0, "gloo", use_pynccl=False, use_custom_allreduce=False, group_name="attention_tp"
    )
    monkeypatch.setattr(parallel_state, "_is_cpu", True)
    facts = SimpleNamespace(**{"attn_tp_group": group, "attn_tp_size": size, "pp_size": 1, **others})
    monkeypatch.setattr(row_shards, "get_parallel", lambda: facts)
    runner.model_config.num_attention_heads = HEADS * size
    runner.model = torch.nn.Module()
    runner.model.indexer = object()
    runner.alloc_memory_pool()


def sparse_kernel(q, kv, indices, topk_length, **_):
    """For FlashMLA, which needs CUDA. Exact, and different for each row's indices and each head."""
    assert q.shape[1] == 64
    assert topk_length is None or torch.equal(topk_length, (indices >= 0).sum(dim=(1, 2)).int())
    digest = indices.clamp(min=0).sum(dim=2, keepdim=True) % 251
    return (q[..., :512] + digest) * (indices >= 0).any(dim=2, keepdim=True), None, None


class DSAServer(Server):
    def __init__(self, runner, folder, method, backend):
        super().__init__(runner, folder, method)
        vars(self.backend).update(
            use_mha=False,
            dsa_prefill_impl=backend,
            sparse_prefill_small_heads=False,
            flashmla_sparse_head_padding=64,
            dsa_index_topk=TOP_K,
            _call_flash_mla_sparse_fwd=sparse_kernel,
        )

    @torch.no_grad()
    def forward(self, mode, spans, rank, padding=0, spec_info=None):
        """A layer's indices, and its attention's output."""
        (batch, positions), same = (
            self.batch(mode, spans, padding),
            torch.Generator().manual_seed(len(spans[0])),
        )
        batch.spec_info = spec_info
        self.backend.init_forward_metadata(batch)
        x, q_lora = (torch.randn(len(positions), size, generator=same).bfloat16() for size in (256, 128))
        with forward_context(ForwardContext(attn_backend=self.backend)):
            indices = self.indexer.forward_cuda(x, q_lora, positions, batch, 0)
        indices = self.backend._pad_topk_indices(indices, len(positions))
        q = torch.randn(len(positions), HEADS, 576, generator=torch.Generator().manual_seed(rank))
        lengths = self.backend.forward_metadata.dsa_seqlens_expanded.clamp(max=TOP_K)
        return indices, self.backend._forward_flashmla_sparse(q, None, 512, indices, 1.0, lengths)


@pytest.mark.parametrize(
    ("size", "method", "backend", "pp_size"),
    [(4, "ragged", "flashmla_sparse", 1), (2, None, "flashmla_sparse", 2), (2, "paged", "flashmla_kv", 1)],
)
@pytest.mark.slow
def test_a_split_changes_no_byte_of_any_kind_of_step(
    parallel, tmp_path, monkeypatch, size, method, backend, pp_size
):
    server = DSAServer(parallel("glm-5", dsa_prefill_backend=backend), tmp_path, method, backend)
    assert (outcome("row-shards").state, outcome("row-shards").detail) == (State.APPLIED, "always")
    long, seeded = PROMPTS[0].stop, SimpleNamespace(dsa_seed_topk_capture=torch.zeros(1))
    steps = [
        {"mode": ForwardMode.EXTEND, "spans": [range(6), range(5)]},
        {"mode": ForwardMode.EXTEND, "spans": [range(6, long), range(5, 8)], "padding": 3},
        {"mode": ForwardMode.EXTEND, "spans": [range(long, long + 1), range(8, 9)], "spec_info": seeded},
        {"mode": ForwardMode.DECODE, "spans": [range(long + 1, long + 2), range(9, 10)]},
    ]
    # Until the exchanges have been timed, no step is split.
    unsplit = [[server.forward(**step, rank=rank) for step in steps] for rank in range(size)]
    assert shards_of(server.backend.forward_metadata) is None

    def run(rank):
        join(server.runner, monkeypatch, size, pp_size=pp_size)
        counts = []
        for step, (indices, output) in zip(steps, unsplit[rank], strict=True):
            before = exchanges.copy()
            split_indices, split_output = server.forward(**step, rank=rank)
            counts.append(tuple(exchanges[name] - before[name] for name in (GATHERS, SHARED_ATTENTIONS)))
            shards = shards_of(server.backend.forward_metadata)
            known = shards.own if shards and not shards.gathers else slice(None)
            assert torch.equal(split_indices[known], indices[known])
            assert torch.equal(split_output, output)
        return counts

    attends = int(backend == "flashmla_sparse")
    plain = (int(pp_size > 1 or not attends), attends)
    assert on_ranks(size, run) == [[plain, plain, (1, attends), (0, 0)]] * size


def test_the_deterministic_mode_splits_its_own_attention(parallel, tmp_path, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_ASSUME_INVARIANT", "1")
    runner = parallel("glm-5", **MODE, **kernels("flashmla_kv", "flashmla_kv"))
    server, latents = DSAServer(runner, tmp_path, "paged", "fa3"), torch.randn(99, 1, 576).bfloat16()
    slots = torch.randint(99, (5, TOP_K), dtype=torch.int32)
    queries = torch.randn(2, 5, HEADS, 576).bfloat16()

    def attended(rank):
        server.backend.init_forward_metadata(server.batch(ForwardMode.EXTEND, [range(3), range(2)])[0])
        q_nope, q_rope = queries[rank].tensor_split([512], dim=2)
        return server.backend._forward_fa3(q_rope, latents, 512, q_nope, slots, *[None] * 4, 0.05, 0.0, 1)

    unsplit = [attended(rank) for rank in range(2)]

    def run(rank):
        join(server.runner, monkeypatch, 2)
        before = exchanges[SHARED_ATTENTIONS]
        return torch.equal(attended(rank), unsplit[rank]), exchanges[SHARED_ATTENTIONS] - before

    assert on_ranks(2, run) == [(True, 1)] * 2


def test_dense_steps_and_those_of_a_capture_are_not_split(parallel, tmp_path, monkeypatch):
    server = DSAServer(
        parallel("glm-5", dsa_prefill_backend="flashmla_sparse"), tmp_path, "paged", "flashmla_sparse"
    )

    def is_split():
        server.backend.init_forward_metadata(server.batch(ForwardMode.EXTEND, PROMPTS)[0])
        return shards_of(server.backend.forward_metadata) is not None

    def run(rank):
        join(server.runner, monkeypatch, 2)
        server.runner.meanwhile = is_split
        in_capture, sparse = server.runner.init_cuda_graphs(), is_split()
        server.backend.use_mha = True
        return in_capture, sparse, is_split()

    assert on_ranks(2, run) == [(False, True, False)] * 2


@pytest.mark.slow
def test_verify_checks_all_rows_of_a_rank_that_kept_only_its_own(parallel, tmp_path, monkeypatch):
    server = DSAServer(
        parallel("glm-5", dsa_prefill_backend="flashmla_sparse"), tmp_path, "ragged", "flashmla_sparse"
    )
    watched, make_batch = Watched(tmp_path), server.batch

    def planned_batch(*arguments):
        batch, positions = make_batch(*arguments)
        server.backend.init_forward_metadata(batch)
        return batch, positions

    def run(rank):
        join(server.runner, monkeypatch, 2)
        server.batch = planned_batch
        monkeypatch.setattr("tests.patches.sglang.support.TOP_K", TOP_K)
        server.step(watched.inspector, ForwardMode.EXTEND, PROMPTS)
        return shards_of(server.backend.forward_metadata).gathers

    assert on_ranks(2, run) == [False, False]
    first, second = (step.layers[0] for step in watched.finish())
    assert first.rows
    assert first.selections == second.selections != ""


def test_v4_gathers_into_stocks_layout(parallel, tmp_path, monkeypatch, request):
    stand_in_for_v4_queries(monkeypatch)
    server = V4Server(parallel("deepseek-v4"), tmp_path, monkeypatch, request)
    fill = V4Backend.init_forward_metadata

    def fill_then_plan(backend, batch):
        fill(backend, batch)
        DeepseekV4AttnBackend.init_forward_metadata(backend, batch)

    def run(rank):
        join(server.runner, monkeypatch, 2)
        monkeypatch.setattr(V4Backend, "init_forward_metadata", fill_then_plan)
        server.step(ForwardMode.EXTEND, [range(LONG)])
        server.step(ForwardMode.EXTEND, [range(LONG, LONG + 3), range(5)])
        server.step(ForwardMode.DECODE, [range(LONG + 3, LONG + 4), range(5, 6)])

    on_ranks(2, run)
    steps = server.watched.finish()
    assert [step.counters[GATHERS] for step in steps] == [1, 1, 1, 1, 0, 0]
    assert len({(step.number, step.layers[0].selections) for step in steps}) == 3


@pytest.mark.parametrize(
    ("setting", "arguments", "reason"),
    [
        ("never", {}, "INDEXFUSE_SHARD_ROWS is never"),
        ("auto", {"enable_two_batch_overlap": True}, "two overlapping batches"),
        ("auto", {"elastic_ep_backend": "mooncake"}, "a rank that recovers"),
        ("auto", {"enable_hisparse": True}, "only where we score"),
    ],
)
def test_it_stays_out(parallel, monkeypatch, setting, arguments, reason):
    monkeypatch.setenv("INDEXFUSE_SHARD_ROWS", setting)
    parallel("glm-5", **arguments)
    assert outcome("row-shards").state is State.NOT_NEEDED
    assert reason in outcome("row-shards").detail
