"""Everything that differs between the SGLang releases that indexfuse supports."""

import functools
import importlib.metadata
import inspect
from types import SimpleNamespace
from typing import Any

from indexfuse.hooks.patcher import in_range

_VERSION = importlib.metadata.version("sglang")
_OPS = "sglang.kernels.ops"
_FIRST_WITH = {
    "enable_kv_cache_sharding": "0.5.22",
    "enable_dsa_fused_indexer": "0.5.22",
    "enable_amd_monokernel": "0.5.23",
    "enable_nvidia_megakernel": "0.5.23",
    "enable_fp4_indexer": "1",
    "enable_flashindexer": "1",
}


@functools.cache
def _before(release: str) -> bool:
    return in_range(_VERSION, f"<{release}")


# Before, the constructor fuses adjacent-pair RoPE alone, and rotates keys exactly when it does not.
CAN_CHOOSE_FRONT = not _before("1")
CAN_BE_PORTABLE = not _before("1.0.1")
CAN_CAPTURE_PREFILL_FRONT = not _before("1.0.1")
HAS_ROCM_SHORTCUTS = not _before("1")
SCORES_V4_IN_STAGES = not _before("0.5.21")
INDEX_CACHE_MODULE = (
    f"{_OPS}.{'attention.dsa.index_buf_accessor' if _before('0.5.23') else 'kvcache.dsa_index_k_cache'}"
)
QSA_DECODE_TOP_K = f"{_OPS}.{'elementwise' if _before('0.5.21') else 'attention'}.fast_topk:fast_topk"
NARROW_ATTENTION_LAUNCHERS = [
    "decode_attention:decode_attention_fwd",
    *(f"extend_attention:extend_attention_fwd{form}" for form in ("", "_unified") if _before("1")),
]


def field(owner: Any, name: str) -> Any:
    """None in releases that predate it. In the others, its absence is an error."""
    return None if _before(_FIRST_WITH[name]) else getattr(owner, name)


def multiplexes() -> bool:
    """Whether prefill and decode run at once, on streams of their own. The option has since gone."""
    from sglang.srt.runtime_context import get_disagg

    return bool(getattr(get_disagg(), "enable_pdmux", False))


def data_parallel_rank(scheduler: Any) -> int:
    from sglang.srt.runtime_context import get_parallel

    return (scheduler.ps if _before("0.5.21") else get_parallel()).dp_rank or 0


def stock_front(config: Any) -> tuple[bool, bool]:
    """Whether stock would fuse this model's DSA front, and whether it would rotate the keys."""
    from sglang.srt.environ import envs
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    half_split = not getattr(config, "indexer_rope_interleave", False)
    if not CAN_CHOOSE_FRONT:
        fuses = not half_split and not envs.SGLANG_DISABLE_DSA_INDEXER_FUSION.get()
        return fuses, not fuses
    # Our own seam may be on it by now.
    fuses = inspect.unwrap(Indexer._can_use_dsa_indexer_fusion)(
        SimpleNamespace(skip_rope=False), config, half_split
    )
    return fuses, half_split if fuses else getattr(config, "index_apply_hadamard", True)
