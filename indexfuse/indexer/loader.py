"""Copying one layer's checkpoint tensors into a module, in one call or in many."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from indexfuse.indexer.checks import FLOATS
from indexfuse.indexer.names import SGLANG_COMPRESSOR, Role, Targets, parse_name
from indexfuse.indexer.weights import CODES, CheckpointError, dequantize_blocks, scale_grid

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

# A block's largest code is above this, and no trained weight is.
LARGEST_WEIGHT = 64


class _Piece(NamedTuple):
    name: str
    layer: str
    tensor: torch.Tensor


# A tensor's values, its scales, or both.
_Pieces = dict[Role, _Piece]


class WeightLoader:
    """Copies named tensors into fixed destinations, so that captured graphs see the new values.

    A quantised matrix and its scales may arrive in either order, and in different calls. The first of two
    such halves may be left from a load that stopped, so both are kept until the module runs: a newer half
    then replaces it.
    """

    def __init__(self) -> None:
        self._halves: dict[Targets, _Pieces] = {}
        self._sources: dict[str, tuple[str, str]] = {}

    def finish(self) -> None:
        """Raises unless what has arrived is whole, and one layer's."""
        if alone := [
            piece.name for pieces in self._halves.values() if len(pieces) == 1 for piece in pieces.values()
        ]:
            raise CheckpointError(
                f"{', '.join(alone)} arrived alone. A quantised matrix needs its scales, and the reverse."
            )
        _require_one_layer(self._sources.values())
        _refuse_reordered_bias([name for name, _ in self._sources.values()])
        self._halves.clear()

    def load(self, tensors: NamedTensors, destinations: Mapping[str, torch.Tensor]) -> set[str]:
        """Returns the destinations written. If any tensor is refused, nothing is written."""
        halves: dict[Targets, _Pieces] = {}
        ready: dict[str, _Piece] = {}
        for targets, new in _read(tensors, destinations).items():
            earlier = self._halves.get(targets, {})
            if Role.VALUES in new and new[Role.VALUES].tensor.dtype in FLOATS:
                whole = _unquantised(new, earlier)
            else:
                if len(new) == 1:
                    new = halves[targets] = _paired(new, earlier)
                if len(new) == 1:
                    continue
                codes, scales = new[Role.VALUES], new[Role.SCALES]
                whole = codes._replace(tensor=dequantize_blocks(codes.tensor, scales.tensor))
            parts = whole.tensor.split([len(destinations[target]) for target in targets])
            ready |= {target: whole._replace(tensor=part) for target, part in zip(targets, parts, strict=True)}

        with torch.no_grad():
            for target, piece in ready.items():
                destinations[target].copy_(piece.tensor)
                self._sources[target] = (piece.name, piece.layer)
        self._halves = {
            targets: pieces for targets, pieces in self._halves.items() if not ready.keys() >= set(targets)
        } | halves
        return set(ready)


def _unquantised(new: _Pieces, earlier: _Pieces) -> _Piece:
    """Scales from an earlier call are stale, unless these values are their codes, cast to a wider type."""
    values, scales = new[Role.VALUES], new.get(Role.SCALES)
    is_large = values.tensor.ndim == 2 and bool(values.tensor.abs().max() > LARGEST_WEIGHT)
    if scales is None and is_large:
        scales = earlier.get(Role.SCALES)
    if scales is not None:
        raise CheckpointError(
            f"{scales.name} came with {values.name}, which is {values.tensor.dtype}, not FP8."
        )
    if is_large and any(values.tensor.equal(values.tensor.to(each).to(values.tensor.dtype)) for each in CODES):
        raise CheckpointError(
            f"{values.name} holds quantised codes, cast. Load them as saved, with their scales."
        )
    return values


def _paired(new: _Pieces, earlier: _Pieces) -> _Pieces:
    both = earlier | new
    return both if len({piece.layer for piece in both.values()} - {""}) <= 1 else new


def _require_one_layer(names_and_layers: Iterable[tuple[str, str]]) -> None:
    names = list({layer: name for name, layer in names_and_layers if layer}.values())
    if len(names) > 1:
        raise CheckpointError(
            f"{names[0]} and {names[1]} belong to different layers. Load one layer's tensors."
        )


def _read(tensors: NamedTensors, destinations: Mapping[str, torch.Tensor]) -> dict[Targets, _Pieces]:
    """One call's tensors, checked and copied."""
    arrived: dict[Targets, _Pieces] = {}
    claimed: dict[tuple[str, Role], str] = {}
    layers: dict[str, str] = {}
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        layer, role, targets = parse_name(name, destinations)
        layers[name] = layer
        _require_one_layer(layers.items())
        for target in targets:
            if (target, role) in claimed:
                raise CheckpointError(f"{claimed[target, role]} and {name} are both for {target}.")
        parts = [destinations[target] for target in targets]
        if (checked := _checked(name, role, tensor, parts)) is not None:
            claimed |= {(target, role): name for target in targets}
            # Loaders may reuse a tensor's memory for the next one.
            copy = checked.detach().to(parts[0].device, copy=True)
            arrived.setdefault(targets, {})[role] = _Piece(name, layer, copy)
    _refuse_reordered_bias(layers)
    return arrived


def _refuse_reordered_bias(names: Collection[str]) -> None:
    for name in names:
        if name.endswith(SGLANG_COMPRESSOR) and (ape := name.replace("wkv_gate.weight", "ape")) in names:
            raise CheckpointError(
                f"{ape} came with {name}, so SGLang may have reordered it. "
                "Load it from the original checkpoint, under its full name there."
            )


def _checked(name: str, role: Role, tensor: object, parts: list[torch.Tensor]) -> torch.Tensor | None:
    """The values, or the scales as a grid. None for a tensor that has no effect."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_meta:
        raise CheckpointError(f"{name} is a meta tensor, which holds no values.")
    if parts[0].is_meta:
        raise CheckpointError(f"{name} cannot be loaded into a module on the meta device. Call to_empty first.")
    rows, rest = [len(part) for part in parts], parts[0].shape[1:]
    if role is Role.VALUES:
        if tensor.dtype not in FLOATS and not (tensor.dtype in CODES and rest):
            raise CheckpointError(
                f"{name} is {tensor.dtype}. Only bf16, fp16, fp32 and scaled e4m3 or int8 can be loaded."
            )
        if list(tensor.shape) != (shape := [sum(rows), *rest]):
            raise CheckpointError(f"{name} has shape {list(tensor.shape)}, but the config asks for {shape}.")
        return tensor
    if not rest:
        raise CheckpointError(f"{name} belongs to a norm, which cannot be quantised.")
    if role is Role.ZERO_POINT and tensor.float().any():
        raise CheckpointError(f"{name} is not zero. Only symmetric quantisation can be loaded.")
    return scale_grid(name, tensor, rows, rest[0]) if role is Role.SCALES else None
