"""Unquantised scores from hidden states, with weights and RoPE that owe nothing to the engine."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open

from indexfuse.indexer.families.dsa import DSAIndexer
from indexfuse.indexer.families.qsa import QSAIndexer, qsa_weights
from indexfuse.indexer.families.v4 import V4Indexer
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.indexer.weights import CheckpointError
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, keys_per_page
from indexfuse.kernels.front import reference
from indexfuse.kernels.grouped import reference as reference_groups
from indexfuse.kernels.score.reference import score
from indexfuse.patches.common.harness.driver import LayerStep

MODULES: dict[Family, type[DSAIndexer | V4Indexer | QSAIndexer]] = {
    Family.DSA: DSAIndexer,
    Family.V4: V4Indexer,
    Family.QSA: QSAIndexer,
}
# Draft layers under `mtp.` count from 0 again.
_INDEXER_TENSOR = re.compile(r"(?!mtp\.)(?:.*\.)?layers\.(\d+)\.(?:self_)?attn\.(?:compressor\.)?indexer\.")


def indexer_tensors(model: Path) -> dict[int, dict[str, torch.Tensor]]:
    layers: dict[int, dict[str, torch.Tensor]] = {}
    for path in sorted(model.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for match in filter(None, map(_INDEXER_TENSOR.match, file.keys())):
                    layers.setdefault(int(match[1]), {})[match.string] = file.get_tensor(match.string)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} cannot be read as safetensors: {error}") from error
    return dict(sorted(layers.items()))


def check_indexer_tensors(model: Path, spec: IndexerSpec) -> None:
    """Loads the first indexer, so that a fault shows before an engine starts."""
    layers = indexer_tensors(model)
    if not layers:
        raise CheckpointError(
            f"{model} has weights, but none named layers.N.self_attn.indexer.* or layers.N.attn.indexer.*. "
            "Name its config.json to use random weights."
        )
    module, first = MODULES[spec.family](spec), min(layers)
    if missing := set(module.checkpoint_tensors()) - module.load_weights(layers[first]):
        raise CheckpointError(f"The indexer of layer {first} in {model} lacks {', '.join(sorted(missing))}.")


class LayerTruth:
    """Keeps each token's projection by its page, so that it is still there after a prefix-cache hit."""

    def __init__(self, spec: IndexerSpec, tensors: dict[str, torch.Tensor], cache: torch.Tensor) -> None:
        self._spec = spec
        module = MODULES[spec.family](spec, device=cache.device)
        module.load_weights(tensors)
        self._weights = {name: tensor.detach().float() for name, tensor in module.checkpoint_tensors().items()}
        self._cos_sin = module.cos_sin
        self._page_tokens = keys_per_page(cache.shape) * spec.tokens_per_key
        self._pages: dict[int, torch.Tensor] = {}

    def record_tokens(self, step: LayerStep) -> None:
        rows = self._token_rows(step.hidden.float())
        pages = step.block_table[step.requests, step.positions // self._page_tokens]
        self._unwritten = rows.new_full((self._page_tokens, rows.shape[1]), torch.nan)
        for page in pages.unique().tolist():
            kept = self._pages.setdefault(page, self._unwritten.clone())
            kept[step.positions[pages == page] % self._page_tokens] = rows[pages == page]

    def scores(self, step: LayerStep, row: int, pages: torch.Tensor, length: int) -> torch.Tensor:
        """Against the request's first `length` keys."""
        tokens = torch.cat([self._pages.get(page, self._unwritten) for page in pages.tolist()])
        size = self._spec.tokens_per_key
        keys = self._keys(tokens[: length * size], torch.arange(length, device=tokens.device) * size)
        return score(*self._queries(step, slice(row, row + 1)), keys)

    def _linear(self, inputs: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(inputs.float(), self._weights[f"{name}.weight"])

    def _token_rows(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._linear(hidden, "wk")

    def _keys(self, tokens: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        norm = (self._weights["k_norm.weight"], self._weights["k_norm.bias"])
        return reference.exact_keys(self._spec.encoding, tokens, *norm, self._cos_sin[starts])

    def _rotate(self, q: torch.Tensor, cos_sin_rows: torch.Tensor) -> torch.Tensor:
        return reference.exact_queries(self._spec.encoding, q, cos_sin_rows)

    def _queries(self, step: LayerStep, row: slice) -> tuple[torch.Tensor, torch.Tensor]:
        assert step.q_latent is not None
        q = self._linear(step.q_latent[row], "wq_b").view(1, -1, HEAD_DIM)
        gates = self._linear(step.hidden[row], "weights_proj")[0] * q.numel() ** -0.5
        return self._rotate(q, self._cos_sin[step.positions[row]])[0], gates


class _V4Truth(LayerTruth):
    def _token_rows(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._linear(hidden, f"compressor.{name}") for name in ("wkv", "wgate")], dim=1)

    def _keys(self, tokens: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        members = starts[:, None] + torch.arange(-GROUP_SIZE, GROUP_SIZE, device=starts.device)
        weights = (self._weights["compressor.ape"], self._weights["compressor.norm.weight"])
        pooled = reference_groups.pool_v4(self._spec.encoding, tokens[members], members >= 0, *weights)
        return reference_groups.exact_v4(self._spec.encoding, pooled, self._cos_sin[starts])

    def _rotate(self, q: torch.Tensor, cos_sin_rows: torch.Tensor) -> torch.Tensor:
        return reference_groups.exact_v4(self._spec.encoding, q, cos_sin_rows[:, None])


class _QSATruth(LayerTruth):
    def _encode(self, vectors: torch.Tensor, side: str, positions: torch.Tensor) -> torch.Tensor:
        gains = self._weights[f"{side}_layernorm.weight"]
        return reference_groups.exact_qsa(
            self._spec.encoding, vectors, gains, self._cos_sin, positions.expand(3, -1)
        )

    def _token_rows(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._linear(hidden, "index_qk_proj")[:, -HEAD_DIM:]

    def _keys(self, tokens: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        return self._encode(tokens.view(-1, GROUP_SIZE, HEAD_DIM).mean(dim=1, keepdim=True), "k", starts)[:, 0]

    def _queries(self, step: LayerStep, row: slice) -> tuple[torch.Tensor, torch.Tensor]:
        q = self._linear(step.hidden[row], "index_qk_proj").view(1, -1, HEAD_DIM)[:, :-1]
        return self._encode(q, "q", step.positions[row])[0], qsa_weights(q)[0]


TRUTHS = {Family.DSA: LayerTruth, Family.V4: _V4Truth, Family.QSA: _QSATruth}
