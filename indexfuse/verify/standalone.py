"""The indexer module with no engine around it, inside a toy decoder that has no other weights.

The toy's attention depends on the order of the indices, as a real one's rounding does.
"""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F

from indexfuse.indexer.config import read_config
from indexfuse.indexer.dsa import DSAIndexer
from indexfuse.kernels import reference
from indexfuse.kernels.layout import HEAD_DIM, PAGE_BYTES, PAGE_SIZE
from indexfuse.kernels.topk import topk_paged
from indexfuse.patches.harness import CONTEXT_LENGTH, Copies, LayerStep, Observer, Reply, Tap
from indexfuse.settings import Settings
from indexfuse.verify.truth import indexer_tensors

PAGES = CONTEXT_LENGTH // PAGE_SIZE
EMBEDDINGS = 4096


class Standalone:
    """With the plugin off, plain torch stands in for stock. Only a prompt's last rows are scored."""

    def __init__(self, model: Path, observer: Observer) -> None:
        self._observer = observer
        self._device = device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        self._uses_kernels = Settings.from_environment(os.environ).enable
        self._scored_rows = 48 if device.type == "cuda" else 2
        self._indexers: dict[int, DSAIndexer] = {}
        for layer, tensors in list(indexer_tensors(model).items())[: 3 if device.type == "cuda" else 1]:
            indexer = self._indexers[layer] = DSAIndexer.from_config(read_config(model), device=device)
            indexer.fused &= self._uses_kernels
            indexer.load_weights(tensors)

        generator = torch.Generator().manual_seed(0)
        spec = indexer.spec
        self._embedding = torch.randn(EMBEDDINGS, spec.hidden_size, generator=generator).to(device).bfloat16()
        self._order_weights = torch.randn(spec.top_k, generator=generator).to(device) * spec.top_k**-0.5
        self._values = torch.randn(CONTEXT_LENGTH + 1, HEAD_DIM, generator=generator).to(device)
        self._table = torch.randperm(PAGES, generator=generator)[None].to(device, torch.int32)
        self._caches = {
            layer: torch.zeros(PAGES, PAGE_BYTES, dtype=torch.uint8, device=device) for layer in self._indexers
        }
        self._tap = Tap()
        self._tap.prepare(device)
        self._graph = self._capture_decode() if self._uses_kernels and device.type == "cuda" else None

    def generate(self, prompts: Sequence[list[int]], new_tokens: int, *, logprobs: bool = True) -> list[Reply]:
        return [self._answer(prompt, new_tokens) for prompt in prompts]

    def clear_prefix_cache(self) -> None:
        for cache in self._caches.values():
            cache.zero_()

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
        slots = self._table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        hidden = self._embedding[tokens % EMBEDDINGS]
        attended = torch.zeros_like(self._values[0])
        for layer, indexer in self._indexers.items():
            if scored:
                picked = self._select(layer, hidden, positions, slots)
                attended += self._order_weights @ self._values[picked[-2:].long()].sum(dim=0)
            else:
                indexer.write_keys(hidden, positions=positions, slots=slots, cache=self._caches[layer])
            self._tap.keep(layer, hidden=hidden, positions=positions, slots=slots)
        head = self._embedding[:, :HEAD_DIM].float()
        return F.log_softmax(head @ attended[: head.shape[1]] * HEAD_DIM**-0.5, dim=0)

    def _q_latent(self, layer: int, hidden: torch.Tensor) -> torch.Tensor:
        rank = self._indexers[layer].spec.q_lora_rank
        if rank > hidden.shape[1]:
            hidden = hidden.repeat(1, rank // hidden.shape[1] + 1)
        return hidden[:, :rank].flip(1)

    def _select(
        self, layer: int, hidden: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        indexer, cache = self._indexers[layer], self._caches[layer]
        queries = indexer.prepare(
            hidden, self._q_latent(layer, hidden), positions=positions, slots=slots, cache=cache
        )
        select = topk_paged if self._uses_kernels else reference.topk_paged
        table = self._table.expand(len(hidden), -1)
        picked = select(*queries, cache, table, positions + 1, indexer.spec.top_k)
        self._tap.keep(layer, q_fp8=queries[0], weights=queries[1], picked=picked)
        return picked

    def _layer_step(self, layer: int, copies: Copies) -> LayerStep:
        tensors = copies.tensors
        inputs = {name: tensors[name] for name in ("hidden", "positions", "slots")}
        return LayerStep(
            layer=layer,
            **inputs,
            q_latent=self._q_latent(layer, tensors["hidden"]),
            requests=torch.zeros_like(tensors["positions"]),
            block_table=self._table,
            cache=self._caches[layer],
            queries=(tensors["q_fp8"], tensors["weights"]) if "picked" in tensors else None,
            picked=tensors.get("picked"),
            recompute=functools.partial(self._select, layer, **inputs) if copies.replayed else None,
        )
