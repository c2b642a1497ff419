"""What a worker, or a module, has decided about its indexers."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from indexfuse.kernels.common.launch import Target
from indexfuse.kernels.common.layout import Encoding
from indexfuse.kernels.select.paged import DEFAULT_SCRATCH_BYTES


class Front(enum.StrEnum):
    """What turns hidden states into queries and cached keys."""

    FUSED = "fused"
    # Each projection and each step of the encoding on its own. SGLang brings that code, and elsewhere we do.
    SPLIT = "split path"
    ENGINE = "the engine's front"


@dataclass(frozen=True, kw_only=True)
class Mode:
    target: Target
    front: Front = Front.FUSED
    # Set where steps of at least so many tokens take the engine's front instead.
    engine_front_from: int | None = None
    # False for the selection alone, which is given the engine's scores.
    scores: bool = True
    # Whether the queries are ours although the keys are the engine's, as V4's are.
    queries: bool = False
    # Why the front is not fused, or the scores are not ours.
    reason: str = ""
    # Whether keys are Hadamard-rotated. None where the engine's own writer decides.
    hadamard: bool | None = None
    pow2_scales: bool = False
    # Whether this is the path for A100 and Ada, on which the attention is ours too.
    portable: bool = False
    # Whether a row's bytes must not depend on its batch. Our fastest GEMM serves only small steps.
    invariant: bool = False
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES
    # Whether no two of the worker's batches overlap, so that one scratch serves all of its steps and graphs.
    shares_scratch: bool = False

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Mode":
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**values, "target": Target(**values["target"]), "front": Front(values["front"])})

    def encoding(self, plain: Encoding) -> Encoding:
        """A model's encoding with this worker's conventions."""
        pow2 = self.pow2_scales
        return replace(plain, hadamard=bool(self.hadamard), pow2_query_scales=pow2, pow2_key_scales=pow2)

    @property
    def path(self) -> str:
        return self.front.value if self.scores else "selection alone"

    def path_of(self, tokens: int) -> str:
        is_large = self.engine_front_from is not None and tokens >= self.engine_front_from
        return Front.ENGINE.value if is_large else self.path

    def facts(self, *, reasons: bool = True) -> list[str]:
        """The most important first."""
        path = self.path + f" below {self.engine_front_from} tokens" * (self.engine_front_from is not None)
        facts = {
            "portable with our attention": self.portable,
            f"{path}: {self.reason}" if reasons and self.reason else path: True,
            "Hadamard basis" if self.hadamard else "plain basis": self.hadamard is not None,
            "larger steps take the engine's front": reasons and self.engine_front_from is not None,
        }
        return [fact for fact, holds in facts.items() if holds]

    def __str__(self) -> str:
        return ", ".join(self.facts())
