"""What the plugin needs to know about an engine, apart from its patches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from indexfuse.hooks.patch import Host


@dataclass(frozen=True)
class Worker:
    """A worker that is about to build its model."""

    host: Host
    # Settings given through the engine's own arguments.
    options: object = None
    # False for a rank that joins a running job, and so cannot meet the others as they start.
    fixed_ranks: bool = True
    # Set where ranks can join later: a key-value store that they share with the first ones.
    job_store: Any = None


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    # The entry-point group of its plugins, and the variable that lists those it may load.
    plugin_group: str = ""
    allow_list: str = ""
    # Whether that list, when empty, allows none instead of all.
    empty_list_allows_none: bool = False
    # A logger that the engine's own logging set-up prints.
    logger: str
    # The function that fills the engine's argument parser.
    parser_target: str
    # The method that turns arguments into a config, if its object has an `additional_config`.
    options_target: str | None = None
    # The method that builds the model, and what its object says about the job: None for a draft model.
    load_target: str
    describe_worker: Callable[[Any], Worker | None]
    swallows_plugin_errors: bool
    # Where the workers' metrics do not reach /metrics by themselves: the function that adds that route to an
    # `app`, and ours that runs it and adds them.
    metrics_target: str | None = None
    add_metrics: Callable[[Callable[[], Any], Any], Any] | None = None
