"""Startup's own logic, on a toy. tests/patches has its meeting with the real engines."""

import argparse
import importlib
import json
import logging
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from indexfuse import __version__
from indexfuse import patches as built_in
from indexfuse.hooks import Host, Moment, NotNeeded, Unsupported, agreement, hookimpl
from indexfuse.hooks.engine import Engine, Worker
from indexfuse.hooks.patcher import Outcome, State
from indexfuse.indexer.mode import Front, Mode
from indexfuse.kernels.common.launch import Target
from indexfuse.plugin.report import Report
from indexfuse.plugin.startup import Startup, StartupError, module_exists
from indexfuse.settings import SettingsError
from tests.hooks.support import raising, tagging_patch
from tests.support import run_python

RUNNER = """
def fill(parser): return parser

class Runner:
    def __init__(self, worker): self.worker = worker
    def load(self):
        from . import model
        return model.layer()
"""
ON = {"INDEXFUSE_ENABLE": "1"}
STRICT = ON | {"INDEXFUSE_STRICT": "1"}
HOST = Host("1.0")


class Toy:
    def __init__(self, name):
        self.name = name
        self.patches = [self.patch("a")]

    def patch(self, name, **fields):
        return tagging_patch(name, f"{self.name}.core.model:layer", engine=self.name, **fields)

    def register(self, environment, **fields):
        engine = Engine(
            name=self.name,
            logger="toy",
            parser_target=f"{self.name}.core.runner:fill",
            load_target=f"{self.name}.core.runner:Runner.load",
            describe_worker=lambda runner: runner.worker,
            swallows_plugin_errors=False,
        )
        startup = Startup(replace(engine, **fields), environment)
        startup.register()
        return startup

    def module(self, name):
        return importlib.import_module(f"{self.name}.core.{name}")

    def load(self, host=HOST, **fields):
        """The names of the patches that the model ran through, innermost first."""
        return self.module("runner").Runner(Worker(host, **fields)).load()


@pytest.fixture
def toy(write, install, unique_name, monkeypatch, caplog):
    # `core` has no __init__.py, like sglang.srt.
    write(f"{unique_name}/__init__.py")
    write(f"{unique_name}/core/runner.py", RUNNER)
    write(f"{unique_name}/core/model.py", "def layer(): return []")
    install(unique_name)
    toy = Toy(unique_name)
    monkeypatch.setattr(built_in, "indexfuse_patches", hookimpl(lambda engine: toy.patches))
    caplog.set_level(logging.INFO, "toy")
    return toy


@pytest.fixture
def summaries(monkeypatch):
    sent = []
    monkeypatch.setattr(agreement, "agree_across_ranks", sent.append)
    return sent


def test_registering_imports_neither_torch_nor_an_engine():
    script = """
        import sys
        from indexfuse.patches import ENGINES
        from indexfuse.plugin.startup import Startup
        for engine in ENGINES.values():
            Startup(engine, {"INDEXFUSE_ENABLE": "1"}).register()
        print(sorted({"torch", "triton", "sglang", "vllm"} & set(sys.modules)))
    """
    assert run_python("-c", script).stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("module", "exists"), [("core.model", True), ("gone.model", False), ("core.model.x", False)]
)
def test_looking_for_a_module_imports_nothing(toy, module, exists):
    assert module_exists(f"{toy.name}.{module}") is exists
    assert toy.name not in sys.modules


@pytest.mark.parametrize("environment", [{}, {"INDEXFUSE_ENABLE": "0", "INDEXFUSE_STRICT": "1"}])
def test_off_changes_nothing_but_the_flag(toy, caplog, summaries, environment):
    toy.patches.append(toy.patch("early", moment=Moment.IMPORT))
    toy.register(environment)
    fill = toy.module("runner").fill
    assert "--indexfuse" in fill(fill(argparse.ArgumentParser())).format_help()
    assert toy.load() == caplog.messages == summaries == []


def test_a_short_line_says_what_serves_and_details_have_their_own(toy, caplog):
    mode = Mode(target=Target(90, 132), front=Front.SPLIT, reason="LoRA " * 30, hadamard=True)
    toy.patches = [
        replace(toy.patch("dsa-indexer"), apply=lambda context: context.note(str(mode)) or mode),
        *(toy.patch("a"), toy.patch("b", then=raising(NotNeeded("dense model"))), toy.patch("c")),
    ]
    toy.register(ON | {"INDEXFUSE_SKIP": "C"})
    assert toy.name not in sys.modules
    caplog.set_level(logging.DEBUG, "toy")
    assert toy.load() == ["a"]
    assert [line[1:] for line in caplog.record_tuples] == [
        (
            logging.INFO,
            f"indexfuse {__version__} in {toy.name} 1.0: dsa-indexer applied (split path, Hadamard basis).",
        ),
        (logging.INFO, f"indexfuse: dsa-indexer applied ({mode})."),
        (logging.INFO, "indexfuse: a applied."),
        (logging.DEBUG, "indexfuse: b not needed (dense model)."),
        (logging.INFO, "indexfuse: c left out (named in INDEXFUSE_SKIP)."),
    ]


def test_other_ranks_log_only_that_line_and_their_own_failures(toy, caplog, monkeypatch):
    monkeypatch.setattr(agreement, "is_first_rank", lambda: False)
    toy.patches.append(toy.patch("dsa-indexer", then=raising(Unsupported("cuda:3 is too old"))))
    toy.register(ON)
    toy.load()
    assert [(level, line.partition(": ")[2]) for _, level, line in caplog.record_tuples] == [
        (logging.INFO, "dsa-indexer could not apply (stock runs)."),
        (logging.WARNING, "dsa-indexer could not apply (cuda:3 is too old). Stock code runs in its place."),
    ]


@pytest.mark.parametrize("front", Front)
def test_the_longest_first_line_fits_a_terminal(front):
    limit = None if front is Front.ENGINE else 1024
    mode = Mode(target=Target(80, 108), front=front, engine_front_from=limit, portable=True, hadamard=True)
    report = Report("sglang", "0.5.20", (Outcome("dsa-indexer", State.APPLIED, result=mode),))
    assert len(f"indexfuse {report.headline()}.") <= 120


def test_the_report_holds_what_the_line_says_and_survives_json(toy, caplog):
    mode = Mode(target=Target(90, 132), front=Front.SPLIT, reason="LoRA", hadamard=True)
    toy.patches = [replace(toy.patch("dsa-indexer"), apply=lambda context: mode), toy.patch("b")]
    startup = toy.register(ON | {"INDEXFUSE_SKIP": "b"})
    toy.load()
    copy = Report.from_json(json.loads(json.dumps(startup.report.to_json())))
    assert (copy, copy.mode) == (startup.report, mode)
    assert [(each.patch, each.state) for each in copy.outcomes] == [
        ("dsa-indexer", "applied"),
        ("b", "left out"),
    ]
    assert caplog.messages[0] == f"indexfuse {copy.headline()}."


def test_a_patch_follows_those_that_it_needs_and_stays_out_with_them(toy):
    toy.patches = [toy.patch("b", needs=("a",)), toy.patch("a"), toy.patch("c")]
    startup = toy.register(ON)
    assert toy.load() == ["a", "b", "c"]
    assert toy.load(options={"skip": ["a"]}) == ["c"]
    assert "b not needed (it needs a, which is not in place)" in str(startup.report)


def test_a_need_that_is_no_patch_is_a_failure(toy):
    toy.patches = [toy.patch("b", needs=("z",))]
    toy.register(STRICT)
    with pytest.raises(StartupError, match="it needs z, and no such patch"):
        toy.load()


def test_a_flag_parsed_after_registration_enables_it(toy):
    environment = {}
    toy.register(environment)
    environment.update(ON)
    assert toy.load() == ["a"]


def test_a_draft_model_is_no_new_start(toy, caplog):
    toy.register(ON)
    assert toy.load() == toy.module("runner").Runner(None).load() == ["a"]
    assert caplog.text.count(" 1.0: ") == 1


@pytest.mark.parametrize(
    ("then", "version", "layers", "message"),
    [(raising(Unsupported("FP4")), "1.0", [], "(FP4). Stock code runs"), (None, "2.0", ["a"], "is untested")],
)
def test_a_fallback_or_an_untested_release_warns(toy, caplog, then, version, layers, message):
    toy.patches = [toy.patch("a", then=then)]
    toy.register(ON)
    assert toy.load(Host(version)) == layers
    [line] = [line for _, level, line in caplog.record_tuples if level == logging.WARNING]
    assert message in line


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize(("environment", "mode"), [(STRICT, "Strict"), (ON, "Deterministic")])
def test_a_fallback_stops_the_model_load_in_these_modes(toy, swallows, environment, mode):
    toy.patches = [toy.patch("a", then=raising(Unsupported("FP4")))]
    toy.register(environment, swallows_plugin_errors=swallows)
    with pytest.raises(StartupError, match=rf"a could not apply \(FP4\). {mode} mode"):
        toy.load(Host("1.0", deterministic=mode == "Deterministic"))


def test_a_broken_extension_stops_a_strict_start_unless_it_is_skipped(toy, install):
    install("toy_broken", "import toy_missing")
    toy.register(STRICT)
    with pytest.raises(StartupError, match=r"extension-toy_broken could not apply .*toy_missing"):
        toy.load()
    assert toy.load(options={"skip": ["extension-toy_broken"]}) == ["a"]


@pytest.mark.parametrize(("swallows", "error"), [(False, SettingsError), (True, SystemExit)])
@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (
            ON | {"INDEXFUSE_SKIP": "dsa-indxer"},
            "names 'dsa-indxer', which is no patch. Did you mean 'dsa-indexer'",
        ),
        (ON | {"INDEXFUSE_HADAMARD": "maybe"}, "INDEXFUSE_HADAMARD is 'maybe'"),
        ({"INDEXFUSE_ENABLED": "1"}, "Did you mean INDEXFUSE_ENABLE"),
    ],
)
def test_a_bad_setting_stops_a_start_that_asked_for_the_plugin(toy, swallows, error, environment, message):
    toy.patches.append(tagging_patch("dsa-indexer", "other:layer", engine="sglang"))
    with pytest.raises(error, match=message):
        toy.register(environment, swallows_plugin_errors=swallows)


def test_a_bad_setting_only_warns_in_any_other_start(toy, caplog):
    toy.register({"INDEXFUSE_HADAMART": "1"})
    assert toy.load() == []
    [line] = caplog.messages
    assert "Did you mean INDEXFUSE_HADAMARD? The plugin stays off" in line


def test_a_stranger_among_the_variables_is_named_and_a_service_is_not(toy, caplog):
    toy.register(ON | {"INDEXFUSE_DEBUG": "1", "INDEXFUSE_SERVICE_HOST": "10.0.0.1"})
    assert toy.load() == ["a"]
    assert caplog.messages[:-2] == ["indexfuse: INDEXFUSE_DEBUG is not a setting, and is ignored."]


def test_a_workers_variable_holds_unless_the_launcher_set_another_value(toy, caplog):
    arguments, seen = SimpleNamespace(additional_config={}), []
    toy.register(ON | {"INDEXFUSE_SCRATCH_MIB": "64"})._share_settings(arguments)
    toy.patches = [toy.patch("a", then=lambda context: seen.append(context.settings))]
    worker = toy.register({"INDEXFUSE_SELECTION_ONLY": "1", "INDEXFUSE_SCRATCH_MIB": "32"})
    worker.start_worker(Worker(HOST, arguments.additional_config["indexfuse"]))
    assert (seen[0].selection_only, seen[0].scratch_mib) == (True, 64)
    assert "INDEXFUSE_SCRATCH_MIB differs from scratch_mib" in caplog.text


def test_a_rank_that_joins_must_match_the_job_in_any_later_store(toy):
    first, later = torch.distributed.HashStore(), torch.distributed.HashStore()
    toy.register(ON)
    toy.load(job_store=first)
    agreement.hand_on(later)
    assert toy.load(fixed_ranks=False, job_store=first) == ["a"]
    with pytest.raises(agreement.DisagreementError, match=r"a left out, but the job runs .* a applied"):
        toy.load(fixed_ranks=False, job_store=later, options={"skip": "a"})


def test_an_import_patch_that_fails_stops_a_strict_launcher(toy):
    toy.patches = [toy.patch("early", moment=Moment.IMPORT, then=raising(Unsupported("no seam")))]
    toy.register(STRICT)
    with pytest.raises(StartupError, match="early could not apply"):
        toy.module("model")


def test_no_error_in_registration_can_be_swallowed(toy):
    toy.patches *= 2
    with pytest.raises(SystemExit, match="More than one"):
        toy.register(ON | {"INDEXFUSE_SKIP": "a"}, swallows_plugin_errors=True)


@pytest.mark.parametrize("target", ["gone:Runner.load", "runner:Runner.gone", "runner:fill"])
class TestALostSeam:
    @pytest.mark.parametrize(("environment", "warnings"), [({}, 0), (ON, 1)])
    def test_leaves_stock(self, toy, caplog, target, environment, warnings):
        toy.register(environment, load_target=f"{toy.name}.core.{target}")
        assert toy.name not in sys.modules
        assert toy.load() == []
        assert [line.endswith("The engine runs stock.") for line in caplog.messages] == [True] * warnings

    @pytest.mark.parametrize(("swallows", "error"), [(False, StartupError), (True, SystemExit)])
    def test_stops_a_strict_start(self, toy, target, swallows, error):
        def start():
            toy.register(STRICT, load_target=f"{toy.name}.core.{target}", swallows_plugin_errors=swallows)
            toy.module("runner")

        with pytest.raises(error, match=f"^indexfuse: cannot start in strict mode: .*{target}"):
            start()


def test_a_lost_flag_does_not_stop_a_strict_start(toy, caplog):
    toy.register(STRICT, parser_target=f"{toy.name}.core.runner:gone")
    assert toy.load() == ["a"]
    assert "Only the environment variables" in caplog.text


@pytest.mark.parametrize("error", [AttributeError("server_args"), TypeError("to_dict")])
def test_a_changed_worker_stops_only_a_strict_start(toy, caplog, error):
    environment = {}
    toy.register(environment, describe_worker=raising(error))
    assert toy.load() == caplog.messages == []
    environment.update(STRICT)
    with pytest.raises(StartupError, match=f"worker has changed .*{error}"):
        toy.load()


def test_an_import_patch_applies_without_a_worker(toy):
    toy.patches.append(toy.patch("early", moment=Moment.IMPORT))
    toy.register(ON)
    assert toy.module("model").layer() == ["early"]
    assert toy.load() == ["early", "a"]


def test_an_import_patch_that_imports_its_own_target_applies_once(toy):
    toy.patches = [toy.patch("early", moment=Moment.IMPORT)]
    toy.register(ON)
    assert toy.load() == ["early"]


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("options", [{"enable": False}, {"skip": "early"}])
def test_options_switch_an_import_patch_off(toy, imported, options):
    toy.patches = [toy.patch("early", moment=Moment.IMPORT)]
    toy.register(ON)
    if imported:
        toy.module("model")
    assert toy.load(options=options) == []


def test_observers_stay_outermost_as_settings_change(toy):
    toy.register({}).observers.append(toy.patch("probe"))
    for options, layers in [(None, []), ({}, ["a"]), ({}, ["a"]), ({"split": True}, ["a"]), (None, [])]:
        assert toy.load(options=options) == [*layers, "probe"]


def test_an_observer_that_cannot_apply_is_fatal(toy):
    toy.register({}).observers.append(toy.patch("probe", then=raising(Unsupported("no graphs"))))
    with pytest.raises(StartupError, match="probe could not apply"):
        toy.load()


def test_another_model_in_the_same_process_is_planned_anew(toy):
    planned = []
    toy.patches = [toy.patch("a", then=lambda context: planned.append(context.host.model_config["heads"]))]
    toy.register(ON)
    assert [toy.load(Host("1.0", {"heads": heads})) for heads in (64, 64, 32)] == [["a"]] * 3
    assert planned == [64, 32]


def test_fixed_ranks_compare_choices_but_not_the_wording_of_failures(toy, summaries):
    toy.patches = [
        toy.patch("a", then=lambda context: context.note("fused")),
        toy.patch("b", then=raising(Unsupported("cuda:3 is too old"))),
    ]
    toy.register(ON)
    toy.load(fixed_ranks=False)
    toy.load()
    assert summaries == [f"{__version__} in {toy.name} 1.0: a applied (fused); b could not apply"]


def test_a_rank_that_disagrees_logs_its_own_reason(toy, caplog, monkeypatch):
    monkeypatch.setattr(agreement, "agree_across_ranks", raising(agreement.DisagreementError()))
    toy.patches = [toy.patch("a", then=raising(Unsupported("cuda:3 is too old")))]
    toy.register(ON)
    with pytest.raises(agreement.DisagreementError):
        toy.load()
    assert "cuda:3 is too old" in caplog.text


def failing_check(context):
    context.check(raising(Unsupported("wrong bytes")))


def test_a_failed_self_check_keeps_stock_or_stops_a_strict_start(toy, caplog):
    toy.patches = [toy.patch("a", then=failing_check), toy.patch("b")]
    environment = dict(ON)
    toy.register(environment)
    assert toy.load() == ["b"]
    assert "a could not apply (self-check: wrong bytes)" in caplog.text
    environment.update(STRICT)
    with pytest.raises(StartupError, match="wrong bytes"):
        toy.load()


def test_another_ranks_failed_self_check_keeps_stock_here_too(toy, caplog, monkeypatch):
    replies = iter([lambda ours: [ours, '{"a": "self-check: wrong bytes"}'], lambda ours: [ours, ours]])
    monkeypatch.setattr(agreement, "exchange", lambda message, *_: next(replies)(message))
    toy.patches = [toy.patch("a"), toy.patch("b")]
    toy.register(ON)
    assert toy.load() == ["b"]
    assert "a could not apply (rank 1's self-check: wrong bytes)" in caplog.text
