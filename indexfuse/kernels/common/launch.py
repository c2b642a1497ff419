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

INTERPRETED: bool = triton.knobs.runtime.interpret
# Gluon changes between releases. In later ones, the portable kernels run.
KNOWN_GLUON = Version(triton.__version__).release[:2] <= (3, 9)

AMPERE = 80

_kernels: list[Any] = []
_posing_as_ampere = False


@dataclass(frozen=True)
class Target:
    """`arch` is the CUDA compute capability, such as 90. Zero selects every portable twin."""

    arch: int
    multiprocessors: int


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (INTERPRETED and device.type == "cpu")


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target(arch=0, multiprocessors=2)
    properties = torch.cuda.get_device_properties(device)
    arch = AMPERE if _posing_as_ampere else properties.major * 10 + properties.minor
    return Target(0 if torch.version.hip else arch, properties.multi_processor_count)


def pose_as_ampere(posing: bool) -> None:
    """From now on, any NVIDIA GPU gets an A100's tilings and twins: no FP8 instruction, no dependent launch."""
    global _posing_as_ampere
    _posing_as_ampere = posing
    target_of.cache_clear()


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


def launch(function: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    """Run a kernel on a one-dimensional grid: the other axes stop at 65535 programs."""
    arch = target_of(device).arch
    # Stated, because Triton's default changes in 3.10.
    arguments["enable_fp_fusion"] = True
    if arch >= 90:
        arguments["launch_pdl"] = True
    if not arch:
        arguments.pop("maxnreg", None)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        function[(programs,)](**arguments, ARCH=arch)
