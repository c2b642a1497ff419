"""Applying patches, each as a whole, and undoing them."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from indexfuse.hooks.patch import Host, NotNeeded, Patch, PatchContext, Unsupported
from indexfuse.hooks.seams import SeamError, resolve
from indexfuse.settings import Settings, SettingsError


class State(enum.StrEnum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    LEFT_OUT = "left out"
    FAILED = "could not apply"


@dataclass(frozen=True)
class Outcome:
    patch: str
    state: State
    detail: str = ""
    untested: bool = False
    # Unlike other failures, this one can differ between ranks that were set up alike.
    failed_check: bool = False
    # What `apply` returned. An indexer patch returns its `Mode`.
    result: object = field(default=None, compare=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "patch": self.patch,
            "state": self.state.value,
            "detail": self.detail,
            "untested": self.untested,
        }

    def __str__(self) -> str:
        return f"{self.patch} {self.state.value}" + (f" ({self.detail})" if self.detail else "")


def in_range(version: str, releases: str) -> bool:
    """A development or local build counts as the release that it leads to."""
    try:
        return Version(version).base_version in SpecifierSet(releases)
    except InvalidVersion:
        return not releases


def _first_problem(checks: Iterable[Callable[[], object]]) -> str:
    try:
        for check in checks:
            check()
    except Exception as error:
        return str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
    return ""


class Patcher:
    def __init__(self, *, install: bool = True) -> None:
        """Without `install`, outcomes are what they would be if the self-checks passed."""
        self._install = install
        self.outcomes: dict[str, Outcome] = {}
        self._journal: list[tuple[str, Callable[[], None]]] = []

    def apply(self, patch: Patch, host: Host, settings: Settings) -> Outcome:
        """Applying a patch that is in place does nothing. One that is not gets another try."""
        if not self._in_place(patch):
            applied = {name: each.result for name, each in self.outcomes.items() if each.state is State.APPLIED}
            self.outcomes[patch.name] = self._try(patch, PatchContext(host, settings, applied))
        return self.outcomes[patch.name]

    def undo(self, names: Iterable[str] | None = None) -> None:
        """Undo the named patches, by default all. Later patches may wrap theirs, so they go too."""
        wanted = set(self.outcomes if names is None else names)
        while any(name in wanted for name, _ in self._journal):
            name, restore = self._journal.pop()
            restore()
            self.outcomes.pop(name, None)
        for name in wanted:
            self.outcomes.pop(name, None)

    def _in_place(self, patch: Patch) -> bool:
        return patch.name in self.outcomes and self.outcomes[patch.name].state is State.APPLIED

    def _try(self, patch: Patch, context: PatchContext) -> Outcome:
        version = context.host.version
        if not in_range(version, patch.releases):
            return Outcome(patch.name, State.NOT_NEEDED, f"only for {patch.engine} {patch.releases}")
        if patch.name in context.settings.skip:
            return Outcome(patch.name, State.LEFT_OUT, "named in INDEXFUSE_SKIP")
        for name in patch.needs:
            if name not in self.outcomes:
                return Outcome(patch.name, State.FAILED, f"it needs {name}, and no such patch comes before it")
            if name not in context.applied:
                return Outcome(patch.name, State.NOT_NEEDED, f"it needs {name}, which is not in place")
        try:
            result = patch.apply(context)
            resolve(patch.target)
            # Those lines may have imported the target, whose import hook then applied this very patch.
            if self._in_place(patch):
                return self.outcomes[patch.name]
            if self._install and (problem := _first_problem(context.checks)):
                return Outcome(patch.name, State.FAILED, f"self-check: {problem}", failed_check=True)
            # Even a patch without seams has an entry, so that it goes out with those that it needs.
            self._journal.append((patch.name, lambda: None))
            for seam in context.seams if self._install else ():
                self._journal.append((patch.name, seam.install()))
        except SettingsError:
            raise
        except NotNeeded as reason:
            return Outcome(patch.name, State.NOT_NEEDED, str(reason))
        except Exception as error:
            self.undo([patch.name])
            expected = isinstance(error, Unsupported | SeamError)
            return Outcome(
                patch.name, State.FAILED, str(error) if expected else f"{type(error).__name__}: {error}"
            )
        untested = not in_range(version, patch.tested)
        return Outcome(patch.name, State.APPLIED, ", ".join(context.notes), untested, result=result)
