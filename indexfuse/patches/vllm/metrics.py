"""Each of vLLM's workers keeps its metrics, and hands them over when the front end asks."""

import logging
from typing import Any

from indexfuse.hooks import Call, NotNeeded, PatchContext
from indexfuse.patches.common.indexer_patch import applied_mode
from indexfuse.patches.common.meter import Meter
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.engine import ENGINE
from indexfuse.patches.vllm.targets import METRICS_RPC, WORKER


def declare(context: PatchContext) -> None:
    if releases.steps_bypass_the_worker(context.host.engine_config.parallel_config):
        raise NotNeeded("the first Ray executor's steps cannot be counted")
    meter: Meter | None = None

    @context.wrap(f"{WORKER}.compile_or_warm_up_model")
    def warm_up_uncounted(call: Call) -> Any:
        nonlocal meter
        # An elastic job warms up again, and then counts from zero.
        meter = None
        result, parallel = call(), context.host.engine_config.parallel_config
        ranks = (parallel.data_parallel_index, *divmod(parallel.rank, parallel.tensor_parallel_size))
        log = logging.getLogger(ENGINE.logger)
        meter = Meter(applied_mode(context), ranks, log, "no /metrics route asks this worker")
        return result

    @context.wrap(f"{WORKER}.execute_model")
    def count_step(call: Call, scheduler_output: Any) -> Any:
        if meter is None or not (tokens := scheduler_output.total_num_scheduled_tokens):
            return call()
        return meter.step(call, tokens)

    @context.wrap(f"{WORKER}.{METRICS_RPC}")
    def answer(call: Call) -> Any:
        call()
        if meter is None:
            return None
        meter.poll()
        return meter.take()
