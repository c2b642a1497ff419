import contextlib

import pytest
import torch

from indexfuse.indexer.config import read_config
from indexfuse.indexer.sharding.shards import Shards
from indexfuse.tools.bench import command, projection, ranks, serving
from indexfuse.tools.bench.workloads import PREFILLS, SHORT_TURN
from indexfuse.tools.models import small as models


@pytest.fixture
def measure(monkeypatch):
    """Stock takes 3 µs a token. Ours takes 1, and moves 8000 bytes for each."""
    pairs = []

    @contextlib.contextmanager
    def started_pair(engine, launch, observer):
        pairs.append((read_config(launch.model)["num_attention_heads"], launch.engine_arguments, observer))
        moved = projection.moved_bytes(launch.model)

        def ours(case, number):
            moved[0] += 8000 * PREFILLS[case].new[0]
            return PREFILLS[case].new[0]

        yield lambda case, number: 3 * PREFILLS[case].new[0], ours

    monkeypatch.setattr(serving, "started_pair", started_pair)
    monkeypatch.setattr(models, "write_model", models.write_config)
    monkeypatch.setattr(serving, "mode_name", lambda launch: serving.FULL)

    def run(engine, model, gpus):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return list(ranks.measure(engine, models.find_config(model), {})), pairs

    return run


def test_one_gpu_projects_one_rank_of_eight_for_both_backends(measure):
    cells, pairs = measure("sglang", "glm-5", 1)
    assert [(case, each["attention"]) for case, each in cells] == [
        (case, backend) for backend in ("flashmla_sparse", "flashmla_kv") for case in PREFILLS
    ]
    assert {(each["projected"], each["bytes_a_token"], each["break_even_gb_s"]) for _, each in cells} == {
        (True, 8000, 4.0)
    }
    assert {(heads, arguments["tp_size"], observer) for heads, arguments, observer in pairs} == {
        (8, 1, projection.projection_patch)
    }
    assert "projected" in command._describe({"case": "any", **cells[0][1]})


def test_several_gpus_run_the_whole_model(measure):
    cells, pairs = measure("vllm", "deepseek-v3.2", 6)
    assert [(each["projected"], each["ranks"]) for _, each in cells] == [(False, 4)] * len(PREFILLS)
    assert pairs == [(128, {"tensor_parallel_size": 4}, serving.report_patch)]


@pytest.mark.parametrize(("gpus", "heads"), [(1, 8), (8, 64)])
def test_v4_has_a_ranks_heads_only_in_a_projection(measure, gpus, heads):
    assert [each for each, *_ in measure("vllm", "deepseek-v4", gpus)[1]] == [heads]


def test_no_projection_takes_credit_for_what_stock_vllm_splits(measure):
    assert [case for case, _ in measure("vllm", "glm-5", 1)[0]] == [SHORT_TURN]


def test_qsa_is_refused():
    with pytest.raises(ValueError, match="The suite ranks times DeepSeek"):
        command.choose_suites(["ranks"], ["qwen-qsa"])


def test_local_copies_fill_every_row_and_count_what_a_link_would_carry(tmp_path):
    moved = projection.moved_bytes(tmp_path, create=True)
    shards = Shards(projection.LocalRanks(tmp_path), (*range(0, 22, 3), 23))
    indices = torch.full((23, 4), -1, dtype=torch.int32)
    indices[21:] = torch.arange(8).view(2, 4)
    shards.gather(indices)
    assert (indices[:, 0].tolist(), moved[0]) == ([0, 4] * 10 + [0, 0, 4], 21 * 16)
    moved[0], seen = 0, []
    output = shards.attend(torch.ones(23, 2, 5), 3, lambda q, own: seen.append((q.shape, own)) or q[..., :3])
    assert torch.equal(output, torch.ones(23, 2, 3))
    assert (seen, moved[0]) == ([((2, 16, 5), slice(21, 23))], 4 * 2 * (7 * 2 * 5 + 21 * 3))
