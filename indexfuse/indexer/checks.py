"""Argument checks. They read shapes, dtypes and devices only, so they never wait for the GPU."""

import math

import torch

from indexfuse.kernels.common.launch import has_kernels
from indexfuse.kernels.common.layout import HEAD_DIM, MAX_HEADS, MAX_KEYS, MAX_TOP_K, PAGE_BYTES

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PLAIN_KEYS = (torch.bfloat16, torch.float8_e4m3fn)
INTEGERS = (torch.int32, torch.int64)

Shape = tuple[int | str, ...]


def kernel_device(name: str, tensor: object) -> torch.device:
    """The device of a call's first tensor, which all the others must share."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if not has_kernels(tensor.device):
        raise ValueError(
            f"{name} is on {tensor.device}. The kernels need GPU tensors, or CPU tensors with "
            "TRITON_INTERPRET=1 set before Triton is imported."
        )
    return tensor.device


def check_tensor(
    name: str, tensor: object, shape: Shape, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> torch.Tensor:
    """A string in `shape` names a size that may have any value."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}.")
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        wanted_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted_shape}], not {list(tensor.shape)}.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}.")
    return tensor


def check_input(
    name: str, tensor: object, shape: Shape, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> torch.Tensor:
    """The checked tensor, copied only if its last dimension is strided."""
    checked = check_tensor(name, tensor, shape, dtypes, device)
    return checked if checked.stride(-1) == 1 else checked.contiguous()


def check_output(
    name: str, tensor: object, shape: Shape, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    checked = check_tensor(name, tensor, shape, (dtype,), device)
    width = checked.shape[-1]
    strided = width > 1 and checked.stride(-1) != 1
    overlapping = checked.ndim > 1 and checked.shape[0] > 1 and checked.stride(0) < width
    if checked.numel() and (strided or overlapping):
        raise ValueError(
            f"{name} must have contiguous rows that do not overlap, not strides {checked.stride()}."
        )
    return checked


def check_cache(cache: object, device: torch.device) -> torch.Tensor:
    checked = check_output("cache", cache, ("pages", PAGE_BYTES), torch.uint8, device)
    if checked.shape[0] == 0:
        raise ValueError("cache must have at least one page.")
    if checked.data_ptr() % 4 or checked.stride(0) % 4:
        raise ValueError("cache pages must start at multiples of 4 bytes, for their fp32 scales.")
    return checked


def check_plain_cache(cache: object, device: torch.device) -> torch.Tensor:
    checked = check_tensor("cache", cache, ("pages", "keys", HEAD_DIM), PLAIN_KEYS, device)
    if checked.numel() == 0 or not checked[0].is_contiguous():
        raise ValueError("cache must have at least one page, and each page must be contiguous.")
    return checked


def check_integer(name: str, value: object, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be between {lowest} and {highest}, not {value}.")


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}.")


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}.")


def check_heads(name: str, heads: int) -> None:
    check_integer(f"The number of heads in {name}", heads, 1, MAX_HEADS)


def check_keys(name: str, keys: int) -> None:
    check_integer(f"The number of keys in a row of {name}", keys, 0, MAX_KEYS)


def indices_output(out: object, rows: int, k: int, device: torch.device) -> torch.Tensor:
    check_integer("k", k, 1, MAX_TOP_K)
    if out is None:
        return torch.empty(rows, k, dtype=torch.int32, device=device)
    return check_output("out", out, (rows, k), torch.int32, device)
