"""SGLang's own scorer, which stays faster than ours for some long prefills."""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.runtime_context import get_parallel

from indexfuse.hooks import PatchContext
from indexfuse.kernels.select.gathered import HEADS, HostScorer


def deep_gemm_scores(*arguments: Any) -> torch.Tensor:
    import deep_gemm

    scores: torch.Tensor = deep_gemm.fp8_mqa_logits(*arguments, clean_logits=False)
    return scores


def host_scorer(context: PatchContext) -> HostScorer | None:
    # In deterministic mode, a row's scores must not depend on its chunk. A pipeline's receive
    # holds a multiprocessor, which would cost DeepGEMM a whole wave.
    if context.host.deterministic or get_parallel().pp_size > 1:
        return None
    if context.host.model_config["index_n_heads"] != HEADS or not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
        return None
    context.note("DeepGEMM scores long prefills")
    return deep_gemm_scores
