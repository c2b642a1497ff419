"""Plain-torch twins of V4's and QSA's kernels. They are the specification, and the split path runs them."""

import torch
import torch.nn.functional as F

from indexfuse.kernels.common.counters import BAD_POSITIONS, BAD_SLOTS, count_in_torch
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, Encoding
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.reference import outside_table, table_rows
from indexfuse.kernels.grouped.groups import Tokens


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
    rows = table_rows(cos_sin, coordinates).unflatten(2, (2, -1))
    mixed = rows[0].clone()
    for axis, pairs in enumerate(encoding.mrope_pairs, start=1):
        mixed[..., axis : 3 * pairs : 3] = rows[axis, ..., axis : 3 * pairs : 3]
    normalised = F.rms_norm(vectors.float(), (HEAD_DIM,), 1 + norm_weight.float(), encoding.norm_eps)
    rotated = reference.rope(normalised, mixed.flatten(1)[:, None], interleaved=False)
    return rotated.masked_fill(outside_table(cos_sin, coordinates).any(dim=0)[:, None, None], torch.nan)


def pages_of(inputs: Tokens, requests: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The page of each token's group, or -1."""
    width, columns = inputs.block_table.shape[1], positions.long() // GROUP_SIZE // inputs.page_keys
    table = F.pad(inputs.block_table, (0, 1), value=-1)
    return table[
        requests.long().clamp(0, len(table) - 1), columns.where((columns >= 0) & (columns < width), -1)
    ]


def first_tokens(inputs: Tokens) -> torch.Tensor:
    """Which tokens begin a run of one request's consecutive positions."""
    requests, positions = (F.pad(each, (1, 0), value=-1)[:-1] for each in (inputs.requests, inputs.positions))
    follows = (requests == inputs.requests) & (positions + 1 == inputs.positions) & (positions >= 0)
    return inputs.is_live() & ~follows


def foreign_cells(inputs: Tokens) -> torch.Tensor:
    """[requests, ring]: the entries of a request that had other pages."""
    kept, (origin, then) = inputs.state.tags[..., 0], inputs.state.origins.unbind(dim=2)
    witness = kept.long() - (then < -1) * GROUP_SIZE * inputs.page_keys
    now = pages_of(inputs, torch.arange(len(kept), device=kept.device)[:, None], witness)
    return (origin == kept) & (then != -1) & (now >= 0) & (then.where(then >= 0, -2 - then) != now)


def drop_stale(inputs: Tokens) -> None:
    is_first, kept = first_tokens(inputs), inputs.state.tags[..., 0]
    requests = inputs.requests[is_first].long()
    stale = (kept[requests] >= inputs.positions[is_first, None]) | foreign_cells(inputs)[requests]
    runs, cells = stale.nonzero().T
    kept[requests[runs], cells] = -1


def _ended_groups(
    inputs: Tokens, window: int, cos_sin: torch.Tensor, pool_pages: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each group to store: its window's rows, which of them it should have, their tags, and its slot.

    A row that is lost is NaN. The step's faults are counted.
    """
    drop_stale(inputs)
    (tokens,) = (inputs.is_live() & (inputs.positions % GROUP_SIZE == GROUP_SIZE - 1)).nonzero().T
    requests, positions = inputs.requests[tokens, None].long(), inputs.positions[tokens].long()
    back = torch.arange(window - 1, -1, -1, device=tokens.device)
    wanted, rows = positions[:, None] - back, (tokens[:, None] - back).clamp(min=0)
    in_step = (inputs.requests[rows] == requests) & (inputs.positions[rows] == wanted)
    cells = requests, wanted % inputs.state.rows.shape[1]
    tags = torch.where(in_step[..., None], _tags(inputs)[rows], inputs.state.tags[cells])
    exists = wanted >= 0
    lost = exists & ~in_step & (tags[..., 0] != wanted)
    windows = torch.where(in_step[..., None], inputs.rows[rows], inputs.state.rows[cells])
    windows = windows.where(exists[..., None], 0).masked_fill(lost[..., None], torch.nan)
    pages = pages_of(inputs, requests[:, 0], positions).long()
    kept = (pages >= 0) & (pages < pool_pages)
    count_in_torch(BAD_SLOTS, ~kept)
    count_in_torch(BAD_POSITIONS, lost)
    count_in_torch(BAD_POSITIONS, inputs.is_live() & outside_table(cos_sin, inputs.coordinates).any(dim=0))
    slots = pages * inputs.page_keys + positions // GROUP_SIZE % inputs.page_keys
    return windows[kept], exists[kept], tags[kept], slots[kept]


def _as_tags(*columns: torch.Tensor) -> torch.Tensor:
    values = torch.stack(columns, dim=1)
    return values.where(values.int() == values, -1).int()


def _tags(inputs: Tokens) -> torch.Tensor:
    return _as_tags(inputs.positions, *inputs.coordinates)


def remember(inputs: Tokens) -> None:
    ring = inputs.state.rows.shape[1]
    later_request, later_position = (
        F.pad(values, (0, ring), value=-1)[ring:] for values in (inputs.requests, inputs.positions)
    )
    kept = inputs.is_live() & ((later_request != inputs.requests) | (later_position != inputs.positions + ring))
    cells = inputs.requests[kept].long(), inputs.positions[kept].long() % ring
    inputs.state.rows[cells], inputs.state.tags[cells] = inputs.rows[kept], _tags(inputs)[kept]
    pages, before = (
        pages_of(inputs, inputs.requests, inputs.positions.long() - back)
        for back in (0, GROUP_SIZE * inputs.page_keys)
    )
    pages = pages.where(pages >= 0, -2 - before.clamp(min=-1))
    inputs.state.origins[cells] = _as_tags(inputs.positions, pages)[kept]


def prepare_v4(
    encoding: Encoding, q: torch.Tensor, gates: torch.Tensor, inputs: Tokens, *, bias: torch.Tensor,
    norm_weight: torch.Tensor, cos_sin: torch.Tensor, cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    windows, present, tags, slots = _ended_groups(inputs, 2 * GROUP_SIZE, cos_sin, len(cache))
    if len(slots):
        pooled = pool_v4(encoding, windows, present, bias, norm_weight)
        keys = exact_v4(encoding, pooled, table_rows(cos_sin, tags[:, -GROUP_SIZE, 0]))
        reference.write_cache(cache, slots, *reference.quantize(keys, encoding.pow2_key_scales))
    remember(inputs)
    queries = exact_v4(encoding, q, table_rows(cos_sin, inputs.positions)[:, None])
    q_fp8, scales = reference.quantize(queries, encoding.pow2_query_scales)
    return q_fp8, gates.float() * (max(q.shape[1], 1) * HEAD_DIM) ** -0.5 * scales


def _rounded(vectors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return vectors.clamp(-largest, largest).to(dtype)


def prepare_qsa(
    encoding: Encoding, q: torch.Tensor, inputs: Tokens, *, q_norm_weight: torch.Tensor,
    k_norm_weight: torch.Tensor, cos_sin: torch.Tensor, cache: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    page_keys = inputs.page_keys
    windows, _, tags, slots = _ended_groups(inputs, GROUP_SIZE, cos_sin, len(cache))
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
