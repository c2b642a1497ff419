"""Compile the kernels for a GPU that is not there: `python -m tests.kernels.offline sm90`.

The real launchers run on CPU tensors, and every launch stops after compilation.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from indexfuse.kernels import launch

# Each target, and the shared memory that one program may use there.
TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), 166912),
    "sm89": (GPUTarget("cuda", 89, 32), 101376),
    "sm90": (GPUTarget("cuda", 90, 32), 232448),
    "sm100": (GPUTarget("cuda", 100, 32), 232448),
    "sm120": (GPUTarget("cuda", 120, 32), 101376),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65536),
}


class CompileOnlyDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(name):
    """Returns a dict that gains an entry for each variant compiled from now on."""
    target, compiled = TARGETS[name][0], {}
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    launch.has_kernels = lambda device: True
    launch.target_of = lambda device: launch.Target(target.arch if target.backend == "cuda" else 0, 132)
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        binary = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[binary.hash] = binary

    JITFunction.run = compile_only
    return compiled


def call_every_kernel(heads, rows=5, table_width=40, misalign=0):
    from indexfuse.kernels.layout import PAGE_BYTES, Encoding
    from indexfuse.kernels.prepare import prepare, prepare_keys, prepare_splits
    from indexfuse.kernels.project import Matrix, can_project, project
    from indexfuse.kernels.select import select_topk
    from indexfuse.kernels.topk import topk_paged

    def integers(*shape, dtype=torch.int32):
        return torch.zeros(misalign + torch.Size(shape).numel(), dtype=dtype)[misalign:].view(shape)

    encoding = Encoding(hadamard=heads == 64, rope_interleaved=heads != 64, pow2_query_scales=heads != 64)
    cache = torch.zeros(rows, PAGE_BYTES, dtype=torch.uint8)
    key, gates = torch.zeros(rows, 128 + heads).split([128, heads], dim=1)
    arguments = {
        "norm_weight": torch.zeros(128),
        "norm_bias": torch.zeros(128),
        "cos_sin": torch.zeros(table_width, 64),
        "positions": integers(rows, dtype=torch.int64),
        "slots": integers(rows, dtype=torch.int64),
        "cache": cache,
    }
    query = prepare(encoding, torch.zeros(rows, heads, 128, dtype=torch.bfloat16), key, gates, **arguments)
    prepare_keys(encoding, key, **arguments)
    hidden, latent = torch.zeros(min(rows, 16), 2048 + 512, dtype=torch.bfloat16).split([2048, 512], dim=1)
    key_gates = hidden.new_zeros(128 + heads, 2048)
    matrix = Matrix(hidden.new_zeros(heads * 128, 512))
    if heads != 64:
        matrix = Matrix(matrix.weight.to(torch.float8_e4m3fn), torch.ones(heads, 4))
    if can_project(hidden, latent, key_gates, matrix):
        live = {name: arguments[name][: len(hidden)] for name in ("positions", "slots")}
        prepare_splits(encoding, *project(hidden, latent, key_gates, matrix), **{**arguments, **live})
    table, lengths = integers(rows, table_width), integers(rows)
    topk_paged(*query, cache, table, lengths, 2048, slot_table=table, scratch_bytes=table_width * 256)
    topk_paged(*query, cache, table, lengths, 2048, requests=lengths, offsets=lengths)
    select_topk(torch.zeros(rows, table_width), lengths, rows, starts=lengths)


if __name__ == "__main__":
    compiled = compile_instead_of_launching(sys.argv[1])
    call_every_kernel(64)
    warm = len(compiled)
    for rows, table_width, misalign in [(1, 1, 0), (16, 16, 1), (17, 17, 3), (257, 4096, 2)]:
        call_every_kernel(64, rows, table_width, misalign)
    late = len(compiled) - warm
    call_every_kernel(32)
    shared = [
        (binary.name, binary.metadata.shared, "cells[" in binary.asm.get("ptx", ""))
        for binary in compiled.values()
    ]
    print(json.dumps({"shared": shared, "compiled_after_warm_up": late}))
