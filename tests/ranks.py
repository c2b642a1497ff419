"""Real ranks on gloo. They are forked, so each starts with what the test has built and imported."""

import datetime
import multiprocessing
import os
import tempfile
import traceback
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from indexfuse.indexer.sharding.ranks import Ranks

# A rank that takes another branch than the rest fails after this long, and does not hang the tests.
TIMEOUT = datetime.timedelta(seconds=120)


def world():
    """What both engines' `GroupCoordinator` has."""
    groups = dict.fromkeys(("device_group", "cpu_group"), dist.group.WORLD)
    return SimpleNamespace(rank_in_group=dist.get_rank(), world_size=dist.get_world_size(), **groups)


def broadcast_shares(rows, own, sizes):
    """As NCCL gathers unequal shares."""
    assert rows.is_contiguous()
    assert len(own) == sizes[dist.get_rank()]
    rows.split(sizes)[dist.get_rank()].copy_(own)
    for rank, share in enumerate(rows.split(sizes)):
        dist.broadcast(share, rank)


class GlooRanks(Ranks):
    gather = staticmethod(broadcast_shares)

    def can_gather(self):
        return True


def _run(function, rank, count, store, parent):
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        dist.init_process_group("gloo", f"file://{store}", TIMEOUT, world_size=count, rank=rank)
        result = function(rank)
        dist.barrier()
        parent.send((None, result))
    except BaseException:
        parent.send((traceback.format_exc(), None))


def on_ranks(count, function):
    """What `function(rank)` returns on each. It must hold no tensor."""
    if torch.cuda.is_available():
        pytest.skip("CUDA does not survive a fork")
    forks = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes, children = [], []
        for rank in range(count):
            ours, theirs = forks.Pipe()
            children.append(forks.Process(target=_run, args=(function, rank, count, f"{folder}/store", theirs)))
            children[-1].start()
            theirs.close()
            pipes.append(ours)
        errors, results = zip(*(each.recv() for each in pipes), strict=True)
        for child in children:
            child.join()
    assert not any(errors), "\n".join(filter(None, errors))
    return list(results)
