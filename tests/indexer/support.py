"""Configs, weights and requests for the indexer's tests."""

from dataclasses import dataclass

import pytest
import torch

from indexfuse import DSAIndexer, IndexerSpec
from indexfuse.kernels.common.layout import pages_for
from indexfuse.kernels.score import reference as score_reference
from tests.support import DEVICE, ints, poisoned_cache, randn, slots_of

YARN = {
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
V32 = {
    "model_type": "deepseek_v32",
    "hidden_size": 7168,
    "q_lora_rank": 1536,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", **YARN},
}
GLM5 = {
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "q_lora_rank": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "indexer_rope_interleave": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SMALL_SIZES = {
    "hidden_size": 256,
    "q_lora_rank": 192,
    "index_n_heads": 4,
    "index_topk": 32,
    "max_position_embeddings": 4096,
}
SMALL = V32 | SMALL_SIZES

both_paths = pytest.mark.parametrize("fused", [True, False], ids=["fused", "split"])


def random_weights(spec):
    def matrix(rows, columns):
        return (torch.randn(rows, columns) * columns**-0.5).bfloat16()

    return {
        "wq_b.weight": matrix(spec.heads * 128, spec.q_lora_rank),
        "wk.weight": matrix(128, spec.hidden_size),
        "weights_proj.weight": matrix(spec.heads, spec.hidden_size),
        "k_norm.weight": 1 + 0.3 * torch.randn(128),
        "k_norm.bias": 0.3 * torch.randn(128),
    }


def loaded_indexer(spec=None, weights=None, *, fused=True):
    spec = spec or IndexerSpec.from_config(SMALL)
    indexer = DSAIndexer(spec, device=DEVICE, fused=fused)
    indexer.load_weights(weights or random_weights(spec))
    return indexer


@dataclass
class Request:
    """One sequence on shuffled pages. Its RoPE positions start above 0, where every layout agrees."""

    hidden: torch.Tensor
    q_latent: torch.Tensor
    positions: torch.Tensor
    pages: torch.Tensor

    @classmethod
    def random(cls, spec, tokens, first_position=1000):
        return cls(
            randn(tokens, spec.hidden_size, dtype=torch.bfloat16),
            randn(tokens, spec.q_lora_rank, dtype=torch.bfloat16),
            torch.arange(tokens, device=DEVICE) + first_position,
            ints(torch.randperm(pages_for(tokens) + 1)[1:]),
        )

    def new_cache(self):
        return poisoned_cache(len(self.pages) + 1)

    def key_arguments(self, tokens, cache):
        slots = slots_of(self.pages, torch.arange(len(self.hidden), device=DEVICE))
        return {
            "hidden": self.hidden[tokens],
            "positions": self.positions[tokens],
            "slots": slots[tokens],
            "cache": cache,
        }

    def arguments(self, tokens, cache):
        lengths = ints(range(1, len(self.hidden) + 1))[tokens]
        return self.key_arguments(tokens, cache) | {
            "q_latent": self.q_latent[tokens],
            "block_table": self.pages[None],
            "lengths": lengths,
            "requests": torch.zeros_like(lengths),
        }

    def run(self, indexer, rows=4):
        """The last `rows` tokens' selections, after a key-only prefill of the rest, and the cache."""
        cache = self.new_cache()
        indexer.write_keys(**self.key_arguments(slice(-rows), cache))
        return indexer(**self.arguments(slice(-rows, None), cache)), cache

    def cached_keys(self, cache):
        codes, scales = score_reference.read_keys(cache, self.pages, len(self.hidden))
        return codes.float() * scales[:, None]


def recall(indices, expected):
    pairs = zip(indices.tolist(), expected.tolist(), strict=True)
    return sum(len(set(row) & set(wanted)) for row, wanted in pairs) / expected.numel()


def relative_error(values, expected):
    return ((values - expected).norm() / expected.norm()).item()
