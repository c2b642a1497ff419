"""Ranks that select different keys give wrong answers without an error, so they compare first."""

import collections
import datetime
import itertools
from typing import Any

import torch.distributed as dist

TIMEOUT_SECONDS = 300.0

_JOB_KEY = "indexfuse/job"

_rounds = itertools.count()
_agreed: list[str] = []


class DisagreementError(RuntimeError):
    """The ranks of one job would not run the same indexer."""


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def exchange(message: str, timeout_seconds: float = TIMEOUT_SECONDS) -> list[str]:
    """Every rank's message, in the order of the ranks.

    It goes through the job's key-value store. A collective would pair up with some other
    collective on a rank that lacks the plugin; this way, that rank is named instead.
    """
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return [message]
    job_store = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"indexfuse/{next(_rounds)}", job_store)  # type: ignore[attr-defined]
    ranks = [str(rank) for rank in range(dist.get_world_size())]
    timeout = datetime.timedelta(seconds=timeout_seconds)
    store.set(str(dist.get_rank()), message)
    try:
        store.wait(ranks, timeout)
    except RuntimeError as error:
        if silent := [rank for rank in ranks if not store.check([rank])]:
            raise DisagreementError(
                f"indexfuse: rank {', '.join(silent)} did not report within {timeout_seconds:g} s. "
                "Install and enable indexfuse on every node."
            ) from error

    messages = [store.get(rank).decode() for rank in ranks]
    # Rank 0 may hold the store, so it must not exit before the others have read it.
    store.set(f"read/{dist.get_rank()}", "")
    if dist.get_rank() == 0:
        store.wait([f"read/{rank}" for rank in ranks], timeout)
    return messages


def agree_across_ranks(summary: str, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
    """Raise on every rank unless all ranks pass the same summary."""
    ranks_by_summary = collections.defaultdict(list)
    for rank, view in enumerate(exchange(summary, timeout_seconds)):
        ranks_by_summary[view].append(str(rank))
    if len(ranks_by_summary) > 1:
        views = "; ".join(f"rank {', '.join(group)}: {view}" for view, group in ranks_by_summary.items())
        raise DisagreementError(f"indexfuse: the ranks disagree. {views}.")


def match_earlier_ranks(store: Any, summary: str) -> None:
    """For jobs that grow. The first rank's summary stays in the store, and a rank that differs raises."""
    first = store.compare_set(_JOB_KEY, "", summary).decode()
    if first != summary:
        raise DisagreementError(f"indexfuse: this rank has {summary}, but the job runs {first}.")
    _agreed[:] = [summary]


def hand_on(store: Any) -> None:
    """Leave this job's summary in a new store, for the ranks that will join through it."""
    for summary in _agreed:
        store.set(_JOB_KEY, summary)
