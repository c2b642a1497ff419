"""Everything that differs between the vLLM releases that indexfuse supports."""

import importlib.metadata
from typing import Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.v1.attention import backend

from indexfuse.hooks.patcher import in_range
from indexfuse.patches.vllm.targets import SCORING_MODULE, TOP_K

_VERSION = importlib.metadata.version("vllm")


def _before(release: str) -> bool:
    return in_range(_VERSION, f"<{release}")


CAN_BE_PORTABLE = not _before("0.35")
HAS_PREFILL_SELECTOR = not _before("0.35")
HAS_ROCM_SELECTORS = not _before("0.35")
HAS_EXTENSIBLE_CACHE = not _before("0.34")
_HAS_SHARD_Q = not _before("0.34")
_NAMES_ITS_SPLIT = not _before("0.35")
_HAS_LONGEST_ROW = not _before("0.33")
# QSA's index buffer holds groups. Before 0.36 it held their tokens, and then a column that counts those.
QSA_PICKED_COLUMNS = slice(-1 if _before("0.36") else None)
BLOCK_FP8_LINEAR = "vllm.model_executor.kernels.linear." + (
    "scaled_mm.deep_gemm:DeepGemmFp8BlockScaledMMKernel"
    if _before("0.36")
    else "fp8.deep_gemm:DeepGemmFp8BlockLinearKernel"
)

# Each of these, when true, sends some Blackwell steps to a selector of its own.
OTHER_SELECTOR_SWITCHES = [
    *(
        []
        if _before("0.34")
        else ["vllm.model_executor.kernels.attention.dsa.fused_mqa_topk:fused_mqa_topk_available"]
    ),
    *(f"{TOP_K}.{name}" for name in ("takes_bf16_logits", "prefill_takes_bf16_logits") if not _before("0.35")),
    *([f"{SCORING_MODULE}:is_deep_select_supported"] if in_range(_VERSION, "==0.34.*") else []),
]


def _attends_densely(mla_metadata: Any, graph_mode: CUDAGraphMode) -> bool:
    return (
        graph_mode != CUDAGraphMode.FULL
        and getattr(getattr(mla_metadata, "prefill", None), "use_dense_mha", False)
        and mla_metadata.num_decode_tokens == 0
        and not torch.cuda.is_current_stream_capturing()
    )


skips_scoring = _attends_densely if _before("0.35") else sparse_attn_indexer.should_skip_indexer_scoring


def shares_scoring(config: Any) -> bool:
    return in_range(_VERSION, ">=0.32,<0.34") and config.parallel_config.tensor_parallel_size > 1


def shards_hidden_states_from(config: Any) -> int | None:
    """The tokens from which a tensor-parallel DSA step gives each rank only its share of them."""
    parallel, speculation = config.parallel_config, config.speculative_config
    if _before("0.35") or parallel.tensor_parallel_size == 1 or envs.VLLM_RESIDUAL_SP_MIN_TOKENS <= 0:
        return None
    stays_whole = (
        parallel.pipeline_parallel_size > 1
        or config.attention_config.hisparse_config is not None
        or getattr(speculation, "uses_aux_hidden_states", False)
        or envs.VLLM_BATCH_INVARIANT
        or torch.version.hip
    )
    return None if stays_whole else max(envs.VLLM_RESIDUAL_SP_MIN_TOKENS, parallel.tensor_parallel_size)


def most_keys(chunk: Any) -> int:
    keys: int = chunk.max_seqlen_k if _HAS_LONGEST_ROW else chunk.total_seq_lens
    return keys


def shard_q_rows(prefill: Any) -> torch.Tensor | None:
    rows: torch.Tensor | None = prefill.shardq_gather_indices if _HAS_SHARD_Q else None
    return rows


def splits_rows(prefill: Any) -> bool:
    """From 0.35, a sequence-parallel split has no rows to gather."""
    return (prefill.shardq_split if _NAMES_ITS_SPLIT else shard_q_rows(prefill)) is not None


def most_decode_tokens(config: Any) -> int:
    tokens: int = 1 + config.num_speculative_tokens if _before("0.31") else backend.max_decode_query_len(config)
    return tokens


def block_table(runner: Any, cache_name: str) -> Any:
    """The last step's, for verify."""
    if not _before("0.32"):
        return runner.execute_model_state.attn_metadata[cache_name].block_table
    owns = [cache_name in group.layer_names for group in runner.kv_cache_config.kv_cache_groups]
    return runner.block_tables.input_block_tables[owns.index(True)]


def graph_sizes(requests: list[int], tokens: list[int]) -> dict[str, list[int]]:
    """A compilation config that captures decode steps of so many requests, and prefills of so many tokens."""
    if _before("0.34"):
        return {"cudagraph_capture_sizes": sorted({*requests, *tokens})}
    return {"decode_cudagraph_capture_request_sizes": requests, "prefill_cudagraph_capture_token_sizes": tokens}


def largest_prefill_graph(config: Any) -> int:
    graphs = config.compilation_config
    own_limit = None if _before("0.34") else graphs.max_prefill_cudagraph_capture_tokens
    return own_limit or graphs.max_cudagraph_capture_size or 0


def steps_bypass_the_worker(parallel: Any) -> bool:
    """The first Ray executor calls the model runner itself."""
    uses_ray = parallel.distributed_executor_backend == "ray"
    return uses_ray and _before("0.33") and not envs.VLLM_USE_RAY_V2_EXECUTOR_BACKEND
