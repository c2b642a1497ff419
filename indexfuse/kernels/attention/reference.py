"""The plain-torch twin of sparse MLA attention, which is its specification."""

import torch

from indexfuse.kernels.common.layout import LATENT_DIM, SCALED_ROPE_BYTE
from indexfuse.kernels.score.reference import pages_at


def read_tokens(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """fp64 rows of a cache [pages, slots, width] in any of the three formats."""
    place = slots // cache.shape[1], slots % cache.shape[1]
    if cache.dtype != torch.uint8:
        return cache.view(torch.uint8)[place].view(cache.dtype).double()
    codes, scales, rope = (
        part.contiguous() for part in cache[place].tensor_split([LATENT_DIM, SCALED_ROPE_BYTE], 1)
    )
    blocks = (
        codes.view(torch.float8_e4m3fn).double().unflatten(1, (4, -1)) * scales.view(torch.float32)[..., None]
    )
    return torch.cat([blocks.flatten(1), rope.view(torch.bfloat16).double()], dim=1)


def sparse_attention(
    q_latent: torch.Tensor, q_rope: torch.Tensor, keys: torch.Tensor, indices: torch.Tensor, scale: float,
    *, values: torch.Tensor | None = None, block_table: torch.Tensor | None = None,
    requests: torch.Tensor | None = None, cache_scale: float = 1.0,
) -> torch.Tensor:  # fmt: skip
    """Tokens that are negative, outside the table or outside the pool are skipped."""
    out, page_size = torch.zeros_like(q_latent, dtype=torch.float32), keys.shape[1]
    for row, listed in enumerate(indices.long()):
        pages = listed // page_size
        if block_table is not None:
            pages = pages_at(block_table, row if requests is None else int(requests[row]), pages)
        slots = (pages * page_size + listed % page_size)[(pages >= 0) & (pages < len(keys))]
        if len(slots):
            chosen = read_tokens(keys, slots) * cache_scale
            latents = chosen[:, :LATENT_DIM] if values is None else read_tokens(values, slots) * cache_scale
            scores = scale * (torch.cat([q_latent[row], q_rope[row]], dim=1).double() @ chosen.T)
            # vLLM's batch-invariant mode swaps in a softmax that has no fp64.
            weights = (scores - scores.logsumexp(dim=1, keepdim=True)).exp()
            out[row] = weights @ latents
    return out
