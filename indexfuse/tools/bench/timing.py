"""Times calls inside CUDA graphs, or on the host's clock, in interleaved rounds."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
import triton

Calls = Sequence[Callable[[], object]]

ROUNDS = 15
# A graph lasts at least this long, so that its own launch does not count.
GRAPH_MICROSECONDS = 1500
MAX_REPEATS = 16


def _capture(calls: Calls, repeats: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in [*calls] * repeats:
            call()
    return graph


def _microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The first replay keeps the GPU busy while the host launches the timed one.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def median_microseconds(*sides: Calls) -> list[float]:
    """The time of one call, for each side. A side's calls take turns, so their inputs rotate."""
    graphs = []
    for calls in sides:
        calls[0]()
        graph = _capture(calls, 1)
        repeats = min(MAX_REPEATS, int(GRAPH_MICROSECONDS / _microseconds(graph)) + 1)
        graphs.append((_capture(calls, repeats) if repeats > 1 else graph, len(calls) * repeats))
    rounds = [[_microseconds(graph) / count for graph, count in graphs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def host_microseconds(*sides: Calls) -> list[float]:
    """How long one call keeps the host busy. A round is too short to fill the GPU's queue."""

    def one_round(calls: Calls) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - started) * 1e6 / len(calls)

    rounds = [[one_round(calls) for calls in sides] for _ in range(4 * ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that a call holds at once, without its result."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return int(peak)


def bytes_per_microsecond() -> float:
    """The memory's nominal bandwidth."""
    device = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    return float(2 * device["mem_clock_rate"] * device["mem_bus_width"] / 8 / 1000)
