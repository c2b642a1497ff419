"""Compile the kernels for a GPU that is not there: `python -m tests.kernels.offline sm90`.

The real launchers run on CPU tensors, and every launch stops after compilation.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from indexfuse.kernels.common import launch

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
    """Returns a list that gains the binary of each launch from now on."""
    target, launched = TARGETS[name][0], []
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    # Line numbers only serve a debugger, and take time to compile.
    triton.knobs.compilation.disable_line_info = True
    launch.has_kernels = lambda device: True
    launch.target_of = lambda device: launch.Target(target.arch if target.backend == "cuda" else 0, 132)
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        launched.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    JITFunction.run = compile_only
    return launched


def main(name):
    launched = compile_instead_of_launching(name)
    # Only now: our modules import what that call has replaced.
    from tests.kernels import offline_workers

    late, served = set(), set()
    for worker in offline_workers.workers(is_rocm=TARGETS[name][0].backend == "hip"):
        start = len(launched)
        worker.warm_up()
        warm, start = {binary.hash for binary in launched[start:]}, len(launched)
        worker.serve()
        served |= {binary.name for binary in launched[start:]}
        late |= {f"{binary.name} ({worker.mode})" for binary in launched[start:] if binary.hash not in warm}
    offline_workers.call_the_rest()
    shared = {
        (binary.name, binary.metadata.shared, "cells[" in binary.asm.get("ptx", "")) for binary in launched
    }
    print(json.dumps({"shared": [*shared], "served": [*served], "compiled_after_warm_up": [*late]}))


if __name__ == "__main__":
    main(sys.argv[1])
