"""Checks of the public functions' and modules' arguments. Nothing behind those checks again.

They read shapes, dtypes and devices only, so they never wait for the GPU.
"""

import math

import torch

from indexfuse.kernels.common import layout
from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.launch import has_kernels
from indexfuse.kernels.common.layout import HEAD_DIM, MAX_HEADS, MAX_KEYS, MAX_TOP_K, PAGE_BYTES
from indexfuse.kernels.common.rows import Rows

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PLAIN_KEYS = (torch.bfloat16, torch.float8_e4m3fn)
INTEGERS = (torch.int32, torch.int64)

_LATENT_WIDTHS = {
    **dict.fromkeys(PLAIN_KEYS, layout.LATENT_DIM + layout.LATENT_ROPE_DIM),
    torch.uint8: layout.SCALED_LATENT_BYTES,
}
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
    return dense(check_tensor(name, tensor, shape, dtypes, device))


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
    check_integer("The number of keys in a page of cache", checked.shape[1], 1, layout.MAX_PAGE_KEYS)
    return checked


def check_scratch(scratch: object, least_bytes: int, device: torch.device) -> torch.Tensor:
    checked = check_output("scratch", scratch, ("scores",), torch.float32, device)
    if checked.nbytes < least_bytes or checked.data_ptr() % 16:
        raise ValueError(f"scratch must start at a multiple of 16 bytes, and have at least {least_bytes}.")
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


def check_table(block_table: object, cache: torch.Tensor) -> torch.Tensor:
    checked = check_tensor("block_table", block_table, ("requests", "pages"), INTEGERS, cache.device)
    check_keys("block_table", checked.shape[1] * layout.keys_per_page(cache.shape))
    return checked


def check_rows(rows: Rows, count: int, cache: torch.Tensor) -> None:
    table = check_table(rows.block_table, cache)
    check_tensor("lengths", rows.lengths, (count,), INTEGERS, cache.device)
    check_integer("rows_per_request", rows.rows_per_request, 1, MAX_KEYS)
    if rows.requests is not None:
        check_tensor("requests", rows.requests, (count,), INTEGERS, cache.device)
        if rows.rows_per_request != 1:
            raise ValueError("Pass requests or rows_per_request, not both.")
    elif len(table) * rows.rows_per_request < count:
        raise ValueError(
            f"block_table has {len(table)} rows, too few for {count} query rows. "
            "Pass requests if query rows share a row of the table."
        )
    if rows.slot_table is not None:
        if rows.offsets is not None:
            raise ValueError("Pass slot_table or offsets, not both.")
        if layout.keys_per_page(cache.shape) != layout.PAGE_SIZE:
            raise ValueError(f"slot_table needs pages of {layout.PAGE_SIZE} keys, not {cache.shape[1]}.")
        check_tensor("slot_table", rows.slot_table, tuple(table.shape), INTEGERS, cache.device)
    if rows.offsets is not None:
        check_tensor("offsets", rows.offsets, (count,), INTEGERS, cache.device)


def check_latents(keys: object, values: object, device: torch.device) -> None:
    dtype = keys.dtype if isinstance(keys, torch.Tensor) else torch.bfloat16
    keys = check_tensor(
        "keys", keys, ("pages", "slots", _LATENT_WIDTHS.get(dtype, "width")), tuple(_LATENT_WIDTHS), device
    )
    if keys.numel() == 0 or keys.stride(2) != 1:
        raise ValueError("keys must have at least one slot, and a contiguous last dimension.")
    if dtype == torch.uint8 and any(address % 4 for address in (keys.data_ptr(), *keys.stride()[:2])):
        raise ValueError("keys' slots must start at multiples of 4 bytes, for their fp32 scales.")
    if values is not None:
        if dtype == torch.uint8:
            raise ValueError("values must be None for keys in the scaled format, which hold them.")
        values = check_tensor("values", values, (*keys.shape[:2], layout.LATENT_DIM), (dtype,), device)
        if values.stride(2) != 1:
            raise ValueError("values must have a contiguous last dimension.")
