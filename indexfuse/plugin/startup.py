"""What the plugin does while an engine starts: add the flag, patch, agree, enforce and log."""

import argparse
import contextlib
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pluggy
import wrapt

import indexfuse
from indexfuse import patches as built_in
from indexfuse.hooks import Call, Host, Moment, Patch
from indexfuse.hooks.engine import Engine, Worker
from indexfuse.hooks.patcher import Outcome, Patcher, State
from indexfuse.hooks.seams import SeamError, make_seam
from indexfuse.hooks.specs import check_skipped_names, collect_patches, plugin_manager
from indexfuse.patches.common.metrics import METRICS_PATCH
from indexfuse.plugin.announcement import announce
from indexfuse.plugin.report import Report
from indexfuse.settings import (
    VARIABLES,
    Settings,
    SettingsError,
    as_options,
    asks_for_the_plugin,
    read_options,
    read_variables,
    unknown_variables,
)

OPTIONS = "--additional-config indexfuse"
# What follows if the engine no longer has one of the functions that start the plugin.
RUNS_STOCK = "The engine runs stock."
ONLY_VARIABLES = "Only the environment variables reach the plugin."
NO_METRICS = "The plugin's metrics go to the log."


class StartupError(RuntimeError):
    """The operator asked for indexfuse, and starting without it would not be what they asked for."""


def module_exists(name: str) -> bool:
    """Unlike `importlib.util.find_spec`, this imports none of the module's parents."""
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top)
    for part in rest:
        locations = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(part, list(locations)) if locations else None
    return spec is not None


class Startup:
    def __init__(self, engine: Engine, environment: Mapping[str, str]) -> None:
        self.engine = engine
        self.patcher = Patcher()
        # Patches that only watch. They apply last, whether or not the plugin is on.
        self.observers: list[Patch] = []
        # The last worker's. None while the plugin is off.
        self.report: Report | None = None
        self._environment = environment
        self._log = logging.getLogger(engine.logger)
        self._applied_with: Settings | None = None
        self._applied_to: Host | None = None
        self._warned: set[str] = set()
        # What the engine's arguments gave, in the process that parsed them.
        self._launcher_options: object = None

    @functools.cached_property
    def _manager(self) -> pluggy.PluginManager:
        return plugin_manager(built_in)

    @functools.cached_property
    def patches(self) -> list[Patch]:
        return collect_patches(self._manager, self.engine.name)

    def register(self) -> None:
        """Imports nothing of the engine: each seam goes in when the engine imports its module."""
        before_model_load, share_settings = self._before_model_load, self._share_settings

        def load_model(call: Call, self: Any) -> Any:
            before_model_load(self)
            return call()

        def create_config(call: Call, self: Any) -> Any:
            share_settings(self)
            return call()

        with self._errors_stop_the_engine():
            self.settings()
            if self.engine.options_target:
                self._hook(self.engine.options_target, create_config, ONLY_VARIABLES)
            self._hook(self.engine.parser_target, self._add_flag, ONLY_VARIABLES)
            self._hook(self.engine.load_target, load_model, RUNS_STOCK)
            if self.engine.metrics_target:
                self._hook(self.engine.metrics_target, self._add_metrics, NO_METRICS)
            self._schedule_import_patches()

    @contextlib.contextmanager
    def _errors_stop_the_engine(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.engine.swallows_plugin_errors:
                # The engine catches Exception around its plugins, and would start without us.
                raise SystemExit(f"indexfuse: {str(error).removeprefix('indexfuse: ')}") from error
            raise

    def _given(self, options: object) -> dict[str, Any]:
        """What is set. A bad setting stops a start that asked for the plugin, and leaves any other alone."""
        try:
            given = read_variables(self._environment)
            if options is not None:
                chosen = {"enable": True, **read_options(options, OPTIONS)}
                for name in sorted(
                    name for name in given.keys() & chosen.keys() if given[name] != chosen[name]
                ):
                    self._warn_once(
                        f"{VARIABLES[name]} differs from {name} in the engine's config, which holds."
                    )
                given |= chosen
            if given.get("enable") and given.get("skip"):
                check_skipped_names(Settings(**given), self._manager, {self.engine.name, *built_in.ENGINES})
        except SettingsError as error:
            if options is not None or asks_for_the_plugin(self._environment):
                raise
            self._warn_once(f"{error} The plugin stays off.")
            return {}
        for variable in unknown_variables(self._environment) if given.get("enable") else ():
            self._warn_once(f"{variable} is not a setting, and is ignored.")
        return given

    def settings(self, options: object = None) -> Settings:
        return Settings(**self._given(options))

    def _hook(self, target: str, handler: Callable[..., Any], if_lost: str) -> None:
        def install(module: object) -> None:
            # This runs once. If the importer swallowed its error, the next import would pass unpatched.
            with self._errors_stop_the_engine():
                try:
                    make_seam(target, handler, ignores=None).install()
                except SeamError as error:
                    self._lost_seam(error, if_lost)

        module = target.partition(":")[0]
        if module_exists(module):
            wrapt.register_post_import_hook(install, module)
        else:
            self._lost_seam(SeamError(f"{target} was not found (no module {module})"), if_lost)

    def _lost_seam(self, error: SeamError, consequence: str) -> None:
        settings = self.settings()
        if settings.enable and settings.strict and consequence == RUNS_STOCK:
            raise StartupError(f"indexfuse: cannot start in strict mode: {error}.") from error
        if settings.enable:
            self._warn_once(f"{error}. {consequence}")

    def _add_metrics(self, call: Call, app: Any) -> Any:
        """No patch, because ranks compare their patches, and only some share a process with a front end."""
        settings = self.settings(self._launcher_options)
        if settings.enable and METRICS_PATCH not in settings.skip and self.engine.add_metrics:
            try:
                return self.engine.add_metrics(call, app)
            except SeamError as error:
                self._lost_seam(error, NO_METRICS)
        return call()

    def _add_flag(self, call: Call, parser: argparse.ArgumentParser) -> Any:
        result, enable = call(), self.enable

        class Enable(argparse.Action):
            def __call__(self, *_: Any, **__: Any) -> None:
                enable()

        if "--indexfuse" not in parser._option_string_actions:
            parser.add_argument("--indexfuse", action=Enable, nargs=0, help="Serve with indexfuse's kernels.")
        return result

    def enable(self) -> None:
        # Engines drop the arguments that they do not know, but their workers inherit the environment.
        os.environ["INDEXFUSE_ENABLE"] = "1"
        self._schedule_import_patches()

    def _share_settings(self, arguments: Any) -> None:
        """In the engine's config, settings reach workers on other nodes and its compile cache key."""
        config = arguments.additional_config
        # Only what is set travels, so that a variable which is set on the workers alone still holds.
        if isinstance(config, dict) and (given := self._given(config.get("indexfuse"))).get("enable"):
            ours = {"indexfuse": as_options(given), "indexfuse_version": indexfuse.__version__}
            arguments.additional_config, self._launcher_options = {**config, **ours}, ours["indexfuse"]

    def _schedule_import_patches(self) -> None:
        if not self.settings().enable:
            return
        for patch in self.patches:
            if patch.moment is Moment.IMPORT:
                hook = functools.partial(self._apply_on_import, patch)
                wrapt.register_post_import_hook(hook, patch.target.partition(":")[0])

    def _apply_on_import(self, patch: Patch, module: object) -> None:
        # A worker's own options may have switched this patch off since it was scheduled.
        settings = self._applied_with or self.settings()
        if not settings.enable:
            return
        outcome = self.patcher.apply(patch, Host(importlib.metadata.version(self.engine.name)), settings)
        # This process may never have a worker to report it.
        if outcome.state is State.FAILED and settings.strict:
            with self._errors_stop_the_engine():
                raise StartupError(f"indexfuse: cannot start in strict mode: {outcome}.")
        if outcome.state is State.FAILED:
            self._warn_once(f"{outcome}. Stock code runs in its place.")

    def _before_model_load(self, engine_object: Any) -> None:
        try:
            worker = self.engine.describe_worker(engine_object)
        except Exception as error:
            # This also runs while the plugin is off, when nothing in it may stop the engine.
            reason = f"the engine's worker has changed ({type(error).__name__}: {error})"
            self._lost_seam(SeamError(reason), RUNS_STOCK)
            return
        if worker is not None:
            self.start_worker(worker)

    def decide(self, host: Host, settings: Settings, patcher: Patcher) -> list[Outcome]:
        """Doctor calls this too, with a patcher that installs nothing."""
        return [patcher.apply(patch, host, settings) for patch in self.patches]

    def start_worker(self, worker: Worker) -> None:
        settings = self.settings(worker.options)
        self._undo_stale_patches(settings, worker.host)
        self._applied_with, self._applied_to, self.report = settings, worker.host, None
        if settings.enable:
            outcomes = self.decide(worker.host, settings, self.patcher)
            if worker.fixed_ranks:
                outcomes = self._share_failed_checks(outcomes, worker.host, settings)
            self.report = Report(self.engine.name, worker.host.version, tuple(outcomes))
            self._agree(self.report, worker)
            self._announce(self.report, settings, worker.host)
        for observer in self.observers:
            outcome = self.patcher.apply(observer, worker.host, Settings())
            if outcome.state is not State.APPLIED:
                raise StartupError(f"indexfuse: {outcome}.")

    def _undo_stale_patches(self, settings: Settings, host: Host) -> None:
        # Observers go back in last: a patch that went in on top of one would hide its calls.
        stale = list(self.observers)
        # Comparing outcomes first keeps a plugin that is off from loading any extension.
        if self.patcher.outcomes.keys() - {observer.name for observer in self.observers}:
            same_job = settings == self._applied_with and host == self._applied_to
            for patch in self.patches:
                switched_off = not settings.enable or patch.name in settings.skip
                if switched_off or (patch.moment is Moment.MODEL_LOAD and not same_job):
                    stale.append(patch)
        self.patcher.undo(patch.name for patch in stale)

    def _share_failed_checks(self, outcomes: list[Outcome], host: Host, settings: Settings) -> list[Outcome]:
        from indexfuse.hooks.agreement import exchange

        ours = {outcome.patch: outcome.detail for outcome in outcomes if outcome.failed_check}
        failed = {
            name: Outcome(name, State.FAILED, f"rank {rank}'s {detail}", failed_check=True)
            for rank, message in enumerate(exchange(json.dumps(ours)))
            for name, detail in json.loads(message).items()
            if name not in ours
        }
        if not failed:
            return outcomes
        self.patcher.undo(failed)
        # Patches that went in later have gone out with them.
        known = self.patcher.outcomes
        known.update(failed)
        return [known.get(patch.name) or self.patcher.apply(patch, host, settings) for patch in self.patches]

    def _agree(self, report: Report, worker: Worker) -> None:
        from indexfuse.hooks import agreement

        try:
            if worker.fixed_ranks:
                agreement.agree_across_ranks(report.choices())
            if worker.job_store is not None:
                agreement.match_earlier_ranks(worker.job_store, report.choices())
        except agreement.DisagreementError:
            self._log.error("indexfuse %s.", report)
            raise

    def _announce(self, report: Report, settings: Settings, host: Host) -> None:
        from indexfuse.hooks.agreement import is_first_rank

        if refusal := report.refusal(strict=settings.strict, deterministic=host.deterministic):
            raise StartupError(f"indexfuse {report.title}: {refusal}")
        announce(report, self._log, is_first_rank=is_first_rank())

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._log.warning("indexfuse: %s", message)
