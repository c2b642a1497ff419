"""Plain-torch twins of V4's and QSA's kernels. They are the specification, and the split path runs them."""

import torch
import torch.nn.functional as F

from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, PAGE_SIZE, Encoding
from indexfuse.kernels.front import reference
from indexfuse.kernels.grouped.groups import Tokens


def _table_rows(cos_sin: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return cos_sin[positions.where((positions >= 0) & (positions < len(cos_sin)), 0)]


def exact_v4(encoding: Encoding, vectors: torch.Tensor, cos_sin_rows: torch.Tensor) -> torch.Tensor:
    """Queries or normalised keys, just before quantisation."""
    plain, rotary = vectors.float().tensor_split([HEAD_DIM - encoding.rope_dim], dim=-1)
    vectors = torch.cat([plain, reference.rope(rotary, cos_sin_rows, interleaved=True)], dim=-1)
    return reference.hadamard(vectors) if encoding.hadamard else vectors


def pool_v4(
    encoding: Encoding,
    windows: torch.Tensor,
    present: torch.Tensor,
    bias: torch.Tensor,
    norm_weight: torch.Tensor,
) -> torch.Tensor:
    """Normalised keys from windows [groups, 8, 512]: the previous group's tokens, then the group's own."""
    values, logits = windows.float().chunk(2, dim=-1)
    values, logits = (
        torch.cat([part[:, :GROUP_SIZE, :HEAD_DIM], part[:, GROUP_SIZE:, HEAD_DIM:]], dim=1)
        for part in (values, logits + bias.repeat(2, 1))
    )
    pooled = (values * logits.where(present[..., None], -torch.inf).softmax(dim=1)).sum(dim=1)
    return F.rms_norm(pooled, (HEAD_DIM,), norm_weight.float(), encoding.norm_eps)


def exact_qsa(
    encoding: Encoding,
    vectors: torch.Tensor,
    norm_weight: torch.Tensor,
    cos_sin: torch.Tensor,
    coordinates: torch.Tensor,
) -> torch.Tensor:
    """Queries or pooled keys [tokens, heads, 128], just before rounding. `coordinates` is [3, tokens]."""
    rows = _table_rows(cos_sin, coordinates).unflatten(2, (2, -1))
    mixed = rows[0].clone()
    for axis, pairs in enumerate(encoding.mrope_pairs, start=1):
        mixed[..., axis : 3 * pairs : 3] = rows[axis, ..., axis : 3 * pairs : 3]
    normalised = F.rms_norm(vectors.float(), (HEAD_DIM,), 1 + norm_weight.float(), encoding.norm_eps)
    return reference.rope(normalised, mixed.flatten(1)[:, None], interleaved=False)


def _ended_groups(
    inputs: Tokens, window: int, page_keys: int, pool_pages: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each group to store: its window's rows, which of them exist, their tags, and its slot."""
    ends = inputs.is_live() & (inputs.positions % GROUP_SIZE == GROUP_SIZE - 1)
    (tokens,) = (ends & (inputs.positions // GROUP_SIZE < inputs.block_table.shape[1] * page_keys)).nonzero().T
    requests, groups = inputs.requests[tokens, None].long(), inputs.positions[tokens].long() // GROUP_SIZE
    back = torch.arange(window - 1, -1, -1, device=tokens.device)
    wanted, rows = inputs.positions[tokens, None].long() - back, (tokens[:, None] - back).clamp(min=0)
    in_step = ((inputs.requests[rows] == requests) & (inputs.positions[rows] == wanted))[..., None]
    cells = requests, wanted % inputs.state.rows.shape[1]
    tags = torch.where(in_step, _tags(inputs)[rows], inputs.state.tags[cells])
    present = (tags[..., :1] == wanted[..., None]) & (wanted[..., None] >= 0)
    windows = torch.where(in_step, inputs.rows[rows], inputs.state.rows[cells]).where(present, 0)
    pages = inputs.block_table[requests[:, 0], groups // page_keys].long()
    kept = (pages >= 0) & (pages < pool_pages)
    slots = pages * page_keys + groups % page_keys
    return windows[kept], present[kept, :, 0], tags.where(present, 0)[kept], slots[kept]


def _tags(inputs: Tokens) -> torch.Tensor:
    return torch.cat([inputs.positions[None], inputs.coordinates]).T.int()


def remember(inputs: Tokens) -> None:
    ring = inputs.state.rows.shape[1]
    later_request, later_position = (
        F.pad(values, (0, ring), value=-1)[ring:] for values in (inputs.requests, inputs.positions)
    )
    kept = inputs.is_live() & ((later_request != inputs.requests) | (later_position != inputs.positions + ring))
    cells = inputs.requests[kept].long(), inputs.positions[kept].long() % ring
    inputs.state.rows[cells], inputs.state.tags[cells] = inputs.rows[kept], _tags(inputs)[kept]


def prepare_v4(
    encoding: Encoding, q: torch.Tensor, gates: torch.Tensor, inputs: Tokens, *, bias: torch.Tensor,
    norm_weight: torch.Tensor, cos_sin: torch.Tensor, cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    windows, present, tags, slots = _ended_groups(inputs, 2 * GROUP_SIZE, PAGE_SIZE, len(cache))
    if len(slots):
        pooled = pool_v4(encoding, windows, present, bias, norm_weight)
        keys = exact_v4(encoding, pooled, _table_rows(cos_sin, tags[:, -1, 0] + 1 - GROUP_SIZE))
        reference.write_cache(cache, slots, *reference.quantize(keys, encoding.pow2_key_scales))
    remember(inputs)
    queries = exact_v4(encoding, q, _table_rows(cos_sin, inputs.positions)[:, None])
    q_fp8, scales = reference.quantize(queries, encoding.pow2_query_scales)
    return q_fp8, gates.float() * (max(q.shape[1], 1) * HEAD_DIM) ** -0.5 * scales


def _rounded(vectors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return vectors.clamp(-largest, largest).to(dtype)


def prepare_qsa(
    encoding: Encoding, q: torch.Tensor, inputs: Tokens, *, q_norm_weight: torch.Tensor,
    k_norm_weight: torch.Tensor, cos_sin: torch.Tensor, cache: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    page_keys = cache.shape[1]
    windows, _, tags, slots = _ended_groups(inputs, GROUP_SIZE, page_keys, len(cache))
    means = windows.float().mean(dim=1, keepdim=True)
    keys = _rounded(exact_qsa(encoding, means, k_norm_weight, cos_sin, tags[:, 0, 1:].T)[:, 0], cache.dtype)
    cache.view(torch.uint8)[slots // page_keys, slots % page_keys] = keys.view(torch.uint8)
    remember(inputs)
    return _rounded(exact_qsa(encoding, q, q_norm_weight, cos_sin, inputs.coordinates), cache.dtype)


def expand_groups(groups: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    members = torch.arange(GROUP_SIZE, device=groups.device)
    tokens = (groups[..., None] * GROUP_SIZE + members).where(groups[..., None] >= 0, -1).flatten(1)
    tail = (lengths - lengths % GROUP_SIZE)[:, None] + members[:-1]
    tokens = torch.cat([tokens, tail.where(tail < lengths[:, None], -1)], dim=1)
    return tokens.gather(1, (tokens < 0).int().argsort(dim=1, stable=True)).to(groups.dtype)
