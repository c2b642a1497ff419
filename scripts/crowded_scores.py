"""Show on a GPU what SGLang's QSA top-k and ours make of crowded scores.

python -m scripts.crowded_scores
"""

import sys

import torch
from sglang.kernels.ops.attention.fast_topk import fast_topk

from indexfuse import select_topk

ROWS, GROUPS, TOP_K = 64, 65536, 512


def main():
    torch.manual_seed(0)
    scores = 40 + 0.5 * torch.randn(ROWS, GROUPS, device="cuda")
    lengths = torch.full((ROWS,), GROUPS, dtype=torch.int32, device="cuda")
    wrong = {}
    for name, select in (("SGLang", fast_topk), ("indexfuse", select_topk)):
        # Values, because either may break a tie its own way.
        picked = scores.gather(1, select(scores, lengths, TOP_K).long()).sort(descending=True).values
        wrong[name] = int((picked != scores.topk(TOP_K).values).any(dim=1).sum())
        print(f"{name}: {wrong[name]} of {ROWS} rows lost a winner")
    return wrong["indexfuse"] > 0


if __name__ == "__main__":
    sys.exit(main())
