"""The suites and their cases. Importing this needs no torch."""

import enum
from dataclasses import dataclass, replace
from typing import Any

from indexfuse.indexer.config import Family

K = 1024


class Scope(enum.Enum):
    ENCODE = "the query and key kernels"
    FRONT = "both projections and those kernels"
    WHOLE = "hidden states to indices"
    SELECT = "queries to indices"
    TOP_K = "scores to indices"
    ATTEND = "indices to attention's output"


@dataclass(frozen=True)
class Case:
    scope: Scope
    requests: int
    rows_per_request: int
    keys: int
    fp8: bool = False
    is_prefill: bool = False
    scores: str = "normal"
    # Of attention. The indexer's come from the model.
    heads: int = 0
    # The length for which the page table and the graph are sized, if that is more than `keys`.
    capacity: int = 0
    # Whether it is the public `topk_paged` that is timed, and not the layer.
    public: bool = False
    # The cap on the memory for scores, if it is not the default.
    scratch_mib: int = 0
    # If set, the case is compared with our own time for this one, per key, and not with stock.
    against: "Case | None" = None

    @property
    def rows(self) -> int:
        return self.requests * self.rows_per_request

    @property
    def name(self) -> str:
        if self.scope in (Scope.ENCODE, Scope.FRONT):
            weights = ", block-FP8" if self.fp8 else ", bf16" if self.scope is Scope.FRONT else ""
            return f"{self.rows} token{'s' * (self.rows > 1)}{weights}"
        name = f"{self.rows if self.is_prefill else self.requests}x{_size(self.keys)}"
        name += f" in a {_size(self.capacity)} graph" if self.capacity else ""
        name += f" under {self.scratch_mib} MiB" if self.scratch_mib else ""
        if self.against and self.scope is not Scope.TOP_K and not self.scratch_mib:
            name += f" against {_size(self.against.keys)}"
        name += f", {self.rows_per_request} tokens" if self.rows_per_request > 1 and not self.is_prefill else ""
        name += f", {self.heads} heads" if self.heads else ""
        name += ", topk_paged" if self.public else ""
        name += ", FP8 keys" if self.fp8 else ""
        return name + (f", {self.scores}" if self.scores != "normal" else "")


def _size(keys: int) -> str:
    return f"{keys // K**2}M" if keys >= K**2 else f"{keys // K}K"


def _decode(requests: int, keys: int, rows_per_request: int = 1) -> Case:
    return Case(Scope.WHOLE, requests, rows_per_request, keys)


def _prefill(keys: int, rows: int = 4096) -> Case:
    return Case(Scope.WHOLE, 1, rows, keys, is_prefill=True)


def _against(case: Case, **changes: Any) -> Case:
    return replace(case, against=case, **changes)


def _groups(*decode_shapes: tuple[int, int]) -> list[Case]:
    # From 8192 queries on, SGLang's V4 gathers its keys, as the baseline does.
    prefills = [_prefill(keys * K, 8192) for keys in (2, 16, 64)]
    decodes = [_decode(rows, keys * K) for rows, keys in decode_shapes]
    return [replace(case, scope=Scope.SELECT) for case in decodes + prefills]


_GROUP_DECODES = ((1, 2), (1, 32), (16, 8), (64, 2), (64, 32))
# These run whole engines. The others time one layer's kernels.
ENGINE_SUITES = SERVING, RANKS = "serving", "ranks"
ATTENTION = "attention"
HOST = "host"
SUITES: dict[str, list[Case]] = {
    "encode": [Case(Scope.ENCODE, 1, tokens, 16 * K) for tokens in (1, 16, 128, 8192)],
    "front": [Case(Scope.FRONT, tokens, 1, 2 * K, fp8=fp8) for fp8 in (False, True) for tokens in (1, 16, 64)],
    "decode": [
        _decode(rows, keys * K) for rows, keys in ((16, 2), (1, 8), (1, 128), (16, 32), (64, 8), (64, 128))
    ],
    "drafts": [_decode(16, keys * K, tokens) for tokens in (2, 3, 4, 6, 8) for keys in (32, 128)],
    "prefill": [_prefill(keys * K) for keys in (8, 64, 256, K)],
    "patterns": [
        *(
            replace(case, scores=scores)
            for case in (_decode(16, 32 * K), _decode(1, 128 * K))
            for scores in ("crowded", "rising")
        ),
        *(
            replace(_prefill(64 * K), scores=scores)
            for scores in ("sink", "rising", "smooth", "repeated", "99% zeros")
        ),
    ],
    "scaling": [
        *(_against(_decode(rows, 4 * K), capacity=K**2) for rows in (16, 256)),
        _against(_decode(16, 100 * K), keys=K**2),
        _against(_prefill(100 * K, 1024), keys=K**2),
        *(
            _against(replace(_decode(rows, keys * K), scratch_mib=1024), scratch_mib=cap)
            for rows, keys, cap in ((65, K, 256), (128, K, 256), (256, 257, 256), (64, 128, 16), (16, K, 16))
        ),
        _against(replace(_prefill(576 * K, 64), scratch_mib=1024), scratch_mib=16),
        *(
            _against(Case(Scope.TOP_K, rows, 1, keys * K), scores=scores)
            for rows, keys in ((1, 128), (64, 128), (16, K))
            for scores in ("99% zeros", "all equal", "period 128", "smooth")
        ),
    ],
    HOST: [_prefill(8 * K, 100), _decode(16, 32 * K), replace(_decode(16, 32 * K), public=True)],
    ATTENTION: [
        replace(case, scope=Scope.ATTEND, heads=heads)
        for heads in (16, 64)
        for case in (*(_decode(rows, 8 * K) for rows in (1, 16, 64)), _prefill(8 * K))
    ],
    "v4": _groups(*_GROUP_DECODES),
    "qsa": [*_groups(*_GROUP_DECODES, (64, 64)), *(replace(case, fp8=True) for case in _groups((64, 64))[::2])],
}
# The other suites are DSA's.
FAMILIES = {"v4": Family.V4, "qsa": Family.QSA}
DEFAULT_MODELS = {Family.DSA: ["deepseek-v3.2", "glm-5"], Family.V4: ["deepseek-v4"], Family.QSA: ["qwen-qsa"]}
