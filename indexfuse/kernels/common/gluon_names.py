"""What Gluon has renamed between the releases that `launch.KNOWN_TRITON` admits."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

start_copy: Any = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret: Any = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None)
    or vars(gl.shared_memory_descriptor)["_reinterpret"]
)
sync_warps: Any = getattr(gl, "barrier", None) or gl.thread_barrier
