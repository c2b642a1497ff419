"""What the exchanges cost on this worker's own group. Times are whole picoseconds, alike on all ranks."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from indexfuse.indexer.sharding.ranks import Ranks
from indexfuse.indexer.sharding.shards import Shards
from indexfuse.kernels.common.layout import LATENT_DIM, LATENT_ROPE_DIM

MICROSECOND = 10**6
TIMED_ROWS = 2048
# The first calls connect the ranks, and make NCCL's buffers.
WARM_CALLS, TIMED_CALLS = 2, 5


class Link(NamedTuple):
    """One layer's exchange: how long it keeps the host, and the GPU at least and for each row."""

    host: int
    latency: int
    each_row: int


def _picoseconds(exchange: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """Until the call returns, and until its work is done. A busy start-up is not a slow link, so at best."""
    times = []
    for _ in range(WARM_CALLS + TIMED_CALLS):
        started = time.perf_counter_ns()
        exchange()
        returned = time.perf_counter_ns()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((returned - started, time.perf_counter_ns() - started))
    host, whole = (1000 * min(each) for each in zip(*times[WARM_CALLS:], strict=True))
    return host, whole


def _measure(ranks: Ranks, values: torch.Tensor, exchange: Callable[[Shards, torch.Tensor], object]) -> Link:
    def timed(rows: int) -> tuple[int, int]:
        shards = Shards(ranks, tuple(rows * rank // ranks.size for rank in range(ranks.size + 1)))
        return _picoseconds(lambda: exchange(shards, values[:rows]), values.device)

    # One more than a row each, because engines have other routes for equal shares.
    host, latency, _, most = ranks.largest([*timed(ranks.size + 1), *timed(len(values))])
    return Link(host, latency, max(most - latency, 0) // len(values))


def measure_gather(ranks: Ranks, k: int, device: torch.device) -> Link:
    return _measure(ranks, torch.zeros(TIMED_ROWS + 1, k, dtype=torch.int32, device=device), Shards.gather)


def measure_attention(ranks: Ranks, heads: int, device: torch.device) -> Link:
    """Both all-to-alls, with the copies around them."""
    q = torch.zeros(TIMED_ROWS + 1, heads, LATENT_DIM + LATENT_ROPE_DIM, dtype=torch.bfloat16, device=device)
    return _measure(
        ranks, q, lambda shards, rows: shards.attend(rows, LATENT_DIM, lambda own, _: own[..., :LATENT_DIM])
    )
