"""Each rank scores and selects its rows of a prefill. Where that keeps the bytes, it also attends for them."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer

from indexfuse.hooks import Call, NotNeeded, PatchContext
from indexfuse.indexer.config import Family, family_of
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.sharding.planner import Prefill
from indexfuse.indexer.sharding.ranks import Ranks
from indexfuse.indexer.sharding.shards import attach, shards_of
from indexfuse.patches.common.conditions import has_usual_latents
from indexfuse.patches.common.sharding import HostTimes, Sharding
from indexfuse.patches.sglang.engine import ENGINE
from indexfuse.patches.sglang.targets import DSA_BACKEND, RUNNER, V4_ATTENTION_BACKEND

# From the serving suite's short turns. By default, V4's prefills have no graphs.
HOST = HostTimes(usual=1400, eager_v4=5600)
# `flashmla_kv` cuts a row's keys by the number of rows, and so rounds by it. `fa3` could not be tried.
SHARED_ATTENTION = "flashmla_sparse"
# None of these has rows or heads. Models with attention sinks never get here.
_SAME_FOR_ALL_ROWS = ("kv_cache", "sm_scale", "attn_sink", "allow_small_heads")


class SGLangRanks(Ranks):
    def can_gather(self) -> bool:
        return self.group.pynccl_comm is None or bool(self.group.pynccl_comm.available)

    def gather(self, rows: torch.Tensor, own: torch.Tensor, sizes: list[int]) -> None:
        self.group.all_gatherv(own, sizes, output=rows)


def own_ranks() -> Ranks:
    return SGLangRanks(get_parallel().attn_tp_group)


def group_size(context: PatchContext) -> int:
    size: int = get_parallel().attn_tp_size
    return size


def _others_read_the_indices(batch: Any) -> bool:
    return bool(
        # A stage hands a shared selection on to the next.
        get_parallel().pp_size > 1
        or getattr(batch.spec_info, "dsa_seed_topk_capture", None) is not None
        or get_global_indexer_capturer() is not None
        or envs.SGLANG_DSA_TOPK_BROADCAST.get()
    )


def _dsa_prefill(invariant: bool, backend: Any, batch: Any) -> tuple[Any, Prefill | None]:
    metadata = backend.forward_metadata
    if backend.use_mha:
        return metadata, None
    return metadata, Prefill(
        metadata.dsa_extend_seq_lens_list,
        metadata.indexer_seq_lens_cpu.tolist(),
        can_attend=invariant or backend.dsa_prefill_impl == SHARED_ATTENTION,
        needs_all_indices=_others_read_the_indices(batch),
    )


def _v4_prefill(backend: Any, batch: Any) -> tuple[Any, Prefill | None]:
    metadata = getattr(backend.forward_metadata, "indexer_metadata", None)
    if metadata is None or batch.seq_lens_cpu is None:
        return metadata, None
    return metadata, Prefill(batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist())


def _share_attention(context: PatchContext) -> None:
    @context.replace(f"{DSA_BACKEND}._forward_{SHARED_ATTENTION}", ignores=_SAME_FOR_ALL_ROWS)
    def attend_own_rows(
        call: Call, self: Any, q_all: torch.Tensor, v_head_dim: int, page_table_1: torch.Tensor,
        topk_length: torch.Tensor | None,
    ) -> Any:  # fmt: skip
        shards = shards_of(self.forward_metadata)
        if shards is None or not shards.attends:
            return call()
        # SGLang drops lengths that do not match its rows.
        lengths = topk_length if topk_length is not None and len(topk_length) == len(q_all) else None

        def attend(q: torch.Tensor, own: slice) -> Any:
            own_lengths = None if lengths is None else lengths[own]
            return call(q_all=q, page_table_1=page_table_1[own], topk_length=own_lengths)

        return shards.attend(q_all, v_head_dim, attend)


def declare(context: PatchContext, mode: Mode, ranks_of: Callable[[], Ranks]) -> None:
    if get_exec().moe.elastic_ep_backend:
        raise NotNeeded("a rank that recovers could not time the exchanges with the others")
    sharding = Sharding(context, ranks_of, logging.getLogger(ENGINE.logger), HOST)
    is_dsa = family_of(context.host.model_config) is Family.DSA
    backend = DSA_BACKEND if is_dsa else V4_ATTENTION_BACKEND
    describe = functools.partial(_dsa_prefill, mode.invariant) if is_dsa else _v4_prefill
    shares_attention = (
        is_dsa
        and not mode.portable
        and has_usual_latents(context.host.model_config)
        and (mode.invariant or get_exec().kernel.dsa_prefill_backend in (SHARED_ATTENTION, "flashmla_auto"))
    )
    open_captures = 0

    @context.wrap(f"{RUNNER}.alloc_memory_pool")
    def time_the_exchanges(call: Call, self: Any) -> Any:
        if not self.is_draft_worker:
            heads = self.model_config.num_attention_heads // get_parallel().attn_tp_size
            sharding.start(self.model, heads if shares_attention else 0)
        return call()

    @context.wrap(f"{RUNNER}.init_cuda_graphs")
    @context.wrap(f"{RUNNER}.init_prefill_cuda_graph")
    def capture_unshared(call: Call) -> Any:
        """torch's watchdog would poll an exchange while the next piece of the graph is captured."""
        nonlocal open_captures
        open_captures += 1
        try:
            return call()
        finally:
            open_captures -= 1

    @context.wrap(f"{backend}.init_forward_metadata")
    def plan_shards(call: Call, self: Any, forward_batch: Any) -> None:
        call()
        if forward_batch.forward_mode.is_extend_without_speculative() and not open_captures:
            metadata, prefill = describe(self, forward_batch)
            if prefill:
                attach(metadata, sharding.plan(prefill))

    # The deterministic mode's attention looks for the shards itself.
    if shares_attention and not mode.invariant:
        _share_attention(context)
