"""The public functions. Each checks its arguments, and hands them to a kernel's launcher."""

import torch

from indexfuse.indexer import checks
from indexfuse.indexer.checks import FLOATS, INTEGERS, check_input, check_tensor, kernel_device
from indexfuse.indexer.gradients import without_backward
from indexfuse.indexer.spec import IndexerSpec, check_spec
from indexfuse.kernels.attention.sparse import attend
from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.launch import target_of
from indexfuse.kernels.common.layout import HEAD_DIM, LATENT_DIM, LATENT_ROPE_DIM, MAX_ATTENDED
from indexfuse.kernels.common.plans import by_layout
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front.prepare import Encoder, KeyTensors
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.score.scorer import score_rows
from indexfuse.kernels.select.matrix import ScoreRows, select_rows
from indexfuse.kernels.select.paged import DEFAULT_SCRATCH_BYTES, MAX_SCRATCH_BYTES, PagedTopK, row_bytes_of


def _key_tensors(
    spec: IndexerSpec, key: torch.Tensor, cache: torch.Tensor, **given: torch.Tensor
) -> KeyTensors:
    wanted: dict[str, tuple[checks.Shape, tuple[torch.dtype, ...]]] = {
        **dict.fromkeys(("norm_weight", "norm_bias"), ((HEAD_DIM,), FLOATS)),
        "cos_sin": (("positions", spec.encoding.rope_dim), FLOATS),
        **dict.fromkeys(("positions", "slots"), ((len(key),), INTEGERS)),
    }
    tensors = {name: check_input(name, given[name], *form, key.device) for name, form in wanted.items()}
    if len(tensors["cos_sin"]) == 0:
        raise ValueError("cos_sin must have at least one row.")
    return KeyTensors(**tensors, cache=checks.check_cache(cache, key.device))


def prepare(
    spec: IndexerSpec, q: torch.Tensor, key: torch.Tensor, gates: torch.Tensor, *,
    norm_weight: torch.Tensor, norm_bias: torch.Tensor, cos_sin: torch.Tensor,
    positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Encode q [T, H, 128] and gates [T, H], and write key [T, 128] to `cache` at `slots`.

    Returns FP8 queries [T, H, 128] and fp32 weights [T, H]. Slot -1 is skipped.
    """
    check_spec(spec)
    q = check_input("q", q, ("tokens", spec.heads, HEAD_DIM), FLOATS, kernel_device("q", q))
    key = check_input("key", key, (len(q), HEAD_DIM), FLOATS, q.device)
    gates = check_input("gates", gates, (len(q), spec.heads), FLOATS, q.device)
    norm = {"norm_weight": norm_weight, "norm_bias": norm_bias}
    tensors = _key_tensors(spec, key, cache, **norm, cos_sin=cos_sin, positions=positions, slots=slots)
    q_fp8, weights = Encoder(spec.encoding, target_of(q.device)).prepare(q, key, gates, tensors)
    inputs = (q, key, gates, norm_weight, norm_bias)
    return without_backward("prepare", q_fp8, *inputs), without_backward("prepare", weights, *inputs)


def prepare_keys(
    spec: IndexerSpec, key: torch.Tensor, *,
    norm_weight: torch.Tensor, norm_bias: torch.Tensor, cos_sin: torch.Tensor,
    positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor,
) -> None:  # fmt: skip
    """Write the same cache bytes as `prepare`, for steps that need no scores."""
    check_spec(spec)
    key = check_input("key", key, ("tokens", HEAD_DIM), FLOATS, kernel_device("key", key))
    norm = {"norm_weight": norm_weight, "norm_bias": norm_bias}
    tensors = _key_tensors(spec, key, cache, **norm, cos_sin=cos_sin, positions=positions, slots=slots)
    Encoder(spec.encoding, target_of(key.device)).prepare_keys(key, tensors)


def _operands(q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, rows: Rows) -> Operands:
    device = kernel_device("q_fp8", q_fp8)
    is_plain = isinstance(cache, torch.Tensor) and cache.ndim == 3 and cache.dtype in checks.PLAIN_KEYS
    (checks.check_plain_cache if is_plain else checks.check_cache)(cache, device)
    dtype = cache.dtype if is_plain else torch.float8_e4m3fn
    q_fp8 = check_input("q_fp8", q_fp8, ("rows", "heads", HEAD_DIM), (dtype,), device)
    checks.check_heads("q_fp8", q_fp8.shape[1])
    weights = check_input("weights", weights, tuple(q_fp8.shape[:2]), (torch.float32,), device)
    checks.check_rows(rows, len(q_fp8), cache)
    return Operands(q_fp8, weights, cache)


def score_paged(
    q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor,
    block_table: torch.Tensor, lengths: torch.Tensor, *,
    requests: torch.Tensor | None = None, out: torch.Tensor | None = None, rows_per_request: int = 1,
) -> torch.Tensor:  # fmt: skip
    """fp32 scores [rows, columns] of each query row against its first `lengths[row]` keys.

    Row r reads `block_table[requests[r]]`, by default `block_table[r // rows_per_request]`.
    Columns past a row's length are -inf, or stay as they were in `out`.
    """
    rows = Rows(block_table, lengths, requests, rows_per_request)
    operands = _operands(q_fp8, weights, cache, rows)
    if out is None:
        out = weights.new_full((len(rows), rows.capacity(cache)), -torch.inf)
    checks.check_output("out", out, (len(rows), "columns"), torch.float32, cache.device)
    score_rows(rows.dense(), operands, out, target_of(cache.device))
    return without_backward("score_paged", out, q_fp8, weights, cache)


def select_topk(
    scores: torch.Tensor, lengths: torch.Tensor, k: int, *,
    starts: torch.Tensor | None = None, out: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """int32 [rows, k]: the positions of each row's k highest scores, ascending, then -1.

    Row r is `scores[r, starts[r] : starts[r] + lengths[r]]`, and positions count from its start.
    Equal scores go to the lower position, -0.0 equals 0.0, and NaN ranks below -inf.
    """
    device = kernel_device("scores", scores)
    rows, columns = check_tensor("scores", scores, ("rows", "columns"), FLOATS, device).shape
    checks.check_keys("scores", columns)
    check_tensor("lengths", lengths, (rows,), INTEGERS, device)
    if starts is not None:
        check_tensor("starts", starts, (rows,), INTEGERS, device)
    out = checks.indices_output(out, rows, k, device)
    select_rows(ScoreRows(scores, lengths, starts), out, target_of(device))
    return out


@by_layout
def _check_and_plan(
    q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, rows: Rows, k: int,
    out: torch.Tensor | None, scratch: torch.Tensor | None, scratch_bytes: int,
) -> tuple[PagedTopK, bool]:  # fmt: skip
    """The plan, and whether any input must be copied. Checks read layouts only, so each passes only once."""
    operands = _operands(q_fp8, weights, cache, rows)
    out = checks.indices_output(out, len(rows), k, cache.device)
    checks.check_flags(after_prepare=rows.settled)
    row_bytes = row_bytes_of(rows.capacity(cache))
    checks.check_integer("scratch_bytes", scratch_bytes, row_bytes, MAX_SCRATCH_BYTES)
    if scratch is not None:
        scratch_bytes = min(scratch_bytes, checks.check_scratch(scratch, row_bytes, cache.device).nbytes)
    dense_rows = rows.dense()
    copies = dense_rows is not rows or operands.queries is not q_fp8 or operands.weights is not weights
    return PagedTopK(dense_rows, operands, out, target_of(cache.device), scratch_bytes), copies


def topk_paged(
    q_fp8: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor,
    block_table: torch.Tensor, lengths: torch.Tensor, k: int, *,
    requests: torch.Tensor | None = None, out: torch.Tensor | None = None, rows_per_request: int = 1,
    slot_table: torch.Tensor | None = None, offsets: torch.Tensor | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES, scratch: torch.Tensor | None = None,
    after_prepare: bool = False,
) -> torch.Tensor:  # fmt: skip
    """`select_topk` of `score_paged`, with at most `scratch_bytes` of scores alive at a time.

    With `slot_table`, shaped like `block_table` and usually that same tensor, position p is
    returned as the physical slot `slot_table[request, p // 64] * 64 + p % 64`. With `offsets`,
    it is returned as `p + offsets[row]`. Either way the order stays that of the positions.
    A result that is negative or beyond int32 becomes -1, and counts in `bad_slots`.

    With fp32 `scratch`, the scores go there instead of into new memory. Calls and graphs that run
    one after the other can share it; those that may overlap must not.

    `after_prepare` promises that `lengths`, `requests` and `block_table` were written before the
    last `prepare` on this stream. The scorer then plans its work while that kernel still runs.
    """
    rows = Rows(block_table, lengths, requests, rows_per_request, slot_table, offsets, settled=after_prepare)
    plan, copies = _check_and_plan(q_fp8, weights, cache, rows, k, out, scratch, scratch_bytes)
    if copies:
        q_fp8, weights, rows = dense(q_fp8), dense(weights), rows.dense()
    if out is None:
        out = weights.new_empty((weights.shape[0], k), dtype=torch.int32)
    plan(rows, Operands(q_fp8, weights, cache), out, scratch)
    return out


def sparse_attention(
    q_latent: torch.Tensor, q_rope: torch.Tensor, keys: torch.Tensor, indices: torch.Tensor, scale: float, *,
    values: torch.Tensor | None = None, block_table: torch.Tensor | None = None,
    requests: torch.Tensor | None = None, cache_scale: float = 1.0, split: bool | None = None,
) -> torch.Tensor:  # fmt: skip
    """bf16 [rows, heads, 512]: each row's attention over the tokens in `indices`. An empty row gives zeros.

    Indices are slots of `keys`, or with `block_table` positions in request `requests[row]`. Negative
    ones are skipped, and a row has at most 8195. `split` gives a row several programs,
    which changes only the speed.
    """
    device = kernel_device("q_latent", q_latent)
    rows, heads, _ = check_tensor(
        "q_latent", q_latent, ("rows", "heads", LATENT_DIM), (torch.bfloat16,), device
    ).shape
    checks.check_heads("q_latent", heads)
    check_tensor("q_rope", q_rope, (rows, heads, LATENT_ROPE_DIM), (torch.bfloat16,), device)
    checks.check_latents(keys, values, device)
    check_tensor("indices", indices, (rows, "k"), INTEGERS, device)
    checks.check_integer("The width of indices", indices.shape[1], 1, MAX_ATTENDED)
    if block_table is not None:
        check_tensor(
            "block_table", block_table, (rows if requests is None else "requests", "pages"), INTEGERS, device
        )
        if rows and not block_table.numel():
            raise ValueError("block_table must name at least one page.")
    if requests is not None:
        if block_table is None:
            raise ValueError("requests needs a block_table.")
        check_tensor("requests", requests, (rows,), INTEGERS, device)
    checks.check_number("scale", scale)
    checks.check_number("cache_scale", cache_scale)
    checks.check_flags(split=False if split is None else split)
    attended = attend(
        q_latent, q_rope, keys, indices, scale, target_of(device),
        values=values, block_table=block_table, requests=requests, cache_scale=cache_scale, in_parts=split,
    )  # fmt: skip
    return without_backward("sparse_attention", attended, q_latent, q_rope, keys, values)
