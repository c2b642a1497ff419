"""Each worker's test of the kernels on its own GPU, on small random inputs, before they replace anything."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from indexfuse.hooks import PatchContext, Unsupported
from indexfuse.indexer.families.dsa_front import Front
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.kernels.attention import reference as reference_attention
from indexfuse.kernels.attention.sparse import sparse_attention
from indexfuse.kernels.common.launch import INTERPRETED
from indexfuse.kernels.common.layout import HEAD_DIM, LATENT_DIM, LATENT_ROPE_DIM, PAGE_BYTES, PAGE_SIZE
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.select.matrix import select_topk
from indexfuse.kernels.select.paged import topk_paged
from indexfuse.kernels.select.short_rows import SHORT_ROW
from indexfuse.patches.common.choice import is_portable

# The host's own writer: (bf16 keys, int64 slots, cache).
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


def check_selection(k: int, device: torch.device, keys: int = KEYS) -> None:
    # Rounding makes ties.
    scores = (_Draws(device).normal(2, keys) * 8).round()
    lengths = torch.tensor([keys, k + 70], dtype=torch.int32, device=device)
    if not torch.equal(select_topk(scores, lengths, k), reference.select_topk(scores, lengths, k)):
        raise Unsupported("the selection is not the reference's")


def _shortfall(picked: torch.Tensor, scores: torch.Tensor) -> float:
    if not (picked[0] >= 0 and picked[-1] < len(scores) and (picked.diff() > 0).all()):
        return torch.inf
    chosen = torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, picked.long(), True)
    return float((scores[~chosen].max() - scores[chosen].min()) / scores.std())


def _write_by_reference(keys: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor) -> None:
    reference.write_cache(cache, slots, *reference.quantize(keys.float(), pow2_scales=False))


def check_scoring(spec: IndexerSpec, write: KeyWriter | None, device: torch.device, keys: int = KEYS) -> None:
    """QSA's cache is a plain tensor, which needs no writer."""
    draws = _Draws(device)
    table, exact = draws.normal(1, keys // PAGE_SIZE).argsort().int(), draws.normal(keys, HEAD_DIM).bfloat16()
    slots = (table.long().T * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten()
    q, weights = draws.normal(TOKENS, spec.heads, HEAD_DIM), draws.normal(TOKENS, spec.heads).abs()
    if write is None:
        q, cache = q.bfloat16(), exact[slots.argsort()].view(-1, PAGE_SIZE, HEAD_DIM)
    else:
        q, cache = q.to(torch.float8_e4m3fn), table.new_zeros(table.numel(), PAGE_BYTES, dtype=torch.uint8)
        write(exact, slots, cache)
    stored, scales = reference.read_keys(cache, table[0], keys)
    lengths = table.new_full((TOKENS,), keys)
    decode = topk_paged(q[-1:], weights[-1:], cache, table, lengths[-1:], spec.top_k)
    prefill = topk_paged(q, weights, cache, table, lengths, spec.top_k, requests=torch.zeros_like(lengths))
    before_rounding = reference.score(q[-1], weights[-1], exact)
    from_same_bytes = reference.score(q[-1], weights[-1], stored) * scales
    for step, picked in (("decode", decode[-1]), ("prefill", prefill[-1])):
        if not _shortfall(picked, before_rounding) <= MAX_ROUNDED_SHORTFALL:
            raise Unsupported(f"{step} misses the best of the keys that the engine wrote")
        if not _shortfall(picked, from_same_bytes) <= MAX_SHORTFALL:
            raise Unsupported(f"{step} does not select what the reference does")


def check_front(spec: IndexerSpec, device: torch.device) -> None:
    draws = _Draws(device)

    def matrix(outputs: int, inputs: int) -> torch.Tensor:
        return draws.normal(outputs, inputs).div(inputs**0.5).bfloat16()

    wq_b, angles = (
        matrix(spec.heads * HEAD_DIM, spec.q_lora_rank),
        draws.normal(TOKENS, spec.encoding.rope_dim // 2),
    )
    front = Front(
        encoding=spec.encoding,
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
    for prepare in (front.prepare, front.prepare_split):
        cache = places.new_zeros(1, PAGE_BYTES, dtype=torch.uint8)
        q_fp8, weights = prepare(inputs[0], inputs[1], places, places, cache)
        codes, scales = reference.read_keys(cache, places[:1], TOKENS)
        results.append({"queries": q_fp8.float() * weights[..., None], "keys": codes.float() * scales[:, None]})
    for name, expected in results[1].items():
        if not (results[0][name] - expected).norm() <= MAX_ENCODING_ERROR * expected.norm():
            raise Unsupported(f"the fused {name} are not the reference's")


def check_attention(device: torch.device) -> None:
    draws, width = _Draws(device), LATENT_DIM + LATENT_ROPE_DIM
    latents, q = draws.normal(10, PAGE_SIZE, width).bfloat16(), draws.normal(1, 16, width).bfloat16()
    inputs = (
        q[..., :LATENT_DIM],
        q[..., LATENT_DIM:],
        latents,
        draws.normal(1, 600).argsort().int(),
        width**-0.5,
    )
    whole, split = (sparse_attention(*inputs, split=split) for split in (False, True))
    expected = reference_attention.sparse_attention(*inputs)
    if not (whole - expected).norm() <= MAX_ATTENTION_ERROR * expected.norm():
        raise Unsupported("the attention is not the reference's")
    if not torch.equal(whole, split):
        raise Unsupported("the attention depends on its splits")


def declare_attention(context: PatchContext) -> None:
    if not INTERPRETED:
        context.check(functools.partial(check_attention, torch.device("cuda", torch.cuda.current_device())))


def declare(context: PatchContext, write: KeyWriter, *, scores: bool, front: IndexerSpec | None = None) -> None:
    """`front` is the spec with the engine's conventions, if our front is to run."""
    # The interpreter has no GPU to distrust, and would take many seconds.
    if INTERPRETED:
        return
    spec, device = (
        IndexerSpec.from_config(context.host.model_config),
        torch.device("cuda", torch.cuda.current_device()),
    )
    if is_portable(context):
        # The host's writer never runs there, and may not compile.
        write = _write_by_reference
    if scores:
        writer = None if spec.family is Family.QSA else write
        context.check(functools.partial(check_scoring, spec, writer, device))
        # Short rows have selectors of their own, wherever there is something to select.
        if spec.top_k < SHORT_ROW.value:
            context.check(functools.partial(check_scoring, spec, writer, device, SHORT_ROW.value))
    else:
        context.check(functools.partial(check_selection, spec.top_k, device))
    if front is not None:
        context.check(functools.partial(check_front, front, device))
