"""Let the ranks that join an elastic job compare their choices with those of the running ones."""

from typing import Any

from indexfuse.hooks import Call, NotNeeded, Patch, PatchContext
from indexfuse.patches.vllm.engine import TESTED, job_store
from indexfuse.patches.vllm.targets import RESCALE


def _apply(context: PatchContext) -> None:
    if not context.host.engine_config.parallel_config.enable_elastic_ep:
        raise NotNeeded("no rank can join")
    from indexfuse.hooks.agreement import hand_on

    @context.wrap(RESCALE)
    def hand_on_then_rescale(call: Call, reconfig_request: Any) -> Any:
        hand_on(job_store(reconfig_request.new_data_parallel_master_ip, reconfig_request.coord_store_port))
        return call()


PATCH = Patch(
    name="elastic-ranks",
    engine="vllm",
    target=RESCALE,
    tested=TESTED,
    why="Each rescaling opens a new store, in which a joining rank could not see what the others run.",
    until="The indexer patches go.",
    apply=_apply,
    is_fix=False,
)
