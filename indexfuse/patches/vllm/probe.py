"""Watches the DSA indexers of a running vLLM, stock or patched.

Rows are described from the input batch, not from the decode and prefill metadata that the patch
reads, so a misreading of that metadata shows as a wrong selection.
"""

import functools
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring
from vllm.model_executor.models.utils import extract_layer_index

from indexfuse.hooks import Call, PatchContext
from indexfuse.patches.harness import Copies, LayerStep, Observer, Tap
from indexfuse.patches.vllm.dsa_front import pages_of
from indexfuse.patches.vllm.dsa_indexer import ATTENTION, MODULE

RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"


class _Step:
    def __init__(self, runner: Any) -> None:
        self._config, self._state = runner.vllm_config, runner.execute_model_state
        batch = self._state.input_batch
        each = torch.from_numpy(batch.num_scheduled_tokens[: batch.num_reqs]).long()
        self._requests = torch.arange(batch.num_reqs).repeat_interleave(each).to(batch.positions.device)
        prefilling = batch.is_prefilling_np[: batch.num_reqs]
        decoding = "drafts" if batch.num_draft_tokens else "decode"
        self.kind = "prefill" if prefilling.all() else "mixed" if prefilling.any() else decoding

    def layer(self, index: int, attention: Any, copies: Copies) -> LayerStep:
        live = {name: tensor[: len(self._requests)] for name, tensor in copies.tensors.items()}
        k_cache, metadata = attention.indexer.k_cache, self._state.attn_metadata
        dense = should_skip_indexer_scoring(
            metadata.get(attention._dense_mha_metadata_layer_name), CUDAGraphMode.NONE
        )
        recompute = functools.partial(self._recompute, attention, copies.tensors, dense)
        return LayerStep(
            layer=index,
            hidden=live["hidden"],
            q_latent=live["q_latent"],
            positions=live["positions"],
            slots=self._state.slot_mappings_by_layer[k_cache.prefix][: len(self._requests)],
            requests=self._requests,
            block_table=metadata[k_cache.prefix].block_table,
            cache=pages_of(k_cache.kv_cache),
            queries=(live["q_fp8"], live["weights"]),
            picked=None if dense else live["indices"],
            recompute=recompute if copies.replayed else None,
        )

    def _recompute(self, attention: Any, tensors: dict[str, torch.Tensor], dense: bool) -> torch.Tensor | None:
        state, picked = self._state, attention.topk_indices_buffer[: len(self._requests)]
        replayed = picked.clone()
        picked.fill_(-1)
        with set_forward_context(
            state.attn_metadata,
            self._config,
            num_tokens=len(tensors["hidden"]),
            slot_mapping=state.slot_mappings_by_layer,
            is_padding=state.input_batch.is_padding,
        ):
            attention(tensors["positions"], tensors["hidden"])
        recomputed: torch.Tensor = picked.clone()
        picked.copy_(replayed)
        return None if dense else recomputed


def declare(context: PatchContext, observer: Observer) -> None:
    tap = Tap()
    attentions: dict[int, Any] = {}
    target_layers = context.host.model_config["num_hidden_layers"]

    @context.wrap(f"{ATTENTION}.forward")
    def copy_inputs_and_indices(
        call: Call, self: Any, positions: torch.Tensor, hidden_states: torch.Tensor
    ) -> Any:
        layer = extract_layer_index(self.layer_name)
        if self.indexer is None or layer >= target_layers:
            return call()
        attentions[layer] = self
        tap.prepare(positions.device)
        tap.keep(layer, hidden=hidden_states, positions=positions)
        output = call()
        tap.keep(layer, indices=self.topk_indices_buffer[: len(positions)])
        return output

    @context.wrap(f"{MODULE}:sparse_attn_indexer")
    def copy_queries(
        call: Call,
        hidden_states: torch.Tensor,
        k_cache_prefix: str,
        q_quant: torch.Tensor,
        weights: torch.Tensor,
    ) -> Any:
        if (layer := extract_layer_index(k_cache_prefix)) in attentions:
            tap.keep(layer, q_latent=hidden_states, q_fp8=q_quant, weights=weights)
        return call()

    @context.wrap(f"{RUNNER}.execute_model")
    @torch.inference_mode()
    def observe(call: Call, self: Any, dummy_run: bool) -> Any:
        if dummy_run or not observer.begin_step():
            return call()
        tap.start()
        output = call()
        if layers := tap.stop():
            step = _Step(self)
            observer.end_step(
                step.kind, [step.layer(layer, attentions[layer], layers[layer]) for layer in layers]
            )
        return output
