"""The switches, parsed once into one frozen object."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

PREFIX = "INDEXFUSE_"
SPLIT_VARIABLE = "DISABLE_DSA_INDEXER_FUSION"

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_SCRATCH_MIB_RANGE = range(16, 4097)


class SettingsError(ValueError):
    """A switch has a name or a value that indexfuse does not know."""


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(valid), n=1, cutoff=0)[0]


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

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Settings":
        variables = {PREFIX + field.name.upper(): field.name for field in fields(cls) if field.name != "split"}
        values: dict[str, Any] = {}
        for variable, text in environment.items():
            if variable.startswith(PREFIX) and variable not in variables:
                meant = nearest(variable.upper(), [*variables, f"{PREFIX}SPLIT"])
                meant = meant if meant in variables else SPLIT_VARIABLE
                raise SettingsError(f"{variable} is not a setting. Did you mean {meant}?")
            if variable in variables and text.strip():
                values[variables[variable]] = _parse(variables[variable], variable, text)
        split = [
            parse_boolean(variable, environment[variable])
            for variable in (SPLIT_VARIABLE, f"SGLANG_{SPLIT_VARIABLE}")
            if environment.get(variable, "").strip()
        ]
        return cls(**values, split=any(split))

    def with_options(self, options: object, source: str) -> "Settings":
        """These settings, overridden by a JSON object whose keys are the field names."""
        if not isinstance(options, Mapping):
            raise SettingsError(f'{source} must be an object such as {{"enable": true}}, not {options!r}.')
        names = [field.name for field in fields(self)]
        for name in options:
            if name not in names:
                raise SettingsError(f"{source} has no setting {name!r}. Did you mean {nearest(name, names)!r}?")
        given = {name: value for name, value in options.items() if value is not None}
        return replace(self, **{name: _parse(name, f"{source}.{name}", value) for name, value in given.items()})

    def as_options(self) -> dict[str, Any]:
        return {**vars(self), "skip": sorted(self.skip)}

    @property
    def scratch_bytes(self) -> int:
        return self.scratch_mib << 20


def parse_boolean(label: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise SettingsError(
            f"{label} is {value!r}, which is not one of {', '.join(_BOOLEANS)}. "
            f"Did you mean {nearest(word, _BOOLEANS)!r}?"
        )
    return _BOOLEANS[word]


def _parse(name: str, label: str, value: object) -> Any:
    if name == "skip":
        names = value if isinstance(value, list | tuple | set | frozenset) else str(value).split(",")
        return frozenset(filter(None, (str(item).strip().lower() for item in names)))
    if name == "scratch_mib":
        text = str(value).strip()
        if not text.isdecimal() or int(text) not in _SCRATCH_MIB_RANGE:
            raise SettingsError(
                f"{label} is {value!r}, but must be a whole number "
                f"from {_SCRATCH_MIB_RANGE[0]} to {_SCRATCH_MIB_RANGE[-1]}."
            )
        return int(text)
    return parse_boolean(label, value)
