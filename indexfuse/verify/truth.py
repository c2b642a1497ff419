"""Unquantised scores from hidden states, with weights and RoPE that owe nothing to the engine."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open

from indexfuse.indexer.dsa import DSAIndexer
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.indexer.weights import CheckpointError
from indexfuse.kernels import reference
from indexfuse.kernels.layout import HEAD_DIM, PAGE_SIZE
from indexfuse.patches.harness import LayerStep

_INDEXER_TENSOR = re.compile(r"layers\.(\d+)\.self_attn\.indexer\.")


def indexer_tensors(model: Path) -> dict[int, dict[str, torch.Tensor]]:
    layers: dict[int, dict[str, torch.Tensor]] = {}
    for path in sorted(model.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for match in filter(None, map(_INDEXER_TENSOR.search, file.keys())):
                    layers.setdefault(int(match[1]), {})[match.string] = file.get_tensor(match.string)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} cannot be read as safetensors: {error}") from error
    return dict(sorted(layers.items()))


def check_indexer_tensors(model: Path, spec: IndexerSpec) -> None:
    """Loads the first indexer. One with a tensor missing would run on zeros."""
    layers = indexer_tensors(model)
    if not layers:
        raise CheckpointError(
            f"{model} has weights, but none named layers.N.self_attn.indexer.*. "
            "Name its config.json to use random weights."
        )
    module, first = DSAIndexer(spec), min(layers)
    if missing := set(module.state_dict()) - module.load_weights(layers[first]):
        raise CheckpointError(f"The indexer of layer {first} in {model} lacks {', '.join(sorted(missing))}.")


class LayerTruth:
    """Keeps an exact key beside each slot of one layer's cache."""

    def __init__(self, spec: IndexerSpec, tensors: dict[str, torch.Tensor], cache: torch.Tensor) -> None:
        self._encoding = spec.encoding
        self._module = DSAIndexer(spec, device=cache.device)
        self._module.load_weights(tensors)
        self._keys = torch.full((len(cache), PAGE_SIZE, HEAD_DIM), torch.nan, device=cache.device)

    def record_keys(self, step: LayerStep) -> None:
        module = self._module
        key = F.linear(step.hidden.float(), module.wk.weight.float())
        self._keys.flatten(0, 1)[step.slots.long()] = reference.exact_keys(
            self._encoding, key, module.k_norm.weight, module.k_norm.bias, module.cos_sin[step.positions]
        )

    def scores(self, step: LayerStep, row: int, pages: torch.Tensor, length: int) -> torch.Tensor:
        module = self._module
        q = F.linear(step.q_latent[row].float(), module.wq_b.weight.float()).view(1, -1, HEAD_DIM)
        queries = reference.exact_queries(self._encoding, q, module.cos_sin[length - 1][None])[0]
        gates = F.linear(step.hidden[row].float(), module.weights_proj.weight.float())
        keys = self._keys[pages.long()].flatten(0, 1)[:length]
        return reference.score(queries, gates * queries.numel() ** -0.5, keys)
