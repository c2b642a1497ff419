import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from indexfuse.hooks.agreement import agree_across_ranks
from tests.support import run_python

# One job plays every round, which also shows that a round sees nothing of the one before.
RANK = """
    import datetime, json, sys
    import torch.distributed as dist
    from indexfuse.hooks.agreement import DisagreementError
    from indexfuse.hooks.agreement import agree_across_ranks

    def verdict(*arguments):
        try:
            return agree_across_ranks(*arguments)
        except DisagreementError as error:
            return str(error)

    rank, port = map(int, sys.argv[1:])
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, world_size=2, rank=rank)
    verdicts = {"agree": verdict("fused", 60), "disagree": verdict(["fused", "split"][rank], 60)}
    if rank == 0:
        verdicts["silent"] = verdict("fused", 1)
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(verdicts))
"""


@pytest.fixture(scope="module")
def verdicts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda rank: run_python("-c", RANK, rank, port, GLOO_SOCKET_IFNAME="lo"), range(2))
    return [json.loads(result.stdout.splitlines()[-1]) for result in results]


def test_ranks_that_agree_go_on(verdicts):
    assert [rank["agree"] for rank in verdicts] == [None, None]


def test_ranks_that_disagree_all_stop_and_show_both_views(verdicts):
    expected = "indexfuse: the ranks disagree. rank 0: fused; rank 1: split."
    assert [rank["disagree"] for rank in verdicts] == [expected, expected]


def test_a_silent_rank_is_named(verdicts):
    assert "rank 1 did not report within 1 s" in verdicts[0]["silent"]


def test_a_process_without_a_job_has_nobody_to_ask():
    assert agree_across_ranks("fused", timeout_seconds=0) is None
