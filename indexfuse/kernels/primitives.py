"""Operations that depend on the hardware, each with a portable twin that gives the same bytes."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from indexfuse.kernels.launch import INTERPRETED


def _interpreted_range(*bounds: Any, num_stages: Any = None) -> Iterator[Any]:
    # Triton 3.6's interpreter cannot turn a loaded scalar into an int under recent numpy.
    for index in range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds)):
        yield tl.full((), index, tl.int32)


device_range: Any = _interpreted_range if INTERPRETED else tl.range
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def await_inputs(ARCH: tl.constexpr):
    """Wait for the previous kernel. Every kernel calls this before it touches global memory."""
    if ARCH >= 90:
        gdc_wait()


@triton.jit
def release_next_kernel(ARCH: tl.constexpr):
    """Let the next kernel start early. It still waits for our results in `await_inputs`."""
    if ARCH >= 90:
        gdc_launch_dependents()


@triton.jit
def encode_fp8(values, ARCH: tl.constexpr):
    """fp32 to e4m3 bytes: round to nearest even, saturate, keep NaN."""
    if ARCH >= 90:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        magnitude = tl.abs(values)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Floats near 2^14 are 2^-9 apart, like e4m3's subnormals, so the addition rounds for us.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        unsigned = tl.where(magnitude < 0.015625, subnormal, tl.minimum(normal, 0x7E))
        unsigned = tl.where(values != values, 0x7F, unsigned)
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (unsigned | sign).to(tl.uint8)
    return codes


@triton.jit
def load_fp8(base, offsets, ARCH: tl.constexpr):
    """Load e4m3 bytes as an operand of `tl.dot`: FP8 where the GPU has it, else exact fp16."""
    if ARCH >= 89:
        values = tl.load(base.to(tl.pointer_type(tl.float8e4nv)) + offsets)
    else:
        codes = tl.load(base + offsets).to(tl.uint16)
        unsigned = codes & 0x7F
        bits = tl.where(unsigned == 0x7F, 0x7E00, (unsigned << 7) | ((codes & 0x80) << 8))
        values = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return values


@triton.jit
def dot(left, right):
    """An fp32 product in which each element's bytes do not depend on the tile's size."""
    if _INTERPRETED:
        # numpy's order of summation depends on the shapes. In fp64, sums of FP8 products are exact.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        product = tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
    else:
        product = tl.dot(left, right)
    return product
