"""Checkpoint tensors to plain matrices: bf16 is copied, block-FP8 is dequantised, the rest is refused."""

from collections.abc import Iterable, Mapping

import torch

from indexfuse.indexer.checks import FLOATS

BLOCK = 128
SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale")

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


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
    spread = scales.to(matrix.device).float().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return matrix.float() * spread[: matrix.shape[0], : matrix.shape[1]]


class WeightLoader:
    """Copies named tensors into fixed destinations, so that captured graphs see the new values.

    An FP8 matrix and its scales may arrive in either order, and in different calls.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[str, torch.Tensor]] = {}

    def require_complete(self) -> None:
        if names := sorted(name for name, _ in self._waiting.values()):
            raise CheckpointError(
                f"{', '.join(names)} arrived alone. An FP8 matrix needs its scales, and the reverse."
            )

    def load(self, tensors: NamedTensors, destinations: Mapping[str, torch.Tensor]) -> set[str]:
        """Returns the destinations written. If any tensor is refused, nothing is written."""
        waiting = dict(self._waiting)
        ready: dict[str, torch.Tensor] = {}
        arrived: dict[tuple[str, bool], str] = {}
        for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
            target, is_scale = _resolve(name, tensor, destinations)
            if (target, is_scale) in arrived:
                raise CheckpointError(
                    f"{arrived[target, is_scale]} and {name} are both for {target}. Pass one layer's tensors."
                )
            arrived[target, is_scale] = name
            # Loaders may reuse a tensor's memory for the next one.
            tensor = tensor.detach().to(destinations[target].device, copy=True)
            other_name, other = waiting.pop(target, ("", None))
            if not is_scale and tensor.dtype in FLOATS:
                if other_name.endswith(SCALE_SUFFIXES):
                    # Kept, these scales would turn away every later load of this matrix.
                    self._waiting.pop(target, None)
                    raise CheckpointError(f"{other_name} came with {name}, which is {tensor.dtype}, not FP8.")
                ready[target] = tensor
            elif target in ready:
                raise CheckpointError(f"{name} came after a complete {target}, which needs no scales.")
            elif other is None or other_name.endswith(SCALE_SUFFIXES) == is_scale:
                waiting[target] = (name, tensor)
            elif name.rpartition(".")[0] != other_name.rpartition(".")[0]:
                raise CheckpointError(f"{name} and {other_name} belong to different layers.")
            else:
                ready[target] = dequantize_blocks(*((other, tensor) if is_scale else (tensor, other)))

        with torch.no_grad():
            for target, values in ready.items():
                destinations[target].copy_(values)
        self._waiting = waiting
        return set(ready)


def _resolve(name: str, tensor: torch.Tensor, destinations: Mapping[str, torch.Tensor]) -> tuple[str, bool]:
    """The destination that a tensor belongs to, and whether it holds that destination's scales."""
    module, _, suffix = name.rpartition("indexer.")[2].rpartition(".")
    is_scale = name.endswith(SCALE_SUFFIXES)
    target = f"{module}.{'weight' if is_scale else suffix}"
    if target not in destinations or (is_scale and destinations[target].ndim != 2):
        raise CheckpointError(
            f"{name} is not an indexer tensor in a known format. Expected {', '.join(destinations)}, "
            f"and {' or '.join(SCALE_SUFFIXES)} beside a block-FP8 matrix."
        )
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_meta:
        raise CheckpointError(f"{name} is a meta tensor, which holds no values.")
    shape = destinations[target].shape
    if is_scale:
        check_block_scales(name, tensor, shape)
    elif tensor.dtype not in FLOATS and (tensor.dtype != torch.float8_e4m3fn or len(shape) != 2):
        raise CheckpointError(
            f"{name} is {tensor.dtype}. Only bf16, fp16, fp32 and block-FP8 e4m3 can be loaded."
        )
    elif tensor.shape != shape:
        raise CheckpointError(f"{name} has shape {list(tensor.shape)}, but the config asks for {list(shape)}.")
    return target, is_scale
