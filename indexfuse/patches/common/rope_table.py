"""The deterministic modes read the modules' RoPE table, because each engine rounds its own differently."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from indexfuse.hooks import PatchContext
from indexfuse.hooks.engine import Engine
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.rope import Rope, cos_sin_table

COMPARED_ROWS = 4096
# An entry's rounding to bf16, and how far an angle drifts with each position if its frequency is off by ulps.
ROUNDING, DRIFT = 0.01, 5e-7


@functools.cache
def _same_rotation(rope: Rope | None, theirs: torch.Tensor, logger: str) -> torch.Tensor:
    if rope is not None:
        ours = cos_sin_table(replace(rope, max_positions=len(theirs)), theirs.shape[1], theirs.device)
        rows = torch.arange(0, len(theirs), max(len(theirs) // COMPARED_ROWS, 1), device=theirs.device)
        if ((ours[rows] - theirs[rows]).abs() <= ROUNDING + DRIFT * rows[:, None]).all():
            return ours
    logging.getLogger(logger).warning(
        "indexfuse: the modules do not compute this model's RoPE as the engine does, so their picks will "
        "differ from this server's. Its own answers are unaffected."
    )
    return theirs


def table_reader(
    context: PatchContext, engine: Engine, mode: Mode, theirs: Callable[[], torch.Tensor]
) -> Callable[[], torch.Tensor]:
    """Call it once the engine's table has its final length. The first call for a table waits for the GPU."""
    if not mode.invariant:
        return theirs
    try:
        rope = Rope.from_config(context.host.model_config)
    except ValueError:
        rope = None
    table = _same_rotation(rope, theirs(), engine.logger)
    return lambda: table
