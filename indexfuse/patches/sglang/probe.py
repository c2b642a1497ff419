"""Watches the DSA indexers of a running SGLang, stock or patched.

Rows are described from the batch and the request pool, not from the attention metadata that the
patch reads, so a misreading of that metadata shows as a wrong selection.
"""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from indexfuse.hooks import Call, PatchContext
from indexfuse.kernels.layout import PAGE_SIZE
from indexfuse.patches.harness import Copies, LayerStep, Observer, Tap
from indexfuse.patches.sglang.dsa_indexer import INDEXER
from indexfuse.patches.sglang.engine import RUNNER

FOREIGN_SLOT = -2


class _Step:
    def __init__(self, runner: Any, batch: Any) -> None:
        self._runner, self._batch = runner, batch
        self._slots = batch.out_cache_loc
        prefill = batch.forward_mode.is_extend_without_speculative()
        self.kind = "prefill" if prefill else "drafts" if batch.forward_mode.is_target_verify() else "decode"
        each = batch.extend_seq_lens.long() if prefill else len(self._slots) // batch.batch_size
        self._requests = torch.arange(batch.batch_size, device=self._slots.device).repeat_interleave(each)
        self._table = runner.req_to_token_pool.req_to_token[batch.req_pool_indices, ::PAGE_SIZE] // PAGE_SIZE

    def layer(self, indexer: Any, copies: Copies) -> LayerStep:
        live = {name: tensor[: len(self._requests)] for name, tensor in copies.tensors.items()}
        return LayerStep(
            layer=indexer.layer_id,
            hidden=live["x"],
            q_latent=live["q_lora"],
            positions=live["positions"],
            slots=self._slots[: len(self._requests)],
            requests=self._requests,
            block_table=self._table,
            cache=self._runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id),
            queries=(live["q_fp8"], live["weights"].flatten(1)) if "q_fp8" in live else None,
            picked=self._as_positions(indexer, live.get("indices")),
            recompute=functools.partial(self._recompute, indexer, copies.tensors) if copies.replayed else None,
        )

    def _recompute(self, indexer: Any, tensors: dict[str, torch.Tensor]) -> torch.Tensor | None:
        # The copies keep the graph's padding, whose keys go to the reserved slot 0.
        batch = copy.copy(self._batch)
        slots = self._slots[: len(self._requests)]
        batch.out_cache_loc = F.pad(slots, (0, len(tensors["x"]) - len(slots)))
        inputs = {name: tensors[name] for name in ("x", "q_lora", "positions")}
        with forward_context(ForwardContext(attn_backend=self._runner.attn_backend)):
            indices = indexer.forward_cuda(
                **inputs, forward_batch=batch, layer_id=indexer.layer_id, return_indices="indices" in tensors
            )
        return self._as_positions(indexer, indices)

    def _as_positions(self, indexer: Any, indices: torch.Tensor | None) -> torch.Tensor | None:
        if indices is None:
            return None
        indices = indices[: len(self._requests)].long()
        metadata = self._runner.attn_backend.get_indexer_metadata(indexer.layer_id, self._batch)
        if metadata.force_unfused_topk or not envs.SGLANG_DSA_FUSE_TOPK.get():
            return indices
        if metadata.topk_transform_method == TopkTransformMethod.RAGGED:
            starts = self._batch.seq_lens.cumsum(0) - self._batch.seq_lens
            return torch.where(indices < 0, indices, indices - starts[self._requests, None])
        return positions_of_slots(indices, self._table, self._requests)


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
    tap = Tap()
    indexers: dict[int, Any] = {}

    @context.wrap(f"{RUNNER}.init_cuda_graphs")
    def find_indexers(call: Call, self: Any) -> Any:
        if not self.is_draft_worker:
            indexers.update({m.layer_id: m for m in self.model.modules() if isinstance(m, Indexer)})
            tap.prepare(next(self.model.parameters()).device)
        return call()

    @context.wrap(f"{INDEXER}.forward_cuda")
    def copy_inputs_and_indices(
        call: Call, self: Any, x: torch.Tensor, q_lora: torch.Tensor, positions: torch.Tensor
    ) -> Any:
        if self not in indexers.values():
            return call()
        tap.keep(self.layer_id, x=x, q_lora=q_lora, positions=positions)
        indices = call()
        tap.keep(self.layer_id, indices=indices)
        return indices

    @context.wrap(f"{INDEXER}._get_topk_paged")
    @context.wrap(f"{INDEXER}._get_topk_ragged")
    def copy_queries(call: Call, self: Any, q_fp8: torch.Tensor, weights: torch.Tensor) -> Any:
        if self in indexers.values():
            tap.keep(self.layer_id, q_fp8=q_fp8, weights=weights)
        return call()

    @context.wrap(f"{RUNNER}.forward")
    def observe(call: Call, self: Any, forward_batch: Any) -> Any:
        if self.is_draft_worker or forward_batch.forward_mode.is_idle() or not observer.begin_step():
            return call()
        tap.start()
        output = call()
        layers = tap.stop()
        step = _Step(self, forward_batch)
        with torch.no_grad():
            observer.end_step(step.kind, [step.layer(indexers[layer], layers[layer]) for layer in layers])
        return output
