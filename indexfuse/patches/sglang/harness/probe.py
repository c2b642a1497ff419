"""Watches the indexers of a running SGLang, stock or patched.

Rows are described from the batch and the request pool, not from the attention metadata that the
patches read, so a misreading of that metadata shows as a wrong selection.
"""

import importlib
from typing import Any

import torch

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.patches.common.harness.driver import Copies, Observer, Tap
from indexfuse.patches.sglang.targets import RUNNER

FOREIGN_SLOT = -2


class Batch:
    def __init__(self, runner: Any, batch: Any) -> None:
        self.runner, self.inputs = runner, batch
        slots = batch.out_cache_loc
        prefill = batch.forward_mode.is_extend_without_speculative()
        self.kind = "prefill" if prefill else "drafts" if batch.forward_mode.is_target_verify() else "decode"
        each = batch.extend_seq_lens.long() if prefill else len(slots) // batch.batch_size
        self.requests = torch.arange(batch.batch_size, device=slots.device).repeat_interleave(each)

    def live(self, copies: Copies) -> dict[str, torch.Tensor]:
        return {name: tensor[: len(self.requests)] for name, tensor in copies.tensors.items()}

    def block_table(self, page_tokens: int) -> torch.Tensor:
        slots: torch.Tensor = self.runner.req_to_token_pool.req_to_token
        return slots[self.inputs.req_pool_indices, ::page_tokens] // page_tokens


class LayerTap(Tap):
    """Knows the target model's indexers, and ignores a draft model's."""

    def __init__(self) -> None:
        super().__init__()
        self.indexers: dict[int, Any] = {}

    def keep_from(self, indexer: Any, /, **tensors: torch.Tensor | None) -> None:
        if indexer in self.indexers.values():
            self.keep(indexer.layer_id, **tensors)


def positions_of_slots(slots: torch.Tensor, table: torch.Tensor, requests: torch.Tensor) -> torch.Tensor:
    pages = slots.clamp(min=0) // PAGE_SIZE
    width = table.shape[1]
    columns = torch.arange(width, device=table.device).expand_as(table)
    # A row's stale tail may name a page again, so the first mention counts.
    column_of = columns.new_full((len(table), max(int(table.max()), int(pages.max())) + 1), width)
    column_of.scatter_reduce_(1, table.long(), columns, "amin")
    found = column_of[requests[:, None], pages]
    positions = torch.where(found < width, found * PAGE_SIZE + slots % PAGE_SIZE, FOREIGN_SLOT)
    return torch.where(slots < 0, slots, positions)


def declare(context: PatchContext, observer: Observer) -> None:
    name = IndexerSpec.from_config(context.host.model_config).family.name.lower()
    family, tap = importlib.import_module(f"{__package__}.{name}_probe"), LayerTap()
    family.watch(context, tap)

    @context.wrap(f"{RUNNER}.init_cuda_graphs")
    def find_indexers(call: Call, self: Any) -> Any:
        if not self.is_draft_worker:
            tap.indexers.update({m.layer_id: m for m in self.model.modules() if isinstance(m, family.WATCHED)})
            tap.prepare(next(self.model.parameters()).device)
        return call()

    @context.wrap(f"{RUNNER}.forward")
    @observer.reporting_errors()
    def observe(call: Call, self: Any, forward_batch: Any) -> Any:
        if self.is_draft_worker or forward_batch.forward_mode.is_idle() or not observer.begin_step():
            return call()
        tap.start()
        output = call()
        layers = tap.stop()
        batch = Batch(self, forward_batch)
        with torch.no_grad():
            observer.end_step(
                batch.kind, [family.describe(batch, tap.indexers[layer], layers[layer]) for layer in layers]
            )
        return output
