"""What differs between devices, and the one place where kernels are declared and launched."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from packaging.version import Version

from indexfuse.kernels.common.addressing import operand_view
from indexfuse.kernels.common.counters import counter_storage

INTERPRETED: bool = triton.knobs.runtime.interpret
# Gluon and a binary's launcher change between releases. In later ones we use neither.
KNOWN_TRITON = Version(triton.__version__).release[:2] <= (3, 9)

# `torch.cuda.current_device` takes four more calls to get here. A build for the CPU binds nothing.
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)

_kernels: list[Any] = []


@dataclass(frozen=True)
class Target:
    """`arch` is the CUDA compute capability, such as 90. Zero selects every generic twin."""

    arch: int
    multiprocessors: int

    def as_ampere(self) -> "Target":
        """An A100's tilings and twins for any NVIDIA GPU: no FP8 instruction, no dependent launch."""
        return Target(min(self.arch, 80), self.multiprocessors)


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (INTERPRETED and device.type == "cpu")


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED or device.type != "cuda":
        return Target(arch=0, multiprocessors=2)
    properties = torch.cuda.get_device_properties(device)
    arch = 0 if torch.version.hip else properties.major * 10 + properties.minor
    return Target(arch, properties.multi_processor_count)


def kernel(*, aligned: tuple[str, ...] = (), jit: Any = triton.jit) -> Callable[[Callable[..., None]], Any]:
    """Like `triton.jit`, but specialises only on the pointers and strides named in `aligned`.

    By default Triton compiles again when an integer becomes 1 or a multiple of 16, or a pointer
    changes its alignment. In a server that is a stall on the request path.
    """

    def declare(function: Callable[..., None]) -> Any:
        unspecialised = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if name not in aligned and parameter.annotation is not tl.constexpr
        ]
        _kernels.append(jit(function, do_not_specialize=unspecialised))
        return _kernels[-1]

    return declare


def compiled_variants() -> int:
    """How many variants of our kernels this process has compiled, or loaded from Triton's cache."""
    caches = (cache for function in _kernels for cache in getattr(function, "device_caches", {}).values())
    return sum(len(variants) for variants, *_ in caches)


class Place(NamedTuple):
    """An argument that points `offset` elements into the tensor that each call brings under this name."""

    name: str
    offset: int = 0


class Temporary(NamedTuple):
    """An argument that points to int32 cells, which only this launch uses."""

    cells: int


class Launch:
    """A kernel with its grid and arguments. One that is not given is the `Place` of its own name.

    Triton takes longer to choose a binary than to start it, so it is asked only once. Every call
    must therefore bring tensors of the same layouts. Grids have one dimension, because the other
    axes stop at 65535 programs.
    """

    def __init__(
        self, function: Any, target: Target, programs: int, device: torch.device, /, **arguments: Any
    ) -> None:
        self._function, self._programs, self._device = function, programs, device
        # Fusion is stated, because Triton's default changes in 3.10.
        self.arguments = {**arguments, "ARCH": target.arch, "enable_fp_fusion": True}
        if target.arch >= 90:
            self.arguments["launch_pdl"] = True
        if not target.arch:
            self.arguments.pop("maxnreg", None)
        if "counters" in function.arg_names:
            self.arguments["counters"] = counter_storage(device)
        self.arguments |= {name: Place(name) for name in function.arg_names if name not in self.arguments}
        self._bound: Callable[[Mapping[str, Any]], bool] | None = None

    def __call__(self, tensors: Mapping[str, Any] = MappingProxyType({})) -> None:
        if self._bound is not None and self._bound(tensors):
            return
        values = {name: self._value(argument, tensors) for name, argument in self.arguments.items()}
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            compiled = self._function[(self._programs,)](**values)
        if tensors and compiled is not None and KNOWN_TRITON and not INTERPRETED:
            arguments = [self.arguments[name] for name in self._function.arg_names]
            self._bound = _bind(compiled, self._programs, self._device, arguments, tensors)

    def _value(self, argument: Any, tensors: Mapping[str, Any]) -> Any:
        if type(argument) is Temporary:
            return torch.empty(argument.cells, dtype=torch.int32, device=self._device)
        if type(argument) is not Place:
            return argument
        if (tensor := tensors[argument.name]) is None:
            return None
        if argument.offset:
            tensor = tensor.as_strided((1,), (1,), tensor.storage_offset() + argument.offset)
        return operand_view(tensor)


def _constant(argument: Any) -> Any:
    """Given a tensor instead of its address, the launcher would ask the driver about it every time."""
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    return None if type(argument) is Place else argument


def _bind(
    compiled: Any, programs: int, device: torch.device, arguments: list[Any], first: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], bool]:
    """Starts what Triton chose for the `first` tensors on later ones, unless another GPU is current."""
    run, stream_of, gpu = compiled.run, triton.runtime.driver.active.get_current_stream, device.index
    # The launcher's own arguments come first. The fourth is the stream, and the last three are for hooks.
    head = [programs, 1, 1, None, compiled.function, compiled.packed_metadata, None, None, None]
    constants, numbered = head + [_constant(each) for each in arguments], [*enumerate(arguments, len(head))]
    places = [
        (index, each.name, each.offset * first[each.name].itemsize)
        for index, each in numbered
        if type(each) is Place and first[each.name] is not None
    ]
    temporaries = [(index, each.cells) for index, each in numbered if type(each) is Temporary]

    def start(tensors: Mapping[str, Any]) -> bool:
        if _current_gpu() != gpu:
            return False
        values = constants.copy()
        values[3] = stream_of(gpu)
        for index, name, offset in places:
            values[index] = tensors[name].data_ptr() + offset
        for index, cells in temporaries:
            values[index] = torch.empty(cells, dtype=torch.int32, device=device)
        run(*values)
        return True

    return start
