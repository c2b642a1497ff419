"""vLLM's real metadata builder and scoring op, on gloo ranks."""
# ruff: noqa: F811

from types import SimpleNamespace

import pytest
import torch

from tests.patches.vllm.dsa.test_patch import run_scoring_op
from tests.patches.vllm.support import PAGES, build_metadata, outcome, start  # noqa: F401

# isort: split
from vllm.v1.attention.ops import shardq
from vllm.v1.worker.gpu_worker import Worker

from indexfuse.hooks.patcher import State
from indexfuse.indexer.sharding import links
from indexfuse.indexer.sharding.shards import shards_of
from indexfuse.patches.vllm import releases, row_shards
from tests.ranks import broadcast_shares, on_ranks, world
from tests.support import filled_cache, queries

MIXED = [range(199, 200), range(80, 93), range(3)]


@pytest.fixture
def worker(start, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_SHARD_ROWS", "always")
    monkeypatch.setattr(links, "TIMED_ROWS", 8)
    monkeypatch.setattr(row_shards, "group_size", lambda context: 2)
    monkeypatch.setattr(Worker, "determine_available_memory", lambda self: "bytes")
    return start()


def join(worker, monkeypatch):
    """vLLM's communicator needs CUDA."""
    group, model = world(), torch.nn.Module()
    nccl = SimpleNamespace(disabled=False, all_gatherv=broadcast_shares)
    group.device_communicator, model.indexer = SimpleNamespace(pynccl_comm=nccl), object()
    for module in (row_shards, shardq):
        monkeypatch.setattr(module, "get_tp_group", lambda: group)
    worker.get_model = lambda: model
    assert worker.determine_available_memory() == "bytes"


@pytest.mark.parametrize("size", [2, 4])
def test_only_prefill_rows_are_split_and_all_ranks_get_the_unsplit_indices(worker, monkeypatch, size):
    # vLLM then cuts each request into chunks of its own.
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "0" if size == 4 else "512")
    config, (cache, table) = worker.vllm_config, filled_cache([200, 93, 3], PAGES)
    steps = [(MIXED, 0), ([range(198, 200)], 0), ([range(198, 200), range(91, 93)], 1)]
    inputs = [queries(sum(map(len, spans)) + 2, 64) for spans, _ in steps]

    def select():
        for (spans, drafts), layer in zip(steps, inputs, strict=True):
            metadata = build_metadata(config, table[: len(spans)], spans, drafts)[0]
            yield run_scoring_op(config, metadata, *layer, cache), shards_of(metadata)

    expected = [picked for picked, _ in select()]

    def run(rank):
        join(worker, monkeypatch)
        picks, shards = zip(*select(), strict=True)
        assert all(map(torch.equal, picks, expected))
        return [each and (each.bounds[0], each.bounds[-1]) for each in shards]

    assert on_ranks(size, run) == [[(1, 17), (0, 2), None]] * size


def test_a_step_that_vllm_splits_is_left_to_it(worker, monkeypatch):
    config, (_, table) = worker.vllm_config, filled_cache([200, 93, 3], PAGES)

    def run(rank):
        join(worker, monkeypatch)
        ours = []
        for least in (4, 1024):
            config.attention_config.sparse_mla_shard_q_min_tokens = least
            ours.append(shards_of(build_metadata(config, table, MIXED, use_shardq=True)[0]) is not None)
        return ours

    assert on_ranks(2, run) == [[False, True]] * 2


def test_a_release_without_a_named_split_is_asked_for_its_rows(monkeypatch):
    monkeypatch.setattr(releases, "_NAMES_ITS_SPLIT", False)
    prefills = [SimpleNamespace(shardq_gather_indices=rows) for rows in (None, torch.zeros(2))]
    assert [*map(releases.splits_rows, prefills)] == [False, True]


def test_one_rank_needs_no_patch(start):
    start()
    assert outcome("row-shards").state is State.NOT_NEEDED
