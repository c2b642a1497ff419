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
    # False for the selection alone, which is given the engine's scores.
    scores: bool = True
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

    def __str__(self) -> str:
        facts = {
            "portable with our attention": self.portable,
            f"{self.path}: {self.reason}" if self.reason else self.path: True,
            "Hadamard basis" if self.hadamard else "plain basis": self.hadamard is not None,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)
