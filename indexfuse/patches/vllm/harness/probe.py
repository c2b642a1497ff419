"""Watches the indexers of a running vLLM, stock or patched.

Rows are described from the input batch, not from the decode and prefill metadata that the patches
read, so a misreading of that metadata shows as a wrong selection.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.utils import extract_layer_index

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.patches.common.harness.driver import Copies, Observer, Tap
from indexfuse.patches.vllm import releases

RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"


class Batch:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._config, self._state = runner.vllm_config, runner.execute_model_state
        batch, self.metadata = self._state.input_batch, self._state.attn_metadata
        each = torch.from_numpy(batch.num_scheduled_tokens[: batch.num_reqs]).long()
        self.requests = torch.arange(batch.num_reqs).repeat_interleave(each).to(batch.positions.device)
        self.positions = batch.positions[: len(self.requests)]
        prefilling = batch.is_prefilling_np[: batch.num_reqs]
        decoding = "drafts" if batch.num_draft_tokens else "decode"
        self.kind = "prefill" if prefilling.all() else "mixed" if prefilling.any() else decoding

    def block_table(self, cache: Any) -> torch.Tensor:
        table: torch.Tensor = releases.block_table(self._runner, cache.prefix)
        return table

    def live(self, copies: Copies) -> dict[str, torch.Tensor]:
        return {name: tensor[: len(self.requests)] for name, tensor in copies.tensors.items()}

    @contextlib.contextmanager
    def eagerly(self, tokens: int, selections: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields a tensor that receives what the block writes to `selections`, which is then put back."""
        state, picked = self._state, selections[: len(self.requests)]
        replayed, recomputed = picked.clone(), torch.empty_like(picked)
        picked.fill_(-1)
        with set_forward_context(
            self.metadata,
            self._config,
            num_tokens=tokens,
            # Or vLLM would ask the other data-parallel ranks, which may be idle.
            num_tokens_across_dp=torch.tensor([tokens] * self._config.parallel_config.data_parallel_size),
            slot_mapping=state.slot_mappings_by_layer,
            is_padding=state.input_batch.is_padding,
        ):
            yield recomputed
        recomputed.copy_(picked)
        picked.copy_(replayed)


class LayerTap(Tap):
    """Knows the target model's layers by vLLM's names, and ignores a draft model's."""

    def __init__(self, target_layers: int) -> None:
        super().__init__()
        self.modules: dict[int, Any] = {}
        self._target_layers = target_layers

    def keep_from(self, name: str, module: Any = None, /, **tensors: torch.Tensor | None) -> None:
        layer = extract_layer_index(name)
        if layer < self._target_layers and "mtp" not in name.split("."):
            if module is not None:
                self.modules[layer] = module
            self.prepare(next(tensor.device for tensor in tensors.values() if tensor is not None))
            self.keep(layer, **tensors)


def declare(context: PatchContext, observer: Observer) -> None:
    config = context.host.model_config
    family = importlib.import_module(
        f"{__package__}.{IndexerSpec.from_config(config).family.name.lower()}_probe"
    )
    tap = LayerTap(config["num_hidden_layers"])
    family.watch(context, tap)

    @context.wrap(f"{RUNNER}.execute_model")
    @torch.inference_mode()
    @observer.reporting_errors()
    def observe(call: Call, self: Any, dummy_run: bool) -> Any:
        if dummy_run or not observer.begin_step():
            return call()
        tap.start()
        output = call()
        if layers := tap.stop():
            batch = Batch(self)
            observer.end_step(
                batch.kind,
                [family.describe(batch, layer, tap.modules[layer], layers[layer]) for layer in layers],
            )
        return output
