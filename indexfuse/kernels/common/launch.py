"""What differs between devices, and the one place where kernels are declared and launched."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from packaging.version import Version

from indexfuse.kernels.common.counters import counter_storage

INTERPRETED: bool = triton.knobs.runtime.interpret
# Gluon changes between releases. In later ones, the Triton kernels run.
KNOWN_GLUON = Version(triton.__version__).release[:2] <= (3, 9)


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


class BoundKernel:
    """A kernel with the arguments that stay the same from one launch to the next."""

    def __init__(self, function: Any, target: Target, /, **fixed: Any) -> None:
        self._function, self._counts = function, "counters" in function.arg_names
        # Fusion is stated, because Triton's default changes in 3.10.
        self._fixed = {**fixed, "ARCH": target.arch, "enable_fp_fusion": True}
        if target.arch >= 90:
            self._fixed["launch_pdl"] = True
        if not target.arch:
            self._fixed.pop("maxnreg", None)

    def __call__(self, programs: int, device: torch.device, /, **changing: Any) -> None:
        """Grids have one dimension, because the other axes stop at 65535 programs."""
        if self._counts:
            changing["counters"] = counter_storage(device)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self._function[(programs,)](**self._fixed, **changing)
