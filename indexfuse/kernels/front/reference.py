"""Plain-torch twins of the kernels. They are the specification, and the split path runs them."""

import functools

import torch
import torch.nn.functional as F

from indexfuse.kernels.common.layout import (
    AMAX_FLOOR,
    FP8_MAX,
    HEAD_DIM,
    PAGE_KEY_BYTES,
    PAGE_SIZE,
    Encoding,
    keys_per_page,
)


def rope(vectors: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Rotate the leading dims of `vectors` by `cos_sin`: cosines, then sines, broadcast over heads."""
    width = cos_sin.shape[-1]
    cos, sin = cos_sin.float().chunk(2, dim=-1)
    first = slice(0, width, 2) if interleaved else slice(0, width // 2)
    second = slice(1, width, 2) if interleaved else slice(width // 2, width)
    rotated = vectors.clone()
    rotated[..., first] = vectors[..., first] * cos - vectors[..., second] * sin
    rotated[..., second] = vectors[..., second] * cos + vectors[..., first] * sin
    return rotated


@functools.cache
def _hadamard_matrix(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        block = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device=device)
        return functools.reduce(torch.kron, [block] * 7).mul_(HEAD_DIM**-0.5)


def hadamard(vectors: torch.Tensor) -> torch.Tensor:
    # In fp64, because a host may have let fp32 matmuls run as TF32.
    return (vectors.double() @ _hadamard_matrix(vectors.device)).float()


def quantize(vectors: torch.Tensor, pow2_scales: bool) -> tuple[torch.Tensor, torch.Tensor]:
    amax = vectors.abs().amax(dim=-1).clamp(min=AMAX_FLOOR)
    scales = (amax.double() / FP8_MAX).float()
    if pow2_scales:
        scales = torch.exp2(torch.ceil(torch.log2(scales.double()))).float()
    return (vectors / scales[..., None]).to(torch.float8_e4m3fn), scales


def exact_queries(encoding: Encoding, q: torch.Tensor, cos_sin_rows: torch.Tensor) -> torch.Tensor:
    """Queries [tokens, heads, 128] just before quantisation."""
    queries = rope(q.float(), cos_sin_rows[:, None], encoding.rope_interleaved)
    return hadamard(queries) if encoding.hadamard else queries


def exact_keys(
    encoding: Encoding,
    key: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin_rows: torch.Tensor,
) -> torch.Tensor:
    """Keys [tokens, 128] just before quantisation."""
    keys = F.layer_norm(key.float(), (HEAD_DIM,), norm_weight.float(), norm_bias.float(), encoding.norm_eps)
    keys = rope(keys, cos_sin_rows, encoding.rope_interleaved)
    return hadamard(keys) if encoding.hadamard else keys


def cache_views(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The cache as key bytes [pages, 64, 128] and scales [pages, 64]."""
    codes = cache[:, :PAGE_KEY_BYTES].unflatten(1, (PAGE_SIZE, HEAD_DIM))
    return codes, cache[:, PAGE_KEY_BYTES:].view(torch.float32)


def write_cache(cache: torch.Tensor, slots: torch.Tensor, keys_fp8: torch.Tensor, scales: torch.Tensor) -> None:
    in_pool = (slots >= 0) & (slots < len(cache) * PAGE_SIZE)
    # Shapes must not depend on the data, or a graph could not capture this. So a skipped token
    # repeats the write of a stored one, or rewrites slot 0 as it stands if there is none.
    source = torch.where(in_pool, torch.arange(len(slots), device=slots.device), in_pool.int().argmax())
    target = torch.where(in_pool[source], slots[source], 0).long()
    page, in_page = target // PAGE_SIZE, target % PAGE_SIZE
    for view, values in zip(cache_views(cache), (keys_fp8.view(torch.uint8), scales), strict=True):
        view[page, in_page] = torch.where(in_pool.any(), values[source], view[page, in_page])


def prepare_keys(
    encoding: Encoding,
    key: torch.Tensor,
    *,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> None:
    if len(key):
        keys = exact_keys(encoding, key, norm_weight, norm_bias, cos_sin[positions])
        write_cache(cache, slots, *quantize(keys, encoding.pow2_key_scales))


def prepare(
    encoding: Encoding,
    q: torch.Tensor,
    key: torch.Tensor,
    gates: torch.Tensor,
    *,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    **key_arguments: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    prepare_keys(encoding, key, cos_sin=cos_sin, positions=positions, **key_arguments)
    q_fp8, scales = quantize(exact_queries(encoding, q, cos_sin[positions]), encoding.pow2_query_scales)
    return q_fp8, gates.float() * (q.shape[1] * HEAD_DIM) ** -0.5 * scales


def score(queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """One row's fp64 scores [keys], from queries [heads, 128], weights [heads], keys [keys, 128]."""
    # SGLang's deterministic mode swaps in an mm and a bmm that have no fp64.
    dots = torch.addbmm(keys.new_zeros((), dtype=torch.float64), keys.double()[None], queries.double().T[None])
    return dots.relu() @ weights.double()


def read_keys(cache: torch.Tensor, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `length` keys and scales of the request that owns `pages`."""
    used = pages[: -(-length // keys_per_page(cache.shape))].long()
    if cache.ndim == 3:
        keys = cache.view(torch.uint8)[used].view(cache.dtype).flatten(0, 1)[:length]
        return keys, torch.ones(length, device=cache.device)
    codes, scales = (view[used].flatten(0, 1)[:length] for view in cache_views(cache))
    return codes.view(torch.float8_e4m3fn), scales


def score_paged(
    q_fp8: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    *,
    requests: torch.Tensor | None = None,
) -> torch.Tensor:
    capacity = block_table.shape[1] * keys_per_page(cache.shape)
    scores = torch.full((len(q_fp8), capacity), -torch.inf, dtype=torch.float32, device=cache.device)
    owners = range(len(q_fp8)) if requests is None else requests.tolist()
    for row, (request, length) in enumerate(zip(owners, lengths.clamp(0, capacity).tolist(), strict=True)):
        keys, scales = read_keys(cache, block_table[request], length)
        scores[row, :length] = score(q_fp8[row], weights[row], keys) * scales
    return scores


def select_topk(
    scores: torch.Tensor, lengths: torch.Tensor, k: int, *, starts: torch.Tensor | None = None
) -> torch.Tensor:
    indices = torch.full((len(scores), k), -1, dtype=torch.int32, device=scores.device)
    row_starts = [0] * len(scores) if starts is None else starts.tolist()
    for row, (start, length) in enumerate(zip(row_starts, lengths.tolist(), strict=True)):
        # An ascending sort puts NaN last, so sort the negated scores. It is stable, for the ties.
        losses = 0.0 - scores[row, start : start + max(length, 0)].double()
        winners = losses.where(~losses.isnan(), torch.nan).argsort(stable=True)[:k]
        indices[row, : len(winners)] = winners.sort().values
    return indices


def topk_paged(
    q_fp8: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    requests: torch.Tensor | None = None,
) -> torch.Tensor:
    indices = torch.empty(len(q_fp8), k, dtype=torch.int32, device=cache.device)
    owners = torch.arange(len(q_fp8)) if requests is None else requests
    for row in range(len(q_fp8)):
        one = slice(row, row + 1)
        scores = score_paged(q_fp8[one], weights[one], cache, block_table, lengths[one], requests=owners[one])
        indices[one] = select_topk(scores, lengths[one], k)
    return indices
