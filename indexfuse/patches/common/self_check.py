"""Each worker's test of the kernels on its own GPU, on small random inputs, before they replace anything."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from indexfuse.hooks import PatchContext, Unsupported
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer, Weights
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.indexer.step import Step
from indexfuse.kernels.attention.reference import sparse_attention
from indexfuse.kernels.attention.sparse import attend
from indexfuse.kernels.common.launch import INTERPRETED, Target
from indexfuse.kernels.common.layout import HEAD_DIM, LATENT_DIM, LATENT_ROPE_DIM, PAGE_BYTES, PAGE_SIZE
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.front.reference import quantize, write_cache
from indexfuse.kernels.score.reference import read_keys, score
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.kernels.select.paged import MIN_GATED_FEW_HEADS
from indexfuse.kernels.select.reference import select_topk
from indexfuse.kernels.select.short_rows import SHORT_ROW
from indexfuse.patches.common.choice import worker_device
from indexfuse.patches.common.warm_up import SCORE_TYPES

# The engine's own writer: (bf16 keys, int64 slots, cache).
KeyWriter = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]

# Too many for the selector's registers, so that its path for long rows runs too.
KEYS = 160 * PAGE_SIZE
TOKENS = 8
# Two FP8 roundings of one vector differ by about 0.04, and a wrong one by about 1.
MAX_ENCODING_ERROR = 0.1
# bf16 rounding gives about 0.003.
MAX_ATTENTION_ERROR = 0.02
# In standard deviations of a row's scores: from the same bytes, and from the keys before their rounding.
MAX_SHORTFALL, MAX_ROUNDED_SHORTFALL = 0.02, 1.0


class _Draws:
    """Leaves the engine's own random state alone."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=torch.float32)


def check_selection(layer: LayerIndexer, device: torch.device, keys: int = KEYS) -> None:
    # Rounding makes ties.
    k, scores = layer.spec.top_k, (_Draws(device).normal(2, keys) * 8).round()
    lengths = torch.tensor([keys, k + 70], dtype=torch.int32, device=device)
    picks = (layer.select_from_scores(ScoreRows(scores.to(dtype), lengths), k) for dtype in SCORE_TYPES)
    if not all(torch.equal(each, select_topk(scores, lengths, k)) for each in picks):
        raise Unsupported("the selection is not the reference's")


def _shortfall(picked: torch.Tensor, scores: torch.Tensor) -> float:
    if not (picked[0] >= 0 and picked[-1] < len(scores) and (picked.diff() > 0).all()):
        return torch.inf
    chosen = torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, picked.long(), True)
    return float((scores[~chosen].max() - scores[chosen].min()) / scores.std())


def _write_by_reference(keys: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor) -> None:
    write_cache(cache, slots, *quantize(keys.float(), pow2_scales=False))


def check_scoring(layer: LayerIndexer, write: KeyWriter | None, device: torch.device, keys: int = KEYS) -> None:
    """QSA's cache is a plain tensor, which needs no writer."""
    spec, draws = layer.spec, _Draws(device)
    table, exact = draws.normal(1, keys // PAGE_SIZE).argsort().int(), draws.normal(keys, HEAD_DIM).bfloat16()
    slots = (table.long().T * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten()
    q, weights = draws.normal(TOKENS, spec.heads, HEAD_DIM), draws.normal(TOKENS, spec.heads).abs()
    if write is None:
        q, cache = q.bfloat16(), exact[slots.argsort()].view(-1, PAGE_SIZE, HEAD_DIM)
    else:
        q, cache = q.to(torch.float8_e4m3fn), table.new_zeros(table.numel(), PAGE_BYTES, dtype=torch.uint8)
        write(exact, slots, cache)
    stored, scales = read_keys(cache, table[0], keys)
    lengths = table.new_full((TOKENS,), keys)
    decode = layer.select(Step(Rows(table, lengths[-1:])), q[-1:], weights[-1:], cache)
    prefill = layer.select(Step(Rows(table, lengths, torch.zeros_like(lengths))), q, weights, cache)
    before_rounding = score(q[-1], weights[-1], exact)
    from_same_bytes = score(q[-1], weights[-1], stored) * scales
    for step, picked in (("decode", decode[-1]), ("prefill", prefill[-1])):
        if not _shortfall(picked, before_rounding) <= MAX_ROUNDED_SHORTFALL:
            raise Unsupported(f"{step} misses the best of the keys that the engine wrote")
        if not _shortfall(picked, from_same_bytes) <= MAX_SHORTFALL:
            raise Unsupported(f"{step} does not select what the reference does")


def check_gates(layer: LayerIndexer, device: torch.device, keys: int = MIN_GATED_FEW_HEADS) -> None:
    """With room for less than its scores, a long prefill takes the gates."""
    cramped = replace(layer.mode, scratch_bytes=TOKENS * keys * 2)
    writer = None if layer.spec.family is Family.QSA else _write_by_reference
    check_scoring(LayerIndexer(layer.spec, cramped), writer, device, keys)


def check_front(spec: IndexerSpec, mode: Mode, device: torch.device) -> None:
    draws = _Draws(device)

    def matrix(outputs: int, inputs: int) -> torch.Tensor:
        return draws.normal(outputs, inputs).div(inputs**0.5).bfloat16()

    wq_b, angles = (
        matrix(spec.heads * HEAD_DIM, spec.q_lora_rank),
        draws.normal(TOKENS, spec.encoding.rope_dim // 2),
    )
    tensors = Weights(
        key_gates=matrix(HEAD_DIM + spec.heads, spec.hidden_size),
        wq_b=functools.partial(F.linear, weight=wq_b),
        query_matrix=Matrix(wq_b),
        norm_weight=1 + 0.1 * draws.normal(HEAD_DIM),
        norm_bias=0.1 * draws.normal(HEAD_DIM),
        cos_sin=torch.cat([angles.cos(), angles.sin()], dim=1),
    )
    inputs = [draws.normal(TOKENS, width).bfloat16() for width in (spec.hidden_size, spec.q_lora_rank)]
    places = torch.arange(TOKENS, device=device)
    results = []
    for front in (Front.FUSED, Front.SPLIT):
        layer = DSALayer(
            spec,
            replace(mode, front=front, invariant=mode.invariant and front is Front.FUSED),
            lambda: tensors,
            settled=False,
        )
        cache = places.new_zeros(1, PAGE_BYTES, dtype=torch.uint8)
        q_fp8, weights = layer.prepare(inputs[0], inputs[1], Destination(places, places, cache))
        codes, scales = read_keys(cache, places[:1], TOKENS)
        results.append({"queries": q_fp8.float() * weights[..., None], "keys": codes.float() * scales[:, None]})
    for name, expected in results[1].items():
        if not (results[0][name] - expected).norm() <= MAX_ENCODING_ERROR * expected.norm():
            raise Unsupported(f"the fused {name} are not the reference's")


def check_attention(target: Target, device: torch.device) -> None:
    draws, width = _Draws(device), LATENT_DIM + LATENT_ROPE_DIM
    latents, q = draws.normal(10, PAGE_SIZE, width).bfloat16(), draws.normal(1, 64, width).bfloat16()
    inputs = (
        q[..., :LATENT_DIM],
        q[..., LATENT_DIM:],
        latents,
        draws.normal(1, 600).argsort().int(),
        width**-0.5,
    )
    whole, in_parts = (attend(*inputs, target, in_parts=each) for each in (False, True))
    expected = sparse_attention(*inputs)
    if not (whole - expected).norm() <= MAX_ATTENTION_ERROR * expected.norm():
        raise Unsupported("the attention is not the reference's")
    few_heads = attend(inputs[0][:, :8], inputs[1][:, :8], *inputs[2:], target)
    if not (torch.equal(whole, in_parts) and torch.equal(whole[:, :8], few_heads)):
        raise Unsupported("the attention depends on how its rows and heads are shared out")


def declare_attention(context: PatchContext, mode: Mode) -> None:
    if not INTERPRETED:
        context.check(functools.partial(check_attention, mode.target, worker_device()))


def declare(context: PatchContext, spec: IndexerSpec, mode: Mode, write: KeyWriter) -> None:
    # The interpreter has no GPU to distrust, and would take many seconds.
    if INTERPRETED:
        return
    layer, device = LayerIndexer(spec, mode), worker_device()
    # On the portable path the engine's writer never runs, and may not compile.
    writer = None if spec.family is Family.QSA else _write_by_reference if mode.portable else write
    if not mode.scores:
        context.check(functools.partial(check_selection, layer, device))
    # Short rows have selectors of their own, wherever there is something to select.
    for keys in (KEYS, SHORT_ROW.value):
        if mode.scores and spec.top_k < keys:
            context.check(functools.partial(check_scoring, layer, writer, device, keys))
    if mode.scores:
        context.check(functools.partial(check_gates, layer, device))
    if mode.front is Front.FUSED:
        context.check(functools.partial(check_front, spec, mode, device))
