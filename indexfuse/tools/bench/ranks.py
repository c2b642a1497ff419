"""Whole prefills under tensor parallelism: on this machine's GPUs, or on one as a projection."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from indexfuse.indexer.config import Family, family_of
from indexfuse.patches.common.harness.driver import Launch
from indexfuse.tools.bench import projection, serving
from indexfuse.tools.bench.workloads import LONGEST_CONTEXT, PREFILLS, SHORT_TURN, K
from indexfuse.tools.models import small as models
from indexfuse.tools.models.dsa import RANKS

CHUNK_TOKENS = 8 * K
TENSOR_PARALLEL = {"sglang": "tp_size", "vllm": "tensor_parallel_size"}
BACKEND = "dsa_prefill_backend"
SGLANG_BACKENDS = ("flashmla_sparse", "flashmla_kv")

Figures = dict[str, Any]


def usable_gpus() -> int:
    """Heads must divide among the ranks."""
    return min(1 << (torch.cuda.device_count().bit_length() - 1), RANKS)


def _time_pair(
    engine: str, launch: Launch, cases: list[str], *, projected: bool
) -> Iterator[tuple[str, Figures]]:
    moved = projection.moved_bytes(launch.model, create=True)
    observer = projection.projection_patch if projected else serving.report_patch
    with serving.started_pair(engine, launch, observer) as (stock, ours):
        for case in cases:
            serving.warm_up(case, (stock, ours))
            mode, moved[0] = serving.mode_name(launch), 0
            timing = serving.take_turns(case, stock, ours)
            figures = {"mode": mode, **timing._asdict(), "projected": projected}
            if projected:
                each_round, saved = int(moved[0]) / timing.rounds, timing.stock_us - timing.ours_us
                figures["bytes_a_token"] = round(each_round / PREFILLS[case].new[0])
                figures["break_even_gb_s"] = round(each_round / saved / 1000, 1) if saved > 0 else None
            yield case, figures


def measure(engine: str, source: Path, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Figures]]:
    """Each case's name and figures."""
    config = models.one_rank_config(source, LONGEST_CONTEXT)
    family, cases = family_of(config), list(PREFILLS)
    arguments = {TENSOR_PARALLEL[engine]: usable_gpus(), **arguments}
    ranks, variants = arguments[TENSOR_PARALLEL[engine]], [arguments]
    config = models.with_real_heads(config, RANKS if ranks == 1 else 1)
    if family is Family.DSA and ranks != 1:
        config["intermediate_size"] *= RANKS
    if family is Family.DSA and engine == "sglang":
        backends = [arguments[BACKEND]] if BACKEND in arguments else SGLANG_BACKENDS
        variants = [{"kv_cache_dtype": "fp8_e4m3", **arguments, BACKEND: each} for each in backends]
    elif family is Family.DSA and ranks == 1:
        # On real ranks, stock vLLM would split the others too.
        cases = [SHORT_TURN]
    with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
        launch = Launch(
            Path(folder),
            chunk_tokens=CHUNK_TOKENS,
            context_length=LONGEST_CONTEXT,
            cache_tokens=160 * K,
            # By default, only SGLang has graphs as large as a chunk.
            prefill_graph_tokens=(512, CHUNK_TOKENS) if engine == "sglang" else (512,),
        )
        models.write_model(launch.model, config, engine)
        for each in variants:
            names = {"ranks": RANKS if ranks == 1 else ranks, "attention": each.get(BACKEND, "")}
            pair = _time_pair(engine, replace(launch, engine_arguments=each), cases, projected=ranks == 1)
            yield from ((case, names | figures) for case, figures in pair)
