"""What a worker decided, as data. The log, `doctor` and `verify` render it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import indexfuse
from indexfuse.hooks.patcher import Outcome, State
from indexfuse.patches.common.indexer_patch import INDEXER_PATCHES

if TYPE_CHECKING:
    from indexfuse.indexer.mode import Mode


@dataclass(frozen=True)
class Report:
    engine: str
    version: str
    outcomes: tuple[Outcome, ...]

    @property
    def failed(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.state is State.FAILED]

    @property
    def mode(self) -> "Mode | None":
        """None if the engine's own indexer runs."""
        modes: list[Any] = [each.result for each in self.outcomes if each.patch in INDEXER_PATCHES.values()]
        return next(filter(None, modes), None)

    @property
    def indexer(self) -> Outcome | None:
        """What became of the patch for this model's indexer. None if the model has none."""
        needed = (each for each in self.outcomes if each.state is not State.NOT_NEEDED)
        return next((each for each in needed if each.patch in INDEXER_PATCHES.values()), None)

    def refusal(self, *, strict: bool, deterministic: bool) -> str:
        """Why a worker with this report must not start. Empty if it may."""
        if not (self.failed and (strict or deterministic)):
            return ""
        mode = "Strict" if strict else "Deterministic"
        return f"{'; '.join(map(str, self.failed))}. {mode} mode does not fall back to stock."

    def choices(self) -> str:
        """What ranks must agree on. Why a patch stayed out may name a rank's own device or paths."""
        kept = (each if each.state is State.APPLIED else replace(each, detail="") for each in self.outcomes)
        return str(replace(self, outcomes=tuple(kept)))

    def to_json(self) -> dict[str, Any]:
        patches = [each.to_json() for each in self.outcomes]
        mode = asdict(self.mode) if self.mode else None
        return {"engine": self.engine, "version": self.version, "patches": patches, "mode": mode}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Report":
        from indexfuse.indexer.mode import Mode

        def outcome(state: str, patch: str, **others: Any) -> Outcome:
            has_mode = state == State.APPLIED and patch in INDEXER_PATCHES.values()
            return Outcome(
                patch, State(state), **others, result=Mode.from_json(values["mode"]) if has_mode else None
            )

        return cls(values["engine"], values["version"], tuple(outcome(**each) for each in values["patches"]))

    @property
    def title(self) -> str:
        return f"{indexfuse.__version__} in {self.engine} {self.version}"

    def headline(self) -> str:
        """What became of the model's indexer, in a line that fits a terminal."""
        if (indexer := self.indexer) is None:
            return f"{self.title}: the model has no indexer to replace"
        facts = self.mode.facts(reasons=False)[:2] if self.mode else ["stock runs"]
        return f"{self.title}: {replace(indexer, detail=', '.join(facts))}"

    def __str__(self) -> str:
        return f"{self.title}: {'; '.join(map(str, self.outcomes))}"
