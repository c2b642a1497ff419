import dataclasses
import json

import pytest

from indexfuse.settings import Settings, SettingsError, ShardRows, as_options, asks_for_the_plugin, read_options

SPLIT = "DISABLE_DSA_INDEXER_FUSION"


@pytest.mark.parametrize("name", ["enable", "strict", "hadamard"])
@pytest.mark.parametrize(
    ("spellings", "value"),
    [
        (["1", "TRUE", " yes ", "On\r\n", "y", "Enabled", '"1"', "'t'"], True),
        (["0", "False", "\tno", "OFF ", "n", "disabled", '"0"'], False),
    ],
)
def test_booleans_in_any_case_and_with_spaces(name, spellings, value):
    for text in spellings:
        assert Settings.from_environment({f"INDEXFUSE_{name.upper()}": text}) == Settings(**{name: value})


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"PATH": "x", "INDEXFUSE_HADAMARD": " ", SPLIT: ""}, Settings()),
        ({SPLIT: "1"}, Settings(split=True)),
        ({f"SGLANG_{SPLIT}": " True"}, Settings(split=True)),
        ({SPLIT: "0", f"SGLANG_{SPLIT}": "1"}, Settings(split=True)),
        ({f"SGLANG_{SPLIT}": "y"}, Settings(split=True)),
        ({"INDEXFUSE_SKIP": "one two"}, Settings(skip=frozenset({"one", "two"}))),
        *(
            ({f"INDEXFUSE{name}": "/opt/1"}, Settings())
            for name in (
                "_SERVICE_HOST",
                "_PORT",
                "_PORT_8000_TCP_ADDR",
                "_STRICT_SERVICE_PORT_HTTP",
                "_VERSION",
                "",
            )
        ),
        ({SPLIT: "off"}, Settings()),
        ({"INDEXFUSE_SKIP": " One, two,,"}, Settings(skip=frozenset({"one", "two"}))),
        ({"INDEXFUSE_SCRATCH_MIB": " 16 "}, Settings(scratch_mib=16)),
        ({"INDEXFUSE_SHARD_ROWS": '"Always"'}, Settings(shard_rows=ShardRows.ALWAYS)),
        ({"INDEXFUSE_SHARD_ROWS": "off"}, Settings(shard_rows=ShardRows.NEVER)),
        ({"INDEXFUSE_SCRATCH_MIB": "4096"}, Settings(scratch_mib=4096)),
    ],
)
def test_environment(environment, expected):
    assert Settings.from_environment(environment) == expected


@pytest.mark.parametrize(
    ("variable", "text", "advice"),
    [
        ("INDEXFUSE_ENABLE", "ture", "neither on"),
        (f"SGLANG_{SPLIT}", "yess", "neither on"),
        ("INDEXFUSE_PORTABL", "1", "Did you mean INDEXFUSE_PORTABLE"),
        ("INDEXFUSE_SHARD_ROWS", "1", "must be auto, always or never"),
        ("INDEXFUSE_SCRATCH", "64", "Did you mean INDEXFUSE_SCRATCH_MIB"),
        ("INDEXFUSE_DISABLE", "1", "To turn that off, set INDEXFUSE_ENABLE to 0"),
        ("INDEXFUSE_NO_STRICT", "1", "To turn that off, set INDEXFUSE_STRICT to 0"),
        ("INDEXFUSE_FUSION", "1", f"To turn the fusion off, set {SPLIT} to 1"),
        ("DISABLE_DSA_INDEX_FUSION", "1", f"set {SPLIT} to 1"),
        *(
            (name, "1", "Did you mean INDEXFUSE_ENABLE")
            for name in ("INDEXFUSE", "indexfuse_enable", "VLLM_USE_INDEXFUSE")
        ),
        ("INDEXFUSE_ENABLED", "1", "Did you mean INDEXFUSE_ENABLE"),
        ("INDEXFUSE_strict", "1", "Did you mean INDEXFUSE_STRICT"),
        ("INDEXFUSE_SPLIT", "1", f"set {SPLIT} to 1"),
        *[("INDEXFUSE_SCRATCH_MIB", text, "from 16 to 4096") for text in ("15", "4097", "-64", "64.0", "1G")],
    ],
)
def test_a_mistake_is_named_with_its_remedy(variable, text, advice):
    with pytest.raises(SettingsError, match=f"^{variable} .*{advice}"):
        Settings.from_environment({variable: text})


@pytest.mark.parametrize("skip", ["a, B", ["a", "B"], {"a", "B"}])
def test_options_override_only_what_they_give(skip):
    options = {"enable": True, "strict": "no", "hadamard": None, "skip": skip}
    assert read_options(options, "options") == {"enable": True, "strict": False, "skip": frozenset("ab")}


@pytest.mark.parametrize(
    ("options", "expected"),
    [(True, {"enable": True}), ("off", {"enable": False}), ({"Scratch-MiB": "64"}, {"scratch_mib": 64})],
)
def test_options_as_people_type_them(options, expected):
    assert read_options(options, "options") == expected


@pytest.mark.parametrize(
    ("variable", "text", "asks"),
    [
        ("INDEXFUSE_ENABLE", "ture", True),
        ("INDEXFUSE_ENABLED", "1", True),
        ("INDEXFUSE_ENABLED", "0", False),
        *((f"{prefix}ENABLE", "1", True) for prefix in ("INDEXFUZE_", "INDEXERFUSE_", "INDEXFUSE-")),
        ("INDEXER_ENABLE", "1", False),
        ("INDEXFUSE_DISABLE", "1", False),
        ("INDEXFUSE_HADAMARD", "maybe", False),
    ],
)
def test_a_misspelt_request_is_still_one(variable, text, asks):
    assert asks_for_the_plugin({variable: text}) is asks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([1], "options.enable is"),
        ({"disable": True}, "To turn that off, set 'enable' to 0"),
        ({"strikt": True}, "no setting 'strikt'. Did you mean 'strict'"),
        ({"enable": 2}, "options.enable is 2"),
        ({"scratch_mib": True}, "options.scratch_mib is True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SettingsError, match=message):
        read_options(options, "options")


@pytest.mark.parametrize("settings", [Settings(), Settings(True, True, True, False, frozenset("ab"), 64)])
def test_options_survive_json(settings):
    assert Settings(**read_options(json.loads(json.dumps(as_options(vars(settings)))), "options")) == settings


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings().enable = True
