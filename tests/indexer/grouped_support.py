"""Configs, weights and sequences for the tests of V4 and QSA."""

import torch

from indexfuse import IndexerSpec, QSAIndexer, V4Indexer
from indexfuse.indexer.spec import Family
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.kernels.score import reference as score_reference
from tests.support import DEVICE, POISON, ints, poisoned_cache, randn

V4 = {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "q_lora_rank": 1024,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128],
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 16384,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 1024},
}
QSA = {
    "model_type": "qwen4_exp_text",
    "hidden_size": 2560,
    "head_dim": 256,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 16384,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
SMALL_V4 = V4 | {"hidden_size": 256, "q_lora_rank": 128, "index_n_heads": 4, "index_topk": 16}
SMALL_QSA = QSA | {"hidden_size": 256, "indexer_budget": 64}


def _coarse(*shape):
    """Quarters from -1 to 1. Sums of their products are exact, so no GEMM's order shows in a result."""
    return (torch.randint(-4, 5, shape) / 4).bfloat16()


def grouped_weights(spec):
    torch.manual_seed(1)
    if spec.family is Family.QSA:
        return {
            "index_qk_proj.weight": _coarse((spec.heads + 1) * 128, spec.hidden_size) / 16,
            "q_layernorm.weight": 0.3 * torch.randn(128),
            "k_layernorm.weight": 0.3 * torch.randn(128),
        }
    return {
        "wq_b.weight": _coarse(spec.heads * 128, spec.q_lora_rank) / 16,
        "weights_proj.weight": _coarse(spec.heads, spec.hidden_size) / 16,
        "compressor.wkv.weight": _coarse(256, spec.hidden_size) / 16,
        "compressor.wgate.weight": _coarse(256, spec.hidden_size) / 16,
        "compressor.ape": torch.randn(4, 256),
        "compressor.norm.weight": 1 + 0.3 * torch.randn(128),
    }


def loaded(config, *, fused=True, **conventions):
    spec = IndexerSpec.from_config(config, **conventions)
    indexer = (QSAIndexer if spec.family is Family.QSA else V4Indexer)(spec, device=DEVICE, fused=fused)
    indexer.load_weights(grouped_weights(spec))
    return indexer


class Sequence:
    """Tokens that each of `requests` requests holds, on shuffled pages of its own."""

    def __init__(self, spec, tokens, requests=1, page_keys=16, dtype=torch.bfloat16):
        self.is_qsa, self.dtype = spec.family is Family.QSA, dtype
        self.page_keys = page_keys if self.is_qsa else PAGE_SIZE
        self.hidden = _coarse(tokens, spec.hidden_size).to(DEVICE)
        self.q_latent = randn(tokens, spec.q_lora_rank, dtype=torch.bfloat16)
        # Unlike text's, an image's three coordinates differ.
        self.rope_positions = torch.randint(5000, (3, tokens)).to(DEVICE)
        width = tokens // 4 // self.page_keys + 1
        self.table = ints(torch.randperm(requests * width) + 1).view(requests, width)

    def start(self, indexer, **state):
        return Run(self, indexer, state)


class Run:
    def __init__(self, sequence, indexer, state):
        self.sequence, self.indexer = sequence, indexer
        self.state = indexer.new_state(len(sequence.table), **state)
        pages = sequence.table.numel() + 1
        self.cache = poisoned_cache(pages)
        if sequence.is_qsa:
            shape = (pages, sequence.page_keys, 128 * sequence.dtype.itemsize)
            self.cache = self.cache.new_full(shape, POISON).view(sequence.dtype)

    def arguments(self, chunks):
        sequence, positions = self.sequence, ints([p for chunk in chunks.values() for p in chunk], torch.int64)
        own = {"rope_positions": sequence.rope_positions[:, positions]}
        return {
            "hidden": sequence.hidden[positions],
            **(own if sequence.is_qsa else {"q_latent": sequence.q_latent[positions]}),
            "positions": positions,
            "requests": ints([request for request, chunk in chunks.items() for _ in chunk]),
            "state": self.state,
            "cache": self.cache,
            "block_table": sequence.table,
        }

    def batch(self, chunks, *, select=True, wrong=None):
        """`chunks` maps requests to their positions. Tokens marked `wrong` are another token's."""
        arguments = self.arguments(chunks)
        if wrong is not None:
            arguments["hidden"][wrong] *= -1
        if select:
            return self.indexer(**arguments)
        arguments.pop("q_latent", None)
        return self.indexer.write_keys(**arguments)

    def step(self, positions, *, select=True):
        return self.batch({0: positions}, select=select)

    def keys(self):
        keys, scales = score_reference.read_keys(
            self.cache, self.sequence.table[0], len(self.sequence.hidden) // 4
        )
        return keys.float() * scales[:, None]
