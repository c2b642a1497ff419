"""The indexer module with no engine around it, inside a toy decoder that has no other weights.

The toy's attention depends on the order of the indices, as a real one's rounding does.
"""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from indexfuse.indexer.families.dsa import DSAIndexer
from indexfuse.indexer.families.qsa import QSAIndexer
from indexfuse.indexer.families.v4 import V4Indexer
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.indexer.step import Step
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_BYTES, PAGE_SIZE
from indexfuse.kernels.common.rows import Rows, slots_at
from indexfuse.kernels.select import reference
from indexfuse.patches.common.harness.driver import (
    CONTEXT_LENGTH,
    Copies,
    LayerStep,
    Observer,
    Reply,
    Tap,
    for_each,
)
from indexfuse.settings import Settings
from indexfuse.tools.verify.truth import MODULES, indexer_tensors

PAGES = CONTEXT_LENGTH // PAGE_SIZE
EMBEDDINGS = 4096


class _Layer:
    """One indexer with its cache, for one request at a time."""

    def __init__(self, indexer: DSAIndexer | V4Indexer | QSAIndexer, table: torch.Tensor) -> None:
        self.indexer, self._table = indexer, table
        self.cache = table.new_zeros(PAGES, PAGE_BYTES, dtype=torch.uint8)
        if indexer.spec.family is Family.QSA:
            self.cache = table.new_zeros(PAGES, PAGE_SIZE, HEAD_DIM, dtype=torch.bfloat16)
        self._state = None if isinstance(indexer, DSAIndexer) else indexer.new_state(1)

    def q_latent(self, hidden: torch.Tensor) -> torch.Tensor | None:
        rank = self.indexer.spec.q_lora_rank
        return hidden.repeat(1, rank // hidden.shape[1] + 1)[:, :rank].flip(1) if rank else None

    def write_keys(self, hidden: torch.Tensor, positions: torch.Tensor) -> None:
        self.indexer.write_keys(hidden, **self._destination(positions))

    def prepare(self, hidden: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = [tensor for tensor in (hidden, self.q_latent(hidden)) if tensor is not None]
        return self.indexer.prepare(*inputs, **self._destination(positions))

    def _destination(self, positions: torch.Tensor) -> dict[str, Any]:
        shared = {"positions": positions, "cache": self.cache}
        if self._state is None:
            return shared | {"slots": slots_at(self._table, 0, positions)}
        return {
            **shared,
            "requests": torch.zeros_like(positions),
            "state": self._state,
            "block_table": self._table,
        }


class Standalone:
    """With the plugin off, plain torch stands in for stock. Only a prompt's last rows are scored."""

    def __init__(self, model: Path, observer: Observer) -> None:
        self._observer = observer
        self._device = device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        self._uses_kernels = Settings.from_environment(os.environ).enable
        self._scored_rows = 48 if device.type == "cuda" else 2
        self._spec = spec = IndexerSpec.from_config(model)
        generator = torch.Generator().manual_seed(0)
        self._embedding = torch.randn(EMBEDDINGS, spec.hidden_size, generator=generator).to(device).bfloat16()
        self._order_weights = torch.randn(spec.top_k, generator=generator).to(device) * spec.top_k**-0.5
        self._values = torch.randn(CONTEXT_LENGTH + 1, HEAD_DIM, generator=generator).to(device)
        self._table = torch.randperm(PAGES, generator=generator)[None].to(device, torch.int32)

        self._layers: dict[int, _Layer] = {}
        for layer, tensors in list(indexer_tensors(model).items())[: 3 if device.type == "cuda" else 1]:
            indexer = MODULES[spec.family].from_config(model, device=device)
            indexer.fused &= self._uses_kernels
            indexer.load_weights(tensors)
            self._layers[layer] = _Layer(indexer, self._table)
        self._tap = Tap()
        self._tap.prepare(device)
        self._graph = self._capture_decode() if self._uses_kernels and device.type == "cuda" else None

    def generate(
        self, prompts: Sequence[list[int]], new_tokens: int | Sequence[int], *, logprobs: bool = True
    ) -> list[Reply]:
        return list(map(self._answer, prompts, for_each(prompts, new_tokens)))

    def clear_prefix_cache(self) -> None:
        for layer in self._layers.values():
            layer.cache.zero_()

    def close(self) -> None:
        self._graph = None

    def _answer(self, prompt: list[int], new_tokens: int) -> Reply:
        unscored = max(len(prompt) - self._scored_rows, 0)
        if unscored:
            self._step("prefill", prompt[:unscored], 0, scored=False)
        reply = Reply([], [])
        logprobs = self._step("prefill", prompt[unscored:], unscored, scored=True)
        while True:
            reply.tokens.append(int(logprobs.argmax()))
            reply.logprobs.append(float(logprobs.max()))
            if len(reply.tokens) == new_tokens:
                return reply
            logprobs = self._step("decode", reply.tokens[-1:], len(prompt) + len(reply.tokens) - 1, scored=True)

    def _step(self, kind: str, tokens: list[int], start: int, *, scored: bool) -> torch.Tensor:
        inputs = torch.tensor([tokens, [*range(start, start + len(tokens))]], dtype=torch.int64)
        observed = self._observer.begin_step()
        self._tap.start()
        if kind == "decode" and self._graph is not None:
            self._graph_inputs.copy_(inputs)
            self._graph.replay()
            logprobs = self._graph_logprobs
        else:
            logprobs = self._forward(inputs.to(self._device), scored=scored)
        layers = self._tap.stop()
        if observed:
            self._observer.end_step(kind, [self._layer_step(layer, layers[layer]) for layer in layers])
        return logprobs

    def _capture_decode(self) -> torch.cuda.CUDAGraph:
        self._graph_inputs = torch.zeros(2, 1, dtype=torch.int64, device=self._device)
        self._forward(self._graph_inputs, scored=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._graph_logprobs = self._forward(self._graph_inputs, scored=True)
        return graph

    def _forward(self, inputs: torch.Tensor, *, scored: bool) -> torch.Tensor:
        tokens, positions = inputs
        hidden = self._embedding[tokens % EMBEDDINGS]
        attended = torch.zeros_like(self._values[0])
        for index, layer in self._layers.items():
            if scored:
                picked = self._select(index, hidden, positions)[-2:, : self._spec.top_k]
                attended += self._order_weights @ self._values[picked.long()].sum(dim=0)
            else:
                layer.write_keys(hidden, positions)
            self._tap.keep(index, hidden=hidden, positions=positions)
        head = self._embedding[:, :HEAD_DIM].float()
        return F.log_softmax(head @ attended[: head.shape[1]] * HEAD_DIM**-0.5, dim=0)

    def _select(self, index: int, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        spec, layer = self._spec, self._layers[index]
        queries = layer.prepare(hidden, positions)
        table, lengths = self._table.expand(len(hidden), -1), (positions + 1) // spec.tokens_per_key
        if self._uses_kernels:
            picked = LayerIndexer(spec, layer.indexer.mode).select(
                Step(Rows(table, lengths)), *queries, layer.cache
            )
        else:
            picked = reference.topk_paged(*queries, layer.cache, table, lengths, spec.top_k)
        if isinstance(layer.indexer, QSAIndexer):
            picked = layer.indexer.expand(picked, positions + 1)
        self._tap.keep(index, q_fp8=queries[0], weights=queries[1], picked=picked)
        return picked

    def _layer_step(self, index: int, copies: Copies) -> LayerStep:
        tensors, layer = copies.tensors, self._layers[index]
        inputs = {name: tensors[name] for name in ("hidden", "positions")}
        return LayerStep(
            layer=index,
            **inputs,
            q_latent=layer.q_latent(tensors["hidden"]),
            requests=torch.zeros_like(tensors["positions"]),
            block_table=self._table,
            cache=layer.cache,
            queries=(tensors["q_fp8"], tensors["weights"]) if "picked" in tensors else None,
            picked=tensors.get("picked"),
            recompute=functools.partial(self._select, index, **inputs) if copies.replayed else None,
        )
