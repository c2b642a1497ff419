"""Counts kept on the device: proof that the kernels ran, and the faults that they stepped around.

Kernels update them without a sync, so they also count inside a replayed CUDA graph.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Counters(NamedTuple):
    project_launches: int = 0
    prepare_launches: int = 0
    score_launches: int = 0
    select_launches: int = 0
    overflow_rows: int = 0
    nan_rows: int = 0
    bad_pages: int = 0
    bad_slots: int = 0
    bad_positions: int = 0
    attention_launches: int = 0
    redone_rows: int = 0

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def _index(name: str) -> tl.constexpr:
    return tl.constexpr(Counters._fields.index(name))


PROJECT_LAUNCHES = _index("project_launches")
PREPARE_LAUNCHES = _index("prepare_launches")
SCORE_LAUNCHES = _index("score_launches")
SELECT_LAUNCHES = _index("select_launches")
OVERFLOW_ROWS = _index("overflow_rows")
NAN_ROWS = _index("nan_rows")
BAD_PAGES = _index("bad_pages")
BAD_SLOTS = _index("bad_slots")
BAD_POSITIONS = _index("bad_positions")
ATTENTION_LAUNCHES = _index("attention_launches")
REDONE_ROWS = _index("redone_rows")

_storage: dict[torch.device, torch.Tensor] = {}


def counter_storage(device: torch.device) -> torch.Tensor:
    if device not in _storage:
        # Allocated inside a capture, the counters would belong to that graph's memory pool.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("Call indexfuse's kernels once before you capture them in a graph.")
        with torch.inference_mode(False):
            _storage[device] = torch.zeros(len(Counters._fields), dtype=torch.int64, device=device)
    return _storage[device]


def count_in_torch(which: tl.constexpr, faults: torch.Tensor) -> None:
    """The references' `count_each`."""
    counter_storage(faults.device)[which.value].add_(faults.sum())


def read_counters() -> Counters:
    """This process's totals over all devices. It waits for the devices, so keep it off hot paths."""
    per_device = [storage.tolist() for storage in _storage.values()]
    return Counters(*map(sum, zip(*per_device, strict=True)))


class CounterReader:
    """Reads a worker's counters without waiting: `request` starts a copy, and `collect` returns it later."""

    def __init__(self) -> None:
        on_gpu = torch.cuda.is_available()
        self._copy = torch.zeros(len(Counters._fields), dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._done = torch.cuda.Event() if on_gpu else None
        self.is_pending = False

    def request(self) -> None:
        storage = next(iter(_storage.values()), None)
        if storage is None or (storage.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        self._copy.copy_(storage, non_blocking=True)
        if self._done is not None:
            self._done.record()
        self.is_pending = True

    def collect(self) -> Counters | None:
        if not self.is_pending:
            return None
        # Even a query would break a capture.
        if self._done is not None and (torch.cuda.is_current_stream_capturing() or not self._done.query()):
            return None
        self.is_pending = False
        return Counters(*self._copy.tolist())


@triton.jit
def count(counters, WHICH: tl.constexpr, amount):
    amount = amount.to(tl.int64)
    tl.atomic_add(counters + WHICH, amount, mask=amount > 0, sem="relaxed")


@triton.jit
def count_each(counters, WHICH: tl.constexpr, faults):
    tl.atomic_add(counters + WHICH + tl.zeros(faults.shape, tl.int32), 1, mask=faults, sem="relaxed")


@triton.jit
def count_launch(counters, WHICH: tl.constexpr):
    count(counters, WHICH, tl.program_id(0) == 0)
