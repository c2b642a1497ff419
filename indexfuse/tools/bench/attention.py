"""Checks and times one case of sparse attention, in the cache format that the engine's kernel reads."""

import functools
from collections.abc import Callable

import torch

from indexfuse.indexer.functional import sparse_attention
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.attention import reference as reference_attention
from indexfuse.kernels.common.layout import HEAD_DIM, LATENT_DIM, LATENT_ROPE_DIM, PAGE_SIZE
from indexfuse.kernels.front import reference
from indexfuse.patches.common.harness.baseline import Attender, Attention
from indexfuse.patches.common.self_check import MAX_ATTENTION_ERROR
from indexfuse.tools.bench import cells, inputs
from indexfuse.tools.bench.cases import Case


def _latents(slots: int, scaled: bool) -> torch.Tensor:
    latents, rope = inputs.randn(slots, LATENT_DIM), inputs.randn(slots, LATENT_ROPE_DIM).bfloat16()
    if not scaled:
        return torch.cat([latents.bfloat16(), rope], dim=1)
    codes, scales = reference.quantize(latents.view(slots, -1, HEAD_DIM), pow2_scales=False)
    return torch.cat([part.view(torch.uint8) for part in (codes.flatten(1), scales, rope)], dim=1)


def _step(top_k: int, case: Case, scaled: bool) -> Attention:
    table = inputs.shuffled_table(case.requests, case.keys // PAGE_SIZE)
    table = table.repeat_interleave(case.rows_per_request, dim=0)
    positions = inputs.randn(case.rows, case.keys).topk(top_k).indices.sort().values
    return Attention(
        q_latent=inputs.randn(case.rows, case.heads, LATENT_DIM).bfloat16(),
        q_rope=inputs.randn(case.rows, case.heads, LATENT_ROPE_DIM).bfloat16(),
        latents=_latents(case.requests * case.keys, scaled).unflatten(0, (-1, PAGE_SIZE)),
        slots=(table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE).int(),
        scale=(LATENT_DIM + LATENT_ROPE_DIM) ** -0.5,
    )


class WholeRows:
    """Without an engine: our own kernel, with one program for each row."""

    scaled = False

    def attend(self, step: Attention) -> Callable[[], torch.Tensor]:
        return functools.partial(sparse_attention, *step, split=False)


def _check(side: str, attended: torch.Tensor, step: Attention) -> None:
    rows = sorted({0, len(step.slots) // 2, len(step.slots) - 1})
    expected = reference_attention.sparse_attention(
        step.q_latent[rows], step.q_rope[rows], step.latents, step.slots[rows], step.scale
    )
    error = float((attended[rows].view_as(expected) - expected).norm() / expected.norm())
    if not error < MAX_ATTENTION_ERROR:
        raise cells.WrongResultError(f"{side} attention is {error:.0%} away from the reference")


def measure(spec: IndexerSpec, case: Case, baseline: Attender, bandwidth: float) -> cells.Timing:
    torch.manual_seed(0)
    steps = [_step(spec.top_k, case, baseline.scaled)]
    read_bytes = min(case.rows * spec.top_k, case.requests * case.keys) * steps[0].latents[0, 0].nbytes
    count = inputs.rotated_count(case, read_bytes)
    steps += [_step(spec.top_k, case, baseline.scaled) for _ in range(count - 1)]
    mine = [functools.partial(sparse_attention, *step) for step in steps]
    theirs = [baseline.attend(step) for step in steps]
    _check("our", mine[0](), steps[0])
    _check("stock's", theirs[0](), steps[0])
    flops = 2 * case.rows * case.heads * spec.top_k * (2 * LATENT_DIM + LATENT_ROPE_DIM)
    floor = max(read_bytes / bandwidth, 2 * flops / cells.FP8_FLOPS_PER_MICROSECOND)
    return cells.time_sides(theirs, mine, [], floor)
