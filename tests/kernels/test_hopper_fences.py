"""Only compiled code shows a missing fence: the interpreter runs no Gluon, and a GPU usually hides it."""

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
    "wgmma.wait_group.sync.aligned 0": "D",
    "mbarrier.arrive": "S",
}
GATED_HEADS = (32, 64)


def compile_hopper_kernels():
    launched = compile_instead_of_launching("sm90")
    from indexfuse.kernels.attention.sparse import attend
    from indexfuse.kernels.common.launch import Target
    from indexfuse.kernels.common.rows import Rows
    from indexfuse.kernels.score.operands import Operands
    from indexfuse.kernels.score.scorer import Scorer

    target, zeros = Target(90, 132), torch.zeros(4, dtype=torch.int32)
    rows, cache = Rows(zeros[None], zeros, zeros), torch.zeros(1, 8448, dtype=torch.uint8)
    for heads in GATED_HEADS:
        operands = Operands(torch.zeros(4, heads, 128).to(torch.float8_e4m3fn), torch.zeros(4, heads), cache)
        scorer = Scorer(rows, operands, target)
        tensors = operands.tensors(rows, scores=torch.zeros(1 << 16), row_starts=zeros)
        scorer.through_gates(slice(0, 4), 16384, 64)(tensors)
    scorer.into_rows(slice(0, 4), 64, 0, 64)(tensors)
    plain, scaled = torch.zeros(1, 64, 576, dtype=torch.bfloat16), torch.zeros(1, 32, 656, dtype=torch.uint8)
    # Asynchronous copies could not read these in place.
    odd_stride, odd_start = plain.new_zeros(1, 64, 584)[..., :576], plain.new_zeros(1, 32, 592)[..., 4:580]
    for q, keys, width in [(odd_stride, plain, 2048), (odd_start, scaled, 8195)]:
        attend(q[..., :512], q[..., 512:], keys, zeros.new_zeros(1, width), 1.0, target, in_parts=False)
    return launched


@pytest.fixture(scope="module")
def kernels():
    if not KNOWN_TRITON:
        pytest.skip("the Triton kernels run instead")
    found = json.loads(run_python("-m", __name__, TRITON_INTERPRET=None).stdout)
    assert [each["name"] for each in found] == ["_score_bundles_kernel"] * 3 + ["_hopper_attention_kernel"] * 2
    return found


def test_on_sm90_a_barrier_and_a_fence_stand_between_each_copy_and_the_mma_that_reads_it(kernels):
    for each in kernels:
        # A warp that only copies hands its pages on with a signal.
        gaps = re.findall("W([BF]*)[MS]", each["outline"].replace("D", ""))
        assert gaps, each
        assert all(set(gap) == {"B", "F"} for gap in gaps), each
        assert each["shared"] <= TARGETS["sm90"][1]


def test_on_sm90_the_scorer_gives_a_page_back_only_once_its_mmas_are_done(kernels):
    for each in kernels[:3]:
        gaps = re.findall("M([^MS]*)S", each["outline"])
        assert gaps, each
        assert all("D" in gap for gap in gaps), each


def test_on_sm90_two_survivors_that_share_an_atomic_belong_to_one_row(kernels):
    for each in kernels[: len(GATED_HEADS)]:
        assert each["paired_counts"], each
        assert all(first == second for first, second in each["paired_counts"]), each


def paired_counts(llir):
    """The two addresses that each paired claim is given. It uses only the first."""
    return re.findall(r"atom\.relaxed.*\(ptr addrspace\(1\) (%\d+), ptr addrspace\(1\) (%\d+)", llir)


def outline(ptx):
    return "".join(LETTERS[found] for found in re.findall("|".join(map(re.escape, LETTERS)), ptx))


if __name__ == "__main__":
    facts = [
        {
            "name": each.name,
            "shared": each.metadata.shared,
            "outline": outline(each.asm["ptx"]),
            "paired_counts": paired_counts(each.asm["llir"]),
        }
        for each in compile_hopper_kernels()
    ]
    print(json.dumps(facts))
