"""Compile the kernels for a GPU that is not there: `python -m tests.kernels.offline sm90`.

The real launchers run on CPU tensors, and every launch stops after compilation.
"""

import json
import sys
from dataclasses import replace

import torch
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
HIDDEN, LATENT = 2048, 512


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


def make_front(heads):
    from indexfuse.indexer.families.dsa_front import Front
    from indexfuse.kernels.common.layout import Encoding
    from indexfuse.kernels.front.project import Matrix

    weight = torch.zeros(heads * 128, LATENT, dtype=torch.bfloat16)
    fp8 = Matrix(weight.to(torch.float8_e4m3fn), torch.ones(heads, LATENT // 128))
    return Front(
        encoding=Encoding(hadamard=heads == 64, rope_interleaved=heads != 64, pow2_query_scales=heads != 64),
        key_gates=weight.new_zeros(128 + heads, HIDDEN),
        wq_b=lambda latent: weight.new_zeros(len(latent), len(weight)),
        query_matrix=Matrix(weight) if heads == 64 else fp8,
        norm_weight=torch.zeros(128),
        norm_bias=torch.zeros(128),
        cos_sin=torch.zeros(40, 64),
        settled_step=True,
    )


def zero_scores(q_fp8, keys_and_scales, *_):
    return torch.zeros(len(q_fp8), len(keys_and_scales[0]))


def warm_up(front, cache):
    from indexfuse.patches.common import warm_up

    warm_up.warm_up_front(front, LATENT, cache, key_only=True)
    warm_up.warm_up_selection(64, 2048, cache, rows_per_request=[1], to_slots=True, offsets=False)
    warm_up.warm_up_host_scorer(zero_scores, 2048, cache, to_slots=True)


def serve(front, cache, rows, table_width, misalign=0):
    """One step's launches, as decode and as prefill."""
    from indexfuse.kernels.select.gathered import topk_fastest

    def integers(*shape, dtype=torch.int32):
        return torch.zeros(misalign + torch.Size(shape).numel(), dtype=dtype)[misalign:].view(shape)

    hidden, latent = (front.key_gates.new_zeros(rows, size) for size in (HIDDEN, LATENT))
    positions, lengths = integers(rows, dtype=torch.int64), integers(rows)
    front.write_keys(hidden, positions, positions, cache)
    queries = front.prepare(hidden, latent, positions, positions, cache)
    for table, options in [
        (integers(rows, table_width), {"scratch_bytes": table_width * 256}),
        (integers(1, table_width), {"requests": lengths}),
    ]:
        topk_fastest(zero_scores, *queries, cache, table, lengths, 2048, slot_table=table, **options)


def serve_groups(dtype):
    from indexfuse import QSAIndexer, V4Indexer
    from indexfuse.kernels.common.layout import PAGE_BYTES
    from tests.indexer.grouped_support import SMALL_QSA, SMALL_V4

    zeros, hidden = torch.zeros(5, dtype=torch.int32), torch.zeros(5, 256, dtype=torch.bfloat16)
    for indexer, inputs, cache in [
        (V4Indexer.from_config(SMALL_V4), [hidden[:, :128]], torch.zeros(1, PAGE_BYTES, dtype=torch.uint8)),
        (QSAIndexer.from_config(SMALL_QSA), [], torch.zeros(1, 16, 128, dtype=dtype)),
    ]:
        step = {
            "positions": zeros,
            "requests": zeros,
            "state": indexer.new_state(1),
            "block_table": zeros[None],
        }
        indexer(hidden, *inputs, cache=cache, **step)


def warm_up_and_serve_qsa(compiled):
    """How many variants the steps compiled that the warm-up had not."""
    from indexfuse.patches.common.qsa import topk_groups, warm_up_groups

    cache = torch.zeros(3, 196, 1, 128, dtype=torch.bfloat16)
    warm_up_groups(4, 512, cache, [1, 4])
    warm = len(compiled)
    for rows, options in [(1, {}), (68, {"rows_per_request": 4}), (33, {"requests": torch.zeros(33).int()})]:
        table = torch.zeros(rows, 400, dtype=torch.int32)
        q = torch.zeros(rows, 8, 128, dtype=cache.dtype)[:, :4]
        topk_groups(q, cache, table, table[:, 0], 512, scratch_bytes=16 << 20, **options)
    return len(compiled) - warm


def warm_up_and_serve(compiled, front, cache):
    """How many variants the steps compiled that the warm-up had not."""
    warm_up(front, cache)
    warm = len(compiled)
    for shape in [(1, 1, 0), (16, 16, 1), (17, 17, 3), (100, 40, 0), (264, 512, 2), (257, 4096, 2)]:
        serve(front, cache, *shape)
    return len(compiled) - warm


def main(target):
    compiled = compile_instead_of_launching(target)
    from indexfuse.kernels.attention.sparse import sparse_attention
    from indexfuse.kernels.common.layout import PAGE_BYTES
    from indexfuse.kernels.front.project_keys import project_keys
    from indexfuse.kernels.select.mapping import to_slots
    from indexfuse.kernels.select.matrix import select_topk

    front, cache = make_front(64), torch.zeros(5, PAGE_BYTES, dtype=torch.uint8)
    late = 0
    # Engines are patched on sm90 alone. Elsewhere one variant of each kernel is enough.
    if target == "sm90":
        late += warm_up_and_serve(compiled, front, cache)
        late += warm_up_and_serve_qsa(compiled)
        late += warm_up_and_serve(compiled, replace(front, query_matrix=None, linear=project_keys), cache)
    serve(make_front(32) if target == "sm90" else front, cache, 5, 40)
    serve(front, cache, 264, 512)
    serve_groups(torch.bfloat16)
    serve_groups(torch.float8_e4m3fn)
    select_topk(torch.zeros(5, 40), torch.zeros(5, dtype=torch.int32), 5)
    to_slots(*torch.zeros(2, 5, 5, dtype=torch.int32))
    latent, rope = torch.zeros(2, 64, 576, dtype=torch.bfloat16).tensor_split([512], dim=2)
    caches = [latent.new_zeros(4, 64, 576), torch.zeros(4, 64, 656, dtype=torch.uint8)]
    # On Hopper, only this format takes the portable kernel.
    for keys in caches + [caches[0].to(torch.float8_e4m3fn)] * (target == "sm90"):
        sparse_attention(latent, rope, keys, torch.zeros(2, 2048, dtype=torch.int32), 0.1)
    shared = [
        (binary.name, binary.metadata.shared, "cells[" in binary.asm.get("ptx", ""))
        for binary in compiled.values()
    ]
    print(json.dumps({"shared": shared, "compiled_after_warm_up": late}))


if __name__ == "__main__":
    main(sys.argv[1])
