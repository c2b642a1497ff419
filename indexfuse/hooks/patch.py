"""A patch is data plus one function."""

import enum
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from packaging.specifiers import SpecifierSet

from indexfuse.hooks.seams import Seam, make_seam, resolve
from indexfuse.settings import Settings

Handler = TypeVar("Handler", bound=Callable[..., Any])


class NotNeeded(Exception):
    """Raised by a patch that has nothing to do for this model or release."""


class Unsupported(Exception):
    """Raised by a patch that is needed but cannot handle this model, mode or device."""


class Moment(enum.Enum):
    # In each worker, just before it builds the model.
    MODEL_LOAD = enum.auto()
    # In every process, as soon as the engine has imported the target's module.
    IMPORT = enum.auto()


@dataclass(frozen=True)
class Host:
    """What the engine is about to serve. At Moment.IMPORT, only `version` is known."""

    version: str
    model_config: Mapping[str, Any] = field(default_factory=dict)
    # The engine's own object that holds its arguments.
    engine_config: Any = None
    deterministic: bool = False


class PatchContext:
    """Collects a patch's replacements. None is installed until all of them have been checked."""

    def __init__(self, host: Host, settings: Settings, applied: Mapping[str, Any] | None = None) -> None:
        self.host = host
        self.settings = settings
        # The patches that went in before this one, each with what its `apply` returned.
        self.applied = applied or {}
        self.seams: list[Seam] = []
        self.notes: list[str] = []
        self.checks: list[Callable[[], object]] = []

    def wrap(self, target: str) -> Callable[[Handler], Handler]:
        """For a handler that adds to the engine's function, and runs it through `call()`."""
        return self._collector(target, None)

    def replace(self, target: str, *, ignores: Collection[str] = ()) -> Callable[[Handler], Handler]:
        """For a handler that does the work itself, and so must know each of the engine's parameters."""
        return self._collector(target, ignores)

    def require(self, *targets: str) -> None:
        """Name what the handlers use later, so that its absence shows now and not in a request."""
        for target in targets:
            resolve(target)

    def check(self, test: Callable[[], object]) -> None:
        """Run `test` on this worker before anything is installed. If it raises on any rank, all keep stock."""
        self.checks.append(test)

    def note(self, choice: str) -> None:
        """Record a choice for the log line. Ranks must agree on it."""
        self.notes.append(choice)

    def _collector(self, target: str, ignores: Collection[str] | None) -> Callable[[Handler], Handler]:
        def collect(handler: Handler) -> Handler:
            self.seams.append(make_seam(target, handler, ignores))
            return handler

        return collect


@dataclass(frozen=True, kw_only=True)
class Patch:
    """`apply` declares replacements on its context. They are installed together or not at all."""

    name: str
    engine: str
    # The main seam, as `package.module:Class.function`.
    target: str
    # The releases that need the patch. It skips itself on others.
    releases: str = ""
    # The releases on which it was tested. On others it applies with a warning, if its checks pass.
    tested: str
    why: str
    until: str
    apply: Callable[[PatchContext], object]
    # The patches without which this one has no use. They go first, and it stays out if one does.
    needs: tuple[str, ...] = ()
    moment: Moment = Moment.MODEL_LOAD
    # Whether `why` describes a fault of the engine, which `indexfuse doctor` then reports.
    is_fix: bool = True

    def __post_init__(self) -> None:
        # INDEXFUSE_SKIP is split at commas, stripped and lower-cased.
        if not re.fullmatch(r"[^A-Z,\s]+", self.name):
            raise ValueError(f"The patch name {self.name!r} must be in lower case, without commas or spaces.")
        if isinstance(self.needs, str):
            raise ValueError(f"The needs of patch {self.name} must be a tuple of names, not one string.")
        SpecifierSet(self.releases)
        SpecifierSet(self.tested)
        if ":" not in self.target:
            raise ValueError(f"The target of patch {self.name} must look like package.module:Class.function.")
