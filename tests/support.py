"""Inputs that do not hide errors: shuffled pages, uneven scales, signed gates, poisoned spare bytes."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import torch

from indexfuse.kernels.common.counters import read_counters
from indexfuse.kernels.common.launch import target_of
from indexfuse.kernels.common.layout import PAGE_BYTES, PAGE_SIZE, pages_for
from indexfuse.kernels.front import reference

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TARGET = target_of(DEVICE)
ROOT = Path(__file__).parents[1]
# As FP8 it is NaN, and so are four of them as an fp32 scale.
POISON = 0xFF


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def poisoned_cache(pages):
    return torch.full((pages, PAGE_BYTES), POISON, dtype=torch.uint8, device=DEVICE)


def slots_of(pages, positions):
    return pages[positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE


def filled_cache(request_lengths, table_width=None):
    """A cache that holds random keys for each request, and its block table."""
    counts = [pages_for(length) for length in request_lengths]
    cache = poisoned_cache(sum(counts) + 2)
    table = ints([[-1] * (table_width or max([*counts, 1]))] * len(counts))
    owned = torch.randperm(len(cache))[: sum(counts)].split(counts)
    for request, (length, pages) in enumerate(zip(request_lengths, owned, strict=True)):
        table[request, : len(pages)] = pages
        if length:
            keys = randn(length, 128) * randn(length, 1).mul(0.3).exp()
            slots = slots_of(table[request], torch.arange(length, device=DEVICE))
            reference.write_cache(cache, slots, *reference.quantize(keys, pow2_scales=False))
    return cache, table


def queries(rows, heads):
    q_fp8, scales = reference.quantize(randn(rows, heads, 128), pow2_scales=False)
    return q_fp8, randn(rows, heads) * scales * (heads * 128) ** -0.5


def same_bytes(left, right):
    return torch.equal(left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8))


@contextlib.contextmanager
def counting():
    """Yields an object that has the device counters' increase as attributes afterwards."""
    before, counted = read_counters(), SimpleNamespace()
    yield counted
    vars(counted).update(read_counters().since(before)._asdict())


def captured(function):
    """Warm `function` up, capture it, and return the graph and the captured call's result."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def run_python(*arguments, check=True, **variables):
    """Run a fresh interpreter, for what is decided at import. A variable set to None is removed."""
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    command = [sys.executable, *(textwrap.dedent(str(argument)) for argument in arguments)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
