"""The offset-width rule: `index * stride` is formed in int32 only where it cannot wrap."""

import torch
import triton.language as tl


def largest_offset(tensor: torch.Tensor) -> int:
    """The distance in elements from a tensor's first element to its last."""
    if tensor.numel() == 0:
        return 0
    return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def fits_int32(*tensors: torch.Tensor) -> bool:
    return all(largest_offset(tensor) < 2**31 for tensor in tensors)


def offset_type(*tensors: torch.Tensor) -> tl.dtype:
    """The integer type to which a kernel casts an index before it multiplies by a stride."""
    return tl.int32 if fits_int32(*tensors) else tl.int64


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels follow every stride but the last, which must be 1. This copies only if it is not."""
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


def operand_view(tensor: torch.Tensor) -> torch.Tensor:
    """FP8 travels as bytes, because Triton refuses the type on older GPUs."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
