"""Operations that depend on the hardware, each with a generic twin that gives the same bytes."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from indexfuse.kernels.common.launch import INTERPRETED


def _interpreted_range(*bounds: Any, num_stages: Any = None) -> Iterator[Any]:
    # Triton 3.6's interpreter cannot turn a loaded scalar into an int under recent numpy.
    for index in range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds)):
        yield tl.full((), index, tl.int32)


device_range: Any = _interpreted_range if INTERPRETED else tl.range
loop_condition: Any = (lambda condition, disable_licm: condition) if INTERPRETED else tl.condition
_INTERPRETED = tl.constexpr(INTERPRETED)
_LOAD_HALF, _LOAD_WORD = (
    tl.constexpr(f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, $3; @p ld.global.u{bits} $0, [$1]; }}")
    for bits in (16, 32)
)


@triton.jit
def ptx(TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, arguments):
    """Instructions with side effects, and one int32 result."""
    return tl.inline_asm_elementwise(TEXT, CONSTRAINTS, arguments, dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def await_inputs(ARCH: tl.constexpr):
    """Wait for the previous kernel. Before this, a kernel touches only memory that it knows to be settled."""
    if ARCH >= 90:
        gdc_wait()


@triton.jit
def release_next_kernel(ARCH: tl.constexpr):
    """Let the next kernel start early. It still waits for our results in `await_inputs`."""
    if ARCH >= 90:
        gdc_launch_dependents()


@triton.jit
def keep_order(ARCH: tl.constexpr):
    """ptxas moves no instruction across a profiler event, which otherwise does nothing."""
    if ARCH:
        tl.inline_asm_elementwise("pmevent 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def count_bits(words, ARCH: tl.constexpr):
    if ARCH:
        counts = tl.inline_asm_elementwise(
            "popc.b32 $0, $1;", "=r,r", [words], dtype=tl.int32, is_pure=True, pack=1
        )
    else:
        counts = tl.zeros_like(words)
        for bit in tl.static_range(32):
            counts += (words >> bit) & 1
    return counts


@triton.jit
def round_to(values, TYPE: tl.constexpr):
    """From fp32, to nearest even. The interpreter's own cast to bf16 truncates."""
    if _INTERPRETED and tl.bfloat16 == TYPE:
        bits = values.to(tl.int32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)
    return values.to(TYPE)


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
def decode_fp8(codes, ARCH: tl.constexpr):
    """e4m3 bytes as an operand of `tl.dot`: FP8 where the GPU has it, else exact fp16."""
    if ARCH >= 89:
        values = codes.to(tl.float8e4nv, bitcast=True)
    else:
        wide = codes.to(tl.uint16)
        unsigned = wide & 0x7F
        bits = tl.where(unsigned == 0x7F, 0x7E00, (unsigned << 7) | ((wide & 0x80) << 8))
        values = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return values


@triton.jit
def load_fp8(base, offsets, ARCH: tl.constexpr):
    """Load and decode e4m3 bytes. Loaded as FP8, they can go straight to the tensor cores' shared memory."""
    if ARCH >= 89:
        values = tl.load(base.to(tl.pointer_type(tl.float8e4nv)) + offsets)
    else:
        values = decode_fp8(tl.load(base + offsets), ARCH)
    return values


@triton.jit
def load_operand(base, offsets, ARCH: tl.constexpr):
    """`load_fp8` for bytes, and a plain load for bf16."""
    return load_fp8(base, offsets, ARCH) if base.dtype.element_ty == tl.uint8 else tl.load(base + offsets)


@triton.jit
def load_in_place(pointers, mask, other, ARCH: tl.constexpr):
    """`tl.load` of values' bits, as int32, that leaves each with the thread that holds its pointer.

    `tl.load` chooses its own layout, and the code after it then pays to convert.
    """
    IS_HALF: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth == 16
    if ARCH:
        values = tl.inline_asm_elementwise(
            _LOAD_HALF if IS_HALF else _LOAD_WORD,
            "=&r,l,r,r",
            [pointers, mask.to(tl.int32), other],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        bits = pointers.to(tl.pointer_type(tl.uint16 if IS_HALF else tl.int32))
        values = tl.load(bits, mask=mask, other=other, volatile=True).to(tl.int32)
    return values


@triton.jit
def load_unstaged(pointers, ARCH: tl.constexpr):
    """`tl.load` of values that no running kernel writes, hidden from Triton's pipeliner.

    The pipeliner would send even a scalar through shared memory, at a barrier and two stages each.
    """
    TYPE: tl.constexpr = pointers.dtype.element_ty
    if ARCH and TYPE.primitive_bitwidth == 32:
        values = tl.inline_asm_elementwise(
            "ld.global.b32 $0, [$1];", "=r,l", [pointers], dtype=tl.int32, is_pure=True, pack=1
        ).to(TYPE, bitcast=True)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def store_in_place(pointers, values, mask, ARCH: tl.constexpr):
    """`tl.store` of 32-bit values by the threads that hold them, with no exchange through shared memory."""
    if ARCH:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2; }",
            "=r,l,r,r",
            [pointers, values.to(tl.int32, bitcast=True), mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(pointers, values, mask=mask)


@triton.jit
def dot(left, right, accumulator=None):
    """An fp32 product in which each element's bytes do not depend on the tile's size."""
    if _INTERPRETED:
        # numpy's order of summation depends on the shapes. In fp64, sums of FP8 products are exact.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        product = tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
        if accumulator is not None:
            product += accumulator
    else:
        product = tl.dot(left, right, accumulator)
    return product
