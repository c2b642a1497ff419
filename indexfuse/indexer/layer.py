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
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.score.operands import Operands
from indexfuse.kernels.select import reference
from indexfuse.kernels.select.gathered import EngineScorer, GatheredTopK, engine_is_faster
from indexfuse.kernels.select.mapping import to_slots
from indexfuse.kernels.select.matrix import select_rows
from indexfuse.kernels.select.paged import PagedTopK


@functools.cache
def _equal_weights(heads: int, device: torch.device) -> torch.Tensor:
    """Warm-up makes these. Made during a capture, they would belong to that graph's memory."""
    return torch.ones(1, heads, dtype=torch.float32, device=device)


def _select_in_torch(rows: Rows, operands: Operands, out: torch.Tensor) -> None:
    mapping = {name: vars(rows)[name] for name in ("requests", "rows_per_request", "slot_table", "offsets")}
    out[:] = reference.topk_paged(*operands, rows.block_table, rows.lengths, out.shape[1], **mapping)


class LayerIndexer:
    """Scoring and selection, which all families share. It trusts its arguments.

    The cache comes with each call, because engines move it, grow it and wait for its pages.
    """

    def __init__(self, spec: IndexerSpec, mode: Mode, engine_scorer: EngineScorer | None = None) -> None:
        self.spec, self.mode = spec, mode
        self._engine_scorer = engine_scorer if mode.borrows_scorer else None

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
            out = cache.new_empty(len(queries), self.spec.top_k, dtype=torch.int32)
        if weights is None:
            weights = _equal_weights(queries.shape[1], cache.device).expand(len(queries), -1)
        if step.own_rows is not None and len(step.own_rows) != len(queries):
            queries, weights = queries[step.own_rows], weights[step.own_rows]
        operands = Operands(dense(queries), dense(weights), cache)
        key = (out.shape, operands.layout())
        if key not in step.plans:
            # Checked once a step, because the kernels would read and write past the tensors' ends.
            if step.end > (rows := min(len(queries), len(weights), len(out))):
                raise RuntimeError(
                    f"indexfuse: the step's metadata has {step.end} rows, but its layer has {rows}."
                )
            step.plans[key] = [self._plan(step, each, operands, out.shape[1]) for each in step.rows]
        for plan in step.plans[key]:
            plan(operands, out)
        if fill and (step.gaps or step.end < out.shape[0]):
            for gap in (*step.gaps, slice(step.end, None)):
                out[gap].fill_(-1)
        return out

    def _plan(self, step: Step, rows: Rows, operands: Operands, k: int) -> Plan:
        if not has_kernels(operands.cache.device):
            return functools.partial(_select_in_torch, rows)
        target = self.mode.target
        if step.multiprocessors is not None:
            target = replace(target, multiprocessors=step.multiprocessors)
        arguments = (rows, operands, k, target, self.mode.scratch_bytes)
        if self._engine_scorer is not None and engine_is_faster(*arguments, self.spec.tokens_per_key):
            return GatheredTopK(*arguments, self._engine_scorer)
        return PagedTopK(*arguments)

    def select_all(
        self, step: Step, rows: int, cache: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """For a step whose rows all have at most k keys. The scorer skips those, and reads no query."""
        dtype = cache.dtype if cache.ndim == 3 else torch.float8_e4m3fn
        unread = cache.new_empty(1, self.spec.heads, HEAD_DIM, dtype=dtype).expand(rows, -1, -1)
        return self.select(step, unread, None, cache, out, fill=out is None)

    def select_from_scores(
        self,
        scores: torch.Tensor,
        lengths: torch.Tensor,
        out: torch.Tensor | int,
        starts: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The selection alone, on the engine's scores [rows, columns]. `out` is int32 [rows, k], or k."""
        if isinstance(out, int):
            out = scores.new_empty(len(scores), out, dtype=torch.int32)
        select_rows(scores, lengths, starts, out, self.mode.target)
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
