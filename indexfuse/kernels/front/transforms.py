"""Steps applied to fp32 vectors of 128 dims while they sit in registers.

Vectors travel as four quarters, each [rows, 32]. Dims that are 32 or 64 apart then belong to one
thread, which spares half-split RoPE and two Hadamard stages their shuffles.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.primitives import encode_fp8, keep_order

HEAD_DIM = tl.constexpr(layout.HEAD_DIM)
QUARTER = tl.constexpr(layout.HEAD_DIM // 4)
FP8_MAX = tl.constexpr(layout.FP8_MAX)
AMAX_FLOOR = tl.constexpr(layout.AMAX_FLOOR)


@triton.jit
def load_parts(pointers, mask, part_stride, PARTS: tl.constexpr):
    parts = ()
    for part in tl.static_range(PARTS):
        parts = parts + (tl.load(pointers + part * part_stride, mask=mask),)  # type: ignore  # noqa: RUF005
    return parts


@triton.jit
def add_parts(parts):
    total = parts[0].to(tl.float32)
    for index in tl.static_range(1, len(parts)):
        total += parts[index]
    return total


@triton.jit
def load_quarters(rows, mask, part_stride, PARTS: tl.constexpr, ARCH: tl.constexpr):
    pointers = rows + tl.arange(0, QUARTER)[None, :]
    quarters = [load_parts(pointers + index * QUARTER, mask, part_stride, PARTS) for index in (0, 1, 2, 3)]
    if PARTS > 1:
        # All loads leave together. ptxas would send them in batches, and wait for each.
        keep_order(ARCH)
    return [add_parts(parts) for parts in quarters]


@triton.jit
def _partners(quarter, DISTANCE: tl.constexpr):
    """`quarter[:, d ^ DISTANCE]`. As an integer sum, it becomes register moves or one shuffle."""
    ROWS: tl.constexpr = quarter.shape[0]
    pairs = tl.reshape(quarter.to(tl.int32, bitcast=True), (ROWS, QUARTER // (2 * DISTANCE), 2, DISTANCE))
    swapped = tl.sum(pairs, axis=2, keep_dims=True) - pairs
    return tl.reshape(swapped, (ROWS, QUARTER)).to(tl.float32, bitcast=True)


@triton.jit
def layer_norm(vectors, weight, bias, eps):
    a, b, c, d = vectors
    mean = tl.sum((a + b) + (c + d), axis=1, keep_dims=True) / HEAD_DIM
    a, b, c, d = a - mean, b - mean, c - mean, d - mean
    scale = tl.rsqrt(tl.sum((a * a + b * b) + (c * c + d * d), axis=1, keep_dims=True) / HEAD_DIM + eps)
    centred = (a, b, c, d)
    return [centred[index] * scale * weight[index] + bias[index] for index in (0, 1, 2, 3)]


@triton.jit
def rms_norm(vectors, weight, eps):
    a, b, c, d = vectors
    scale = tl.rsqrt(tl.sum((a * a + b * b) + (c * c + d * d), axis=1, keep_dims=True) / HEAD_DIM + eps)
    return [vectors[index] * scale * weight[index] for index in (0, 1, 2, 3)]


@triton.jit
def in_table(positions, max_positions):
    return (positions >= 0) & (positions < max_positions)


@triton.jit
def table_row(positions, max_positions):
    """A row that is safe to read. What is rotated by a stand-in must be stored as NaN."""
    return tl.where(in_table(positions, max_positions), positions, 0)


@triton.jit
def _quarter_angles(
    table_rows, INDEX: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, COMPLEX: tl.constexpr
):
    PAIRS: tl.constexpr = QUARTER // 2 if INTERLEAVED else QUARTER
    cosines = table_rows + (INDEX * PAIRS + tl.arange(0, PAIRS)[None, :]) % (ROPE_DIM // 2) * (1 + COMPLEX)
    return tl.load(cosines).to(tl.float32), tl.load(cosines + (1 if COMPLEX else ROPE_DIM // 2)).to(tl.float32)


@triton.jit
def load_angles(table_rows, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, COMPLEX: tl.constexpr = False):
    """`table_rows` points at each vector's cosines, then sines, or with COMPLEX at pairs of both.

    What `rope` does not use is never loaded.
    """
    return [_quarter_angles(table_rows, index, ROPE_DIM, INTERLEAVED, COMPLEX) for index in (0, 1, 2, 3)]


@triton.jit
def _rotate(vectors, angles, INDEX: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr):
    HALF: tl.constexpr = ROPE_DIM // 2
    quarter = vectors[INDEX]
    if INDEX * QUARTER < ROPE_DIM:
        cos, sin = angles[INDEX]
        dims = INDEX * QUARTER + tl.arange(0, QUARTER)[None, :]
        if INTERLEAVED:
            even, odd = tl.split(tl.reshape(quarter, (quarter.shape[0], QUARTER // 2, 2)))
            pairs = tl.join(tl.fma(even, cos, odd * -sin), tl.fma(odd, cos, even * sin))
            rotated = tl.reshape(pairs, quarter.shape)
        else:
            partners = _partners(quarter, HALF) if HALF < QUARTER else vectors[(HALF // QUARTER) ^ INDEX]
            rotated = tl.fma(quarter, cos, partners * tl.where((dims & HALF) == 0, -sin, sin))
        quarter = tl.where(dims < ROPE_DIM, rotated, quarter) if ROPE_DIM < QUARTER else rotated
    return quarter


@triton.jit
def rope(vectors, angles, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, LAST: tl.constexpr = False):
    """Rotate the first ROPE_DIM dims, or the last."""
    tl.static_assert(not LAST or ROPE_DIM == 2 * QUARTER)
    SHIFT: tl.constexpr = 2 if LAST else 0
    shifted = [vectors[index ^ SHIFT] for index in (0, 1, 2, 3)]
    return [_rotate(shifted, angles, index ^ SHIFT, ROPE_DIM, INTERLEAVED) for index in (0, 1, 2, 3)]


@triton.jit
def _hadamard_32(quarter):
    dims = tl.arange(0, QUARTER)[None, :]
    for stage in tl.static_range(5):
        quarter = quarter * tl.where((dims & (1 << stage)) == 0, 1.0, -1.0) + _partners(quarter, 1 << stage)
    return quarter


@triton.jit
def hadamard(vectors):
    a, b, c, d = [_hadamard_32(quarter) for quarter in vectors]
    a, b, c, d = a + b, a - b, c + d, c - d
    return [quarter * HEAD_DIM**-0.5 for quarter in (a + c, b + d, a - c, b - d)]


@triton.jit
def fp8_scales(amax, POW2_SCALES: tl.constexpr):
    scales = tl.div_rn(tl.maximum(amax, AMAX_FLOOR), FP8_MAX)
    if POW2_SCALES:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def store_fp8(vectors, valid, rows, mask, POW2_SCALES: tl.constexpr, ARCH: tl.constexpr):
    """Store the vectors as e4m3 bytes, and return the fp32 scale of each. Both are NaN unless `valid`."""
    a, b, c, d = [tl.abs(quarter) for quarter in vectors]
    scales = fp8_scales(tl.max(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)), axis=1), POW2_SCALES)
    scales = tl.where(valid, scales, float("nan"))
    inverse = tl.div_rn(1.0, scales)[:, None]
    pointers = rows + tl.arange(0, QUARTER)[None, :]
    for index in tl.static_range(4):
        tl.store(pointers + index * QUARTER, encode_fp8(vectors[index] * inverse, ARCH), mask=mask)
    return scales
