"""Steps applied to a tile of fp32 vectors, [rows, 128], while it sits in registers."""

import triton
import triton.language as tl

from indexfuse.kernels import layout
from indexfuse.kernels.primitives import encode_fp8

HEAD_DIM = tl.constexpr(layout.HEAD_DIM)
FP8_MAX = tl.constexpr(layout.FP8_MAX)
AMAX_FLOOR = tl.constexpr(layout.AMAX_FLOOR)


@triton.jit
def _partners(vectors, DISTANCE: tl.constexpr):
    """`vectors[:, d ^ DISTANCE]`. As an integer sum, it becomes register moves and shuffles."""
    ROWS: tl.constexpr = vectors.shape[0]
    bits = vectors.to(tl.int32, bitcast=True)
    pairs = tl.reshape(bits, (ROWS, HEAD_DIM // (2 * DISTANCE), 2, DISTANCE))
    swapped = tl.sum(pairs, axis=2, keep_dims=True) - pairs
    return tl.reshape(swapped, (ROWS, HEAD_DIM)).to(tl.float32, bitcast=True)


@triton.jit
def layer_norm(vectors, weight, bias, eps):
    dims = tl.arange(0, HEAD_DIM)[None, :]
    centred = vectors - tl.sum(vectors, axis=1, keep_dims=True) / HEAD_DIM
    variance = tl.sum(centred * centred, axis=1, keep_dims=True) / HEAD_DIM
    normalised = centred * tl.rsqrt(variance + eps)
    return normalised * tl.load(weight + dims).to(tl.float32) + tl.load(bias + dims).to(tl.float32)


@triton.jit
def rope(vectors, table_rows, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Rotate the first ROPE_DIM dims. `table_rows` points at each vector's cosines, then sines."""
    HALF: tl.constexpr = ROPE_DIM // 2
    DISTANCE: tl.constexpr = 1 if INTERLEAVED else HALF
    dims = tl.arange(0, HEAD_DIM)[None, :]
    frequency = (dims // 2 if INTERLEAVED else dims) % HALF
    cos = tl.load(table_rows + frequency).to(tl.float32)
    sin = tl.load(table_rows + HALF + frequency).to(tl.float32)
    signed_sin = tl.where((dims & DISTANCE) == 0, -sin, sin)
    rotated = tl.fma(vectors, cos, _partners(vectors, DISTANCE) * signed_sin)
    return tl.where(dims < ROPE_DIM, rotated, vectors)


@triton.jit
def hadamard(vectors):
    dims = tl.arange(0, HEAD_DIM)[None, :]
    for stage in tl.static_range(7):
        sign = tl.where((dims & (1 << stage)) == 0, 1.0, -1.0)
        vectors = vectors * sign + _partners(vectors, 1 << stage)
    return vectors * HEAD_DIM**-0.5


@triton.jit
def quantize(vectors, POW2_SCALES: tl.constexpr, ARCH: tl.constexpr):
    """e4m3 bytes [rows, 128] and one fp32 scale a row."""
    scales = tl.div_rn(tl.maximum(tl.max(tl.abs(vectors), axis=1), AMAX_FLOOR), FP8_MAX)
    if POW2_SCALES:
        bits = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scales = bits.to(tl.float32, bitcast=True)
    return encode_fp8(vectors * tl.div_rn(1.0, scales)[:, None], ARCH), scales
