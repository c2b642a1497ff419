"""The index cache's format, which is the engine's, and the sizes that the kernels accept."""

from collections.abc import Sequence
from dataclasses import dataclass

HEAD_DIM = 128
PAGE_SIZE = 64
# A page holds 64 x 128 FP8 key bytes, then 64 fp32 scales.
PAGE_KEY_BYTES = PAGE_SIZE * HEAD_DIM
PAGE_BYTES = PAGE_KEY_BYTES + PAGE_SIZE * 4

# V4 and QSA keep one key for each group of tokens.
GROUP_SIZE = 4
GROUP_ROPE_DIM = 64

# MLA's cache holds a latent and a RoPE key for each token: in bf16, in plain e4m3, or scaled.
LATENT_DIM, LATENT_ROPE_DIM = 512, 64
# Scaled: 512 FP8 bytes, one fp32 scale for each 128 of them, then the RoPE key in bf16.
SCALED_ROPE_BYTE = LATENT_DIM + 4 * 4
SCALED_LATENT_BYTES = SCALED_ROPE_BYTE + 2 * LATENT_ROPE_DIM

FP8_MAX = 448.0
AMAX_FLOOR = 1e-4

MAX_TOP_K = 2048
# The widest selection is QSA's: every token of its groups, and of the group that is still open.
MAX_ATTENDED = GROUP_SIZE * MAX_TOP_K + GROUP_SIZE - 1
MAX_HEADS = 128
# Keeps every sum of lengths that a kernel forms inside int32.
MAX_KEYS = 2**26
# Keeps offsets within one page of a plain cache inside int32.
MAX_PAGE_KEYS = 2**31 // HEAD_DIM


@dataclass(frozen=True)
class Encoding:
    """How a projected query or key becomes FP8. Writers and readers of one cache must share it."""

    rope_dim: int = 64
    rope_interleaved: bool = False
    norm_eps: float = 1e-6
    hadamard: bool = False
    pow2_query_scales: bool = False
    pow2_key_scales: bool = False
    # QSA's MRoPE: how many pairs follow the height, and how many the width. The rest follow time.
    mrope_pairs: tuple[int, int] = (0, 0)


def keys_per_page(cache_shape: Sequence[int]) -> int:
    """QSA's cache is plain: [pages, keys, 128] in bf16 or e4m3, with no scales."""
    return cache_shape[1] if len(cache_shape) == 3 else PAGE_SIZE


def pages_for(keys: int) -> int:
    return -(-keys // PAGE_SIZE)
