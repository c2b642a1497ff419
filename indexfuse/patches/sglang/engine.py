"""Where the plugin meets SGLang's start-up."""

import importlib.metadata
from typing import Any

from indexfuse.hooks import Host
from indexfuse.hooks.engine import Engine, Worker
from indexfuse.patches.common.conditions import text_config_of
from indexfuse.patches.sglang.targets import PARSER, RUNNER

TESTED = "==1.0.1"


def _describe_worker(runner: Any) -> Worker | None:
    if runner.is_draft_worker:
        return None
    from sglang.srt.runtime_context import get_exec, get_resources

    host = Host(
        version=importlib.metadata.version("sglang"),
        model_config=text_config_of(runner.model_config),
        engine_config=runner,
        deterministic=get_exec().deterministic.enable_deterministic_inference,
    )
    moe = get_exec().moe
    store = get_resources().tcp_store if moe.elastic_ep_backend else None
    return Worker(host, fixed_ranks=not moe.is_ep_joiner, job_store=store)


ENGINE = Engine(
    name="sglang",
    plugin_group="sglang.srt.plugins",
    allow_list="SGLANG_PLUGINS",
    logger="indexfuse",
    parser_target=PARSER,
    load_target=f"{RUNNER}.load_model",
    describe_worker=_describe_worker,
    swallows_plugin_errors=True,
)
