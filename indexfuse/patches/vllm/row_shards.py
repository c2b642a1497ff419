"""The prefills that vLLM leaves unsplit: each rank scores and selects its rows, and all get the indices."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_tp_group

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.sharding.planner import Prefill
from indexfuse.indexer.sharding.ranks import Ranks
from indexfuse.indexer.sharding.shards import attach
from indexfuse.patches.common.sharding import HostTimes, Sharding
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.engine import ENGINE
from indexfuse.patches.vllm.targets import INDEXER_METADATA_BUILDER, WORKER

# From the serving suite's short turns. V4's is from the slowest host seen, where a split cost it 3 to 6%.
HOST = HostTimes(usual=600, eager_v4=7600)


class VllmRanks(Ranks):
    def can_gather(self) -> bool:
        nccl = self.group.device_communicator.pynccl_comm
        return nccl is not None and not nccl.disabled

    def gather(self, rows: torch.Tensor, own: torch.Tensor, sizes: list[int]) -> None:
        # The group's own method would allocate, beyond what memory profiling has seen.
        self.group.device_communicator.pynccl_comm.all_gatherv(rows, own, sizes)


def own_ranks() -> Ranks:
    return VllmRanks(get_tp_group())


def group_size(context: PatchContext) -> int:
    size: int = context.host.engine_config.parallel_config.tensor_parallel_size
    return size


def declare(context: PatchContext, mode: Mode, ranks_of: Callable[[], Ranks]) -> None:
    context.require("vllm.distributed.device_communicators.pynccl:PyNcclCommunicator.all_gatherv")
    host = HOST._replace(v4_graph_rows=releases.largest_prefill_graph(context.host.engine_config))
    sharding = Sharding(context, ranks_of, logging.getLogger(ENGINE.logger), host)

    @context.wrap(f"{WORKER}.determine_available_memory")
    def time_the_exchanges(call: Call, self: Any) -> Any:
        sharding.start(self.get_model())
        return call()

    @context.wrap(INDEXER_METADATA_BUILDER)
    def plan_shards(call: Call, common_attn_metadata: Any) -> Any:
        metadata, batch = call(), common_attn_metadata
        if metadata.prefill is not None and not releases.splits_rows(metadata.prefill):
            # Decode and draft rows come first, and every rank takes those.
            first, end = metadata.num_decodes, metadata.num_decodes + metadata.num_prefills
            new_tokens = batch.query_start_loc_cpu[first : end + 1].diff().tolist()
            lengths = batch.seq_lens_cpu_upper_bound[first:end].tolist()
            attach(metadata, sharding.plan(Prefill(new_tokens, lengths, metadata.num_decode_tokens)))
        return metadata
