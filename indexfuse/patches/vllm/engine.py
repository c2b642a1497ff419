"""Where the plugin meets vLLM's start-up."""

import importlib.metadata
import logging
from collections.abc import Callable
from typing import Any

from indexfuse.hooks import Host
from indexfuse.hooks.engine import Engine, Worker
from indexfuse.patches.common.conditions import text_config_of
from indexfuse.patches.vllm.targets import ARGUMENTS, METRICS_MODULE, WORKER

TESTED = ">=0.35.0,<=0.36.0"


def job_store(address: str, port: int) -> Any:
    from vllm.distributed.utils import get_cached_tcp_store_client

    return get_cached_tcp_store_client(address, port)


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
    parallel = config.parallel_config
    # Under elastic expert parallelism, torch's own group holds one engine's ranks, which start together.
    store = (
        job_store(parallel.data_parallel_master_ip, parallel._coord_store_port)
        if parallel.enable_elastic_ep
        else None
    )
    return Worker(host, options, job_store=store)


def _add_metrics(attach_route: Callable[[], Any], app: Any) -> Any:
    from indexfuse.patches.vllm.metrics_route import add_to_route

    return add_to_route(attach_route, app, logging.getLogger(ENGINE.logger))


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
    metrics_target=f"{METRICS_MODULE}:attach_router",
    add_metrics=_add_metrics,
)
