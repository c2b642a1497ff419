"""The barriers of a ring in shared memory: each stage is filled by one warpgroup, and emptied by the others.

Gluon's own make a warpgroup's four warps wait for each other at every use. Here each warp signals alone.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common.primitives import ptx

FILLED, EMPTIED = tl.constexpr(0), tl.constexpr(512)
WARPS = tl.constexpr(4)

# A whole KiB, so that the swizzled buffers after it keep their alignment.
_DECLARE = tl.constexpr("{ .shared .align 1024 .b64 signals[128]; mov.u32 $0, signals; }")
_FIRST_THREAD = "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p "
_OPEN = tl.constexpr(_FIRST_THREAD + "mbarrier.init.shared::cta.b64 [$1], $2; }")
_CLOSE = tl.constexpr(_FIRST_THREAD + "mbarrier.inval.shared::cta.b64 [$1]; }")
_SIGNAL = tl.constexpr(
    "{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1]; }"
)
_AWAIT = tl.constexpr(
    "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again; }"
)


@triton.jit
def open_signals(STAGES: tl.constexpr, readings):
    """A stage is empty once warpgroups have signalled that so many times."""
    signals = tl.inline_asm_elementwise(_DECLARE, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
    for stage in tl.static_range(STAGES):
        ptx(_OPEN, "=r,r,r", [signals + FILLED + 8 * stage, WARPS])
        ptx(_OPEN, "=r,r,r", [signals + EMPTIED + 8 * stage, WARPS * readings])
    return signals


@triton.jit
def close_signals(signals, STAGES: tl.constexpr):
    for stage in tl.static_range(STAGES):
        ptx(_CLOSE, "=r,r", [signals + FILLED + 8 * stage])
        ptx(_CLOSE, "=r,r", [signals + EMPTIED + 8 * stage])


@triton.jit
def signal(signals, step, STAGES: tl.constexpr):
    ptx(_SIGNAL, "=r,r", [signals + 8 * (step & (STAGES - 1))])


@triton.jit
def await_signal(signals, step, STAGES: tl.constexpr):
    """The lap before step 0 counts as signalled."""
    ptx(_AWAIT, "=r,r,r", [signals + 8 * (step & (STAGES - 1)), (step & STAGES != 0).to(tl.int32)])
