"""Only the PTX shows a missing fence: the interpreter runs no Gluon, and a GPU usually hides it."""

import json
import re

import pytest
import torch

from indexfuse.kernels.common.launch import KNOWN_TRITON
from tests.kernels.offline import TARGETS, compile_instead_of_launching
from tests.support import run_python

LETTERS = {
    "cp.async.wait_group": "W",
    "bar.sync": "B",
    "barrier.sync": "B",
    "fence.proxy.async": "F",
    "wgmma.mma_async": "M",
    "mbarrier.arrive": "S",
}


def compile_hopper_kernels():
    launched = compile_instead_of_launching("sm90")
    from indexfuse.kernels.attention.sparse import attend
    from indexfuse.kernels.common.launch import Target
    from indexfuse.kernels.common.rows import Rows
    from indexfuse.kernels.score.operands import Operands
    from indexfuse.kernels.score.scorer import Scorer

    target, zeros = Target(90, 132), torch.zeros(4, dtype=torch.int32)
    q_fp8, cache = torch.zeros(4, 64, 128).to(torch.float8_e4m3fn), torch.zeros(1, 8448, dtype=torch.uint8)
    operands = Operands(q_fp8, torch.zeros(4, 64), cache)
    rows = Rows(zeros[None], zeros, zeros)
    score = Scorer(rows, operands, target).into_rows(slice(0, 4), 64, 0, 64)
    score(operands.tensors(rows, scores=torch.zeros(1024), row_starts=zeros))
    plain, scaled = torch.zeros(1, 64, 576, dtype=torch.bfloat16), torch.zeros(1, 32, 656, dtype=torch.uint8)
    # Asynchronous copies could not read these in place.
    odd_stride, odd_start = plain.new_zeros(1, 64, 584)[..., :576], plain.new_zeros(1, 32, 592)[..., 4:580]
    for q, keys, width in [(odd_stride, plain, 2048), (odd_start, scaled, 8195)]:
        attend(q[..., :512], q[..., 512:], keys, zeros.new_zeros(1, width), 1.0, target, in_parts=False)
    return launched


@pytest.mark.skipif(not KNOWN_TRITON, reason="the Triton kernels run instead")
def test_on_sm90_a_barrier_and_a_fence_stand_between_each_copy_and_the_mma_that_reads_it():
    kernels = json.loads(run_python("-m", __name__, TRITON_INTERPRET=None).stdout)
    assert [name for name, *_ in kernels] == ["_score_bundles_kernel", *["_hopper_attention_kernel"] * 2]
    for name, shared, instructions in kernels:
        # A warp that only copies hands its pages on with a signal.
        gaps = re.findall("W([BF]*)[MS]", instructions)
        assert gaps, name
        assert all(set(gap) == {"B", "F"} for gap in gaps), (name, gaps)
        assert shared <= TARGETS["sm90"][1]


def outline(ptx):
    return "".join(LETTERS[found] for found in re.findall("|".join(map(re.escape, LETTERS)), ptx))


if __name__ == "__main__":
    binaries = compile_hopper_kernels()
    print(json.dumps([(each.name, each.metadata.shared, outline(each.asm["ptx"])) for each in binaries]))
