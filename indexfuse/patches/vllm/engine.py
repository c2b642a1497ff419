"""Where the plugin meets vLLM's start-up."""

import importlib.metadata
from typing import Any

from indexfuse.hooks import Host
from indexfuse.hooks.engine import Engine, Worker
from indexfuse.patches.common.conditions import text_config_of
from indexfuse.patches.vllm.targets import ARGUMENTS, WORKER

TESTED = ">=0.35.0,<=0.36.0"


def _describe_worker(worker: Any) -> Worker:
    from vllm import envs

    config = worker.vllm_config
    host = Host(
        version=importlib.metadata.version("vllm"),
        model_config=text_config_of(config.model_config),
        engine_config=config,
        deterministic=envs.VLLM_BATCH_INVARIANT,
    )
    options = config.additional_config.get("indexfuse") if isinstance(config.additional_config, dict) else None
    return Worker(host, options, fixed_ranks=not config.parallel_config.enable_elastic_ep)


ENGINE = Engine(
    name="vllm",
    plugin_group="vllm.general_plugins",
    allow_list="VLLM_PLUGINS",
    empty_list_allows_none=True,
    logger="vllm.indexfuse",
    parser_target=f"{ARGUMENTS}.add_cli_args",
    options_target=f"{ARGUMENTS}.create_engine_config",
    load_target=f"{WORKER}.load_model",
    describe_worker=_describe_worker,
    swallows_plugin_errors=False,
)
