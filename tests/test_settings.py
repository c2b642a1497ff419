import dataclasses
import json

import pytest

from indexfuse.settings import Settings, SettingsError

SPLIT = "DISABLE_DSA_INDEXER_FUSION"


@pytest.mark.parametrize("name", ["enable", "strict", "hadamard"])
@pytest.mark.parametrize(
    ("spellings", "value"), [(["1", "TRUE", " yes ", "On\r\n"], True), (["0", "False", "\tno", "OFF "], False)]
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
        ({SPLIT: "off"}, Settings()),
        ({"INDEXFUSE_SKIP": " One, two,,"}, Settings(skip=frozenset({"one", "two"}))),
        ({"INDEXFUSE_SCRATCH_MIB": " 16 "}, Settings(scratch_mib=16)),
        ({"INDEXFUSE_SCRATCH_MIB": "4096"}, Settings(scratch_mib=4096)),
    ],
)
def test_environment(environment, expected):
    assert Settings.from_environment(environment) == expected


@pytest.mark.parametrize(
    ("variable", "text", "advice"),
    [
        ("INDEXFUSE_ENABLE", "ture", "Did you mean 'true'"),
        (f"SGLANG_{SPLIT}", "yess", "Did you mean 'yes'"),
        ("INDEXFUSE_ENABLED", "1", "Did you mean INDEXFUSE_ENABLE"),
        ("INDEXFUSE_strict", "1", "Did you mean INDEXFUSE_STRICT"),
        ("INDEXFUSE_SPLIT", "1", f"Did you mean {SPLIT}"),
        *[("INDEXFUSE_SCRATCH_MIB", text, "from 16 to 4096") for text in ("15", "4097", "-64", "64.0", "1G")],
    ],
)
def test_a_mistake_is_named_with_its_remedy(variable, text, advice):
    with pytest.raises(SettingsError, match=f"^{variable} .*{advice}"):
        Settings.from_environment({variable: text})


@pytest.mark.parametrize("skip", ["a, B", ["a", "B"], {"a", "B"}])
def test_options_override_only_what_they_give(skip):
    options = {"enable": True, "strict": "no", "hadamard": None, "skip": skip}
    settings = Settings(strict=True, hadamard=False, split=True).with_options(options, "options")
    assert settings == Settings(enable=True, hadamard=False, split=True, skip=frozenset("ab"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (True, "options must be an object"),
        ({"strikt": True}, "no setting 'strikt'. Did you mean 'strict'"),
        ({"enable": 2}, "options.enable is 2"),
        ({"scratch_mib": True}, "options.scratch_mib is True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SettingsError, match=message):
        Settings().with_options(options, "options")


@pytest.mark.parametrize("settings", [Settings(), Settings(True, True, True, False, frozenset("ab"), 64)])
def test_options_survive_json(settings):
    assert Settings().with_options(json.loads(json.dumps(settings.as_options())), "options") == settings


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings().enable = True
