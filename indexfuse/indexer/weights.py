"""Quantised matrices and their scales: which forms can be read, and how."""

from collections.abc import Sequence

import torch

BLOCK = 128
SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale")
CODES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8)
# MXFP8 has a scale for each 32 values of a row, and tools save its exponent as a byte.
MX_GROUP = 32


class CheckpointError(ValueError):
    """A checkpoint tensor has a name, a shape or a format that the indexer cannot load."""


def check_block_scales(name: str, scales: torch.Tensor, matrix_shape: tuple[int, ...]) -> None:
    blocks = [-(-size // BLOCK) for size in matrix_shape]
    if list(scales.shape) != blocks or not scales.dtype.is_floating_point:
        raise CheckpointError(
            f"{name} is {scales.dtype} {list(scales.shape)}. Only floating-point scales of shape "
            f"{blocks}, one for each {BLOCK} x {BLOCK} block, can be loaded; unpack others first."
        )


def dequantize_blocks(matrix: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`scales` is a grid: of 128 x 128 blocks, whose last may be partial, or of any that divide the matrix."""
    spread = scales.to(matrix.device).float()
    for dim, (size, count) in enumerate(zip(matrix.shape, scales.shape, strict=True)):
        spread = spread.repeat_interleave(_block_size(size, count), dim)
    return matrix.float() * spread[: matrix.shape[0], : matrix.shape[1]]


def _block_size(size: int, count: int) -> int:
    """Zero if `count` blocks cannot cover `size`."""
    if count == -(-size // BLOCK):
        return BLOCK
    return size // count if count and size % count == 0 else 0


def scale_grid(name: str, scales: torch.Tensor, part_rows: Sequence[int], columns: int) -> torch.Tensor:
    """Any tool's scales as a grid for `dequantize_blocks`. A merged matrix has several `part_rows`."""
    rows = sum(part_rows)
    is_exponents = scales.dtype == torch.uint8 and scales.shape == (rows, columns / MX_GROUP)
    if not (is_exponents or scales.dtype.is_floating_point):
        raise CheckpointError(f"{name} is {scales.dtype} {list(scales.shape)}. Unpack such scales first.")
    grid = (scales.view(torch.float8_e8m0fnu) if is_exponents else scales).float()
    if grid.numel() == 1 or grid.shape == (rows,):
        grid = grid.reshape(-1, 1)
    elif grid.shape == (len(part_rows),):
        grid = grid.repeat_interleave(torch.tensor(part_rows, device=grid.device))[:, None]
    elif grid.ndim == 4 and grid.shape[1::2] == (1, 1):
        # ModelOpt keeps the dimensions inside a block.
        grid = grid[:, 0, :, 0]
    if grid.ndim != 2 or not all(map(_block_size, (rows, columns), grid.shape)):
        raise CheckpointError(
            f"{name} has shape {list(scales.shape)}, which is no scale for each tensor, row or block "
            f"of a {rows} x {columns} matrix."
        )
    if not (grid.isfinite() & (grid >= 0)).all():
        raise CheckpointError(f"{name} has scales that are negative or not finite.")
    return grid
