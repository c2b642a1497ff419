"""The switches, parsed once into one frozen object."""

import difflib
import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

PREFIX = "INDEXFUSE_"
SPLIT_VARIABLE = "DISABLE_DSA_INDEXER_FUSION"

SPLIT_VARIABLES = (SPLIT_VARIABLE, f"SGLANG_{SPLIT_VARIABLE}")

_YES = ("1", "true", "t", "yes", "y", "on", "enable", "enabled")
_NO = ("0", "false", "f", "no", "n", "off", "disable", "disabled")
# Kubernetes defines these for each service, and someone will call theirs indexfuse.
_OF_A_SERVICE = re.compile(r"_SERVICE_|_PORT($|_)")
_NEGATION = re.compile(r"DISABL|(^|_)(NO|NOT|NON|OFF|WITHOUT)(_|$)")
_SCRATCH_MIB_RANGE = range(16, 4097)


class SettingsError(ValueError):
    """A switch has a name or a value that indexfuse does not know."""


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(valid), n=1, cutoff=0)[0]


class ShardRows(enum.StrEnum):
    """Which prefills the tensor-parallel ranks split by rows."""

    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


@dataclass(frozen=True)
class Settings:
    enable: bool = False
    strict: bool = False
    split: bool = False
    # None keeps the basis in which the engine would write its cache.
    hadamard: bool | None = None
    skip: frozenset[str] = frozenset()
    scratch_mib: int = 256
    selection_only: bool = False
    # Makes a Hopper GPU run what an A100 would.
    portable: bool = False
    # Admits the deterministic modes where `batch_invariant` has not been seen to pass.
    assume_invariant: bool = False
    shard_rows: ShardRows = ShardRows.AUTO

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Settings":
        return cls(**read_variables(environment))

    @property
    def scratch_bytes(self) -> int:
        return self.scratch_mib << 20


# Each setting's variable.
VARIABLES = {each.name: PREFIX + each.name.upper() for each in fields(Settings)} | {"split": SPLIT_VARIABLE}


def read_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    """The settings that are set, by their field names."""
    for variable, meant in unknown_variables(environment).items():
        if meant:
            raise SettingsError(f"{variable} is not a setting. {_advice(variable, meant, VARIABLES[meant])}")
    texts = {name: _unquoted(text) for name, text in environment.items() if "FUS" in name}
    values = {name: _parse(name, each, texts[each]) for name, each in VARIABLES.items() if texts.get(each)}
    if texts.get(engines := SPLIT_VARIABLES[1]):
        values["split"] = parse_boolean(engines, texts[engines]) or values.get("split", False)
    return values


def read_options(options: object, source: str) -> dict[str, Any]:
    """The same from JSON: an object whose keys are the field names, or just on or off."""
    values = {}
    for key, value in options.items() if isinstance(options, Mapping) else [("enable", options)]:
        name = str(key).lower().replace("-", "_")
        if name not in VARIABLES:
            meant = _meant(name.upper()) or ""
            raise SettingsError(f"{source} has no setting {key!r}. {_advice(name.upper(), meant, repr(meant))}")
        if value is not None:
            values[name] = _parse(name, f"{source}.{name}", value)
    return values


def as_options(values: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {"skip": sorted, "shard_rows": str}
    return {name: plain[name](value) if name in plain else value for name, value in values.items()}


def unknown_variables(environment: Mapping[str, str]) -> dict[str, str | None]:
    """Variables that look like ours and are not, each with the setting that it nearly names, if any."""
    unknown = {}
    for variable, text in environment.items():
        name = variable.upper().replace("-", "_").removeprefix("SGLANG_").removeprefix("VLLM_")
        if difflib.get_close_matches(prefix := name.partition("_")[0], ["INDEXFUSE"], cutoff=0.8):
            name = name.replace(prefix, "INDEXFUSE", 1)
        if variable in (*VARIABLES.values(), *SPLIT_VARIABLES) or _OF_A_SERVICE.search(name):
            continue
        if ours := re.fullmatch(r"(?:ENABLE_|USE_)?INDEX_?FUSE(?:_+(.*))?", name):
            # By itself, the name may well hold a path.
            is_switch = _unquoted(text).lower() in (*_YES, *_NO)
            unknown[variable] = _meant(ours[1]) if ours[1] else "enable" if is_switch else None
        elif difflib.get_close_matches(name, [SPLIT_VARIABLE], cutoff=0.85):
            unknown[variable] = "split"
    return unknown


def asks_for_the_plugin(environment: Mapping[str, str]) -> bool:
    """However misspelt. Such a start must not go on without it."""
    misspelt = [name for name, meant in unknown_variables(environment).items() if meant == "enable"]
    variables = [
        VARIABLES["enable"],
        VARIABLES["strict"],
        *(each for each in misspelt if not _NEGATION.search(each.upper())),
    ]
    return any(_unquoted(environment.get(each, "")).lower() not in ("", *_NO) for each in variables)


def _meant(word: str) -> str | None:
    if "FUS" in word:
        return "split"
    if word.lower() in (*_YES, *_NO):
        return "enable"
    pieces, names = word.lower().split("_"), [*VARIABLES]
    contained = [name for name in names if name.partition("_")[0] in pieces]
    return next(iter(contained or difflib.get_close_matches(word.lower(), names, cutoff=0.7)), None)


def _advice(given: str, meant: str, spelling: str) -> str:
    """A bare "did you mean" could reverse what was meant, so where that may be, this says what it does."""
    if meant == "split":
        return f"To turn the fusion off, set {spelling} to 1."
    if meant and _NEGATION.search(given.upper()):
        return f"To turn that off, set {spelling} to 0."
    return f"Did you mean {spelling}?" if meant else f"The settings are {', '.join(VARIABLES)}."


def _unquoted(value: object) -> str:
    """Docker's env files and Compose's lists keep the quotes."""
    return str(value).strip().strip("\"'").strip()


def parse_boolean(label: str, value: object) -> bool:
    word = _unquoted(value).lower()
    if word not in (*_YES, *_NO):
        raise SettingsError(f"{label} is {value!r}, which is neither on (1, true, yes) nor off (0, false, no).")
    return word in _YES


def _parse(name: str, label: str, value: object) -> Any:
    if name == "skip":
        names = value if isinstance(value, list | tuple | set | frozenset) else re.split(r"[,\s]", str(value))
        return frozenset(filter(None, (str(item).strip().lower() for item in names)))
    if name == "scratch_mib":
        text = _unquoted(value)
        if not text.isdecimal() or int(text) not in _SCRATCH_MIB_RANGE:
            raise SettingsError(
                f"{label} is {value!r}, but must be a whole number "
                f"from {_SCRATCH_MIB_RANGE[0]} to {_SCRATCH_MIB_RANGE[-1]}."
            )
        return int(text)
    if name == "shard_rows":
        word = _unquoted(value).lower()
        # "On" could mean either of the other two.
        if word not in (*ShardRows, *_NO):
            raise SettingsError(f"{label} is {value!r}, but must be auto, always or never.")
        return ShardRows.NEVER if word in _NO else ShardRows(word)
    return parse_boolean(label, value)
