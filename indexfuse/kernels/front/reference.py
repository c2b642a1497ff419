"""DSA's encoding in plain torch. It is the kernel's specification, and the split path runs it."""

import functools

import torch
import torch.nn.functional as F

from indexfuse.kernels.common.counters import BAD_POSITIONS, BAD_SLOTS, count_in_torch
from indexfuse.kernels.common.layout import AMAX_FLOOR, FP8_MAX, HEAD_DIM, PAGE_KEY_BYTES, PAGE_SIZE, Encoding


def outside_table(cos_sin: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return (positions < 0) | (positions >= len(cos_sin))


def table_rows(cos_sin: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """NaN for a position outside the table. Indexing by one would wrap, or kill a CUDA context."""
    outside = outside_table(cos_sin, positions)
    return cos_sin[positions.masked_fill(outside, 0)].masked_fill(outside[..., None], torch.nan)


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
    # In fp64, because an engine may have let fp32 matmuls run as TF32.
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
    encoding: Encoding, key: torch.Tensor, *, norm_weight: torch.Tensor, norm_bias: torch.Tensor,
    cos_sin: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor,
) -> None:  # fmt: skip
    if len(key):
        keys = exact_keys(encoding, key, norm_weight, norm_bias, table_rows(cos_sin, positions))
        write_cache(cache, slots, *quantize(keys, encoding.pow2_key_scales))
        count_in_torch(BAD_SLOTS, (slots < -1) | (slots >= len(cache) * PAGE_SIZE))
        count_in_torch(BAD_POSITIONS, outside_table(cos_sin, positions) & (slots != -1))


def prepare(
    encoding: Encoding, q: torch.Tensor, key: torch.Tensor, gates: torch.Tensor, *, cos_sin: torch.Tensor,
    positions: torch.Tensor, **key_arguments: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    prepare_keys(encoding, key, cos_sin=cos_sin, positions=positions, **key_arguments)
    q_fp8, scales = quantize(
        exact_queries(encoding, q, table_rows(cos_sin, positions)), encoding.pow2_query_scales
    )
    return q_fp8, gates.float() * (q.shape[1] * HEAD_DIM) ** -0.5 * scales
