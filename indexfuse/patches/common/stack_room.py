"""Run the engine's loop on one large block of Python's frame stack.

CPython keeps frames in blocks of 16 KiB. A call that does not fit in the current block maps a new one, and
unmaps it on return. Which calls those are depends on every frame below them, ours included.
See https://github.com/python/cpython/issues/142183.
"""

from collections.abc import Sequence
from typing import Any

from indexfuse.hooks import Call, Patch, PatchContext
from indexfuse.hooks.engine import Engine
from indexfuse.patches.common.conditions import require_any_family

STACK_ROOM = "stack-room"
# A frame this large gets a block of twice its size. The other half holds about a thousand ordinary frames.
FRAME_WORDS = 1 << 15


def with_room(call: Call) -> Any:
    return call()


with_room.__code__ = with_room.__code__.replace(co_stacksize=FRAME_WORDS)


def stack_room_patch(engine: Engine, loops: Sequence[str], tested: str) -> Patch:
    """Around a loop the block is mapped once. Around a step, each decode step would pay for it."""

    def apply(context: PatchContext) -> None:
        require_any_family(context.host)
        for loop in loops:
            context.wrap(loop)(with_room)

    return Patch(
        name=STACK_ROOM,
        engine=engine.name,
        target=loops[0],
        tested=tested,
        why="Our patches deepen Python's stack. That can push hundreds of calls of an eager step across the "
        "end of a block of frames, where each one maps and unmaps memory.",
        until="Every supported Python keeps a spare block.",
        apply=apply,
        is_fix=False,
    )
