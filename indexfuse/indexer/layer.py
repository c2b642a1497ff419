"""One layer's indexer. Engines, modules, warm-up, the self-check and the benchmark all run this."""

import functools
from dataclasses import replace

import torch

from indexfuse.indexer.mode import Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.step import Plan, Step
from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.launch import has_kernels
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.kernels.common.plans import by_layout, layouts_of
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.common.scratch import held_scratch
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.select import reference
from indexfuse.kernels.select.mapping import to_slots
from indexfuse.kernels.select.matrix import ScoreRows, select_rows
from indexfuse.kernels.select.paged import PagedTopK


@functools.cache
def _equal_weights(heads: int, device: torch.device) -> torch.Tensor:
    """Warm-up makes these. Made during a capture, they would belong to that graph's memory."""
    return torch.ones(1, heads, dtype=torch.float32, device=device)


_plan_paged = by_layout(PagedTopK)


def _select_in_torch(rows: Rows, operands: Operands, out: torch.Tensor, *scratch: object) -> None:
    mapping = {name: vars(rows)[name] for name in ("requests", "rows_per_request", "slot_table", "offsets")}
    out[:] = reference.topk_paged(*operands, rows.block_table, rows.lengths, out.shape[1], **mapping)


class LayerIndexer:
    """Scoring and selection, which all families share. It trusts its arguments.

    The cache comes with each call, because engines move it, grow it and wait for its pages.
    """

    def __init__(self, spec: IndexerSpec, mode: Mode) -> None:
        self.spec, self.mode = spec, mode

    def select(
        self,
        step: Step,
        queries: torch.Tensor,
        weights: torch.Tensor | None,
        cache: torch.Tensor,
        out: torch.Tensor | None = None,
        fill: bool = True,
    ) -> torch.Tensor:
        """int32 [rows, k], from `Operands`. Without `weights`, all heads count alike, as QSA's do.

        Rows that the step does not have become -1, or without `fill` stay as they were in `out`.
        """
        if out is None:
            out = cache.new_empty(queries.shape[0], self.spec.top_k, dtype=torch.int32)
        if weights is None:
            weights = _equal_weights(queries.shape[1], cache.device).expand(queries.shape[0], -1)
        if step.own_rows is not None and len(step.own_rows) != len(queries):
            queries, weights = queries[step.own_rows], weights[step.own_rows]
        operands, key = Operands(queries, weights, cache), layouts_of((queries, weights, cache, out))
        if (plans := step.plans.get(key)) is None:
            if (copies := (dense(queries), dense(weights)))[0] is not queries or copies[1] is not weights:
                return self.select(step, *copies, cache, out, fill)
            # Checked once a step, because the kernels would read and write past the tensors' ends.
            if step.end > (rows := min(len(queries), len(weights), len(out))):
                raise RuntimeError(
                    f"indexfuse: the step's metadata has {step.end} rows, but its layer has {rows}."
                )
            plans = [(part, self._plan(step, part, operands, out)) for part in step.parts]
            step.plans[key] = plans
        held = held_scratch(cache.device) if self.mode.shares_scratch else None
        scores, row_starts = (held.scores, held.row_starts) if held else (None, None)
        for each, plan in plans:
            plan(each, operands, out, scores, row_starts)
        if step.can_settle:
            step.settle()
        if step.shards and step.shards.gathers:
            step.shards.gather(out)
        if fill and (step.gaps or step.end < out.shape[0]):
            for gap in (*step.gaps, slice(step.end, None)):
                out[gap].fill_(-1)
        return out

    def _plan(self, step: Step, rows: Rows, operands: Operands, out: torch.Tensor) -> Plan:
        if not has_kernels(operands.cache.device):
            return _select_in_torch
        target = self.mode.target
        if step.multiprocessors is not None:
            target = replace(target, multiprocessors=step.multiprocessors)
        return _plan_paged(rows, operands, out, target, self.mode.scratch_bytes)

    def select_all(
        self, step: Step, rows: int, cache: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """For a step whose rows all have at most k keys. The scorer skips those, and reads no query."""
        dtype = cache.dtype if cache.ndim == 3 else torch.float8_e4m3fn
        unread = cache.new_empty(1, self.spec.heads, HEAD_DIM, dtype=dtype).expand(rows, -1, -1)
        return self.select(step, unread, None, cache, out, fill=out is None)

    def select_from_scores(self, rows: ScoreRows, out: torch.Tensor | int) -> torch.Tensor:
        """The selection alone, on the engine's scores. `out` is int32 [rows, k], or k."""
        if isinstance(out, int):
            out = rows.scores.new_empty(rows.scores.shape[0], out, dtype=torch.int32)
        held = held_scratch(out.device) if self.mode.shares_scratch else None
        select_rows(rows, out, self.mode.target, held.tickets if held else None)
        return out

    def to_slots(
        self,
        positions: torch.Tensor,
        slot_table: torch.Tensor,
        out: torch.Tensor,
        requests: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """What `select` would have written with `Rows.slot_table`."""
        to_slots(positions, slot_table, requests, out, self.mode.target)
        return out
