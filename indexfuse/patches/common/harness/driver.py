"""What `indexfuse verify` needs from an engine: a driver that runs it, and a probe inside it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ContextDecorator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from indexfuse.indexer.config import Family, family_of, positive_integer
from indexfuse.kernels.common.layout import keys_per_page
from indexfuse.kernels.front.reference import cache_views

CONTEXT_LENGTH = 33792
CHUNK_TOKENS = 4096
MAX_REQUESTS = 4
# In a layer: for DSA, a bf16 MLA entry and an index key. The others also hold compressor or recurrent states.
DSA_TOKEN_BYTES, GROUPED_TOKEN_BYTES = 1300, 8192

# Nothing that a driver starts may listen on, or look for, an outside address.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


def size_argument(engine_arguments: Mapping[str, Any], name: str, default: int = 1) -> int:
    if type(size := engine_arguments.get(name, default)) is not int or size < 1:
        raise ValueError(f"--engine-arg {name} must be a positive integer, not {size!r}.")
    return size


def expert_ranks(engine_arguments: Mapping[str, Any]) -> int:
    """Over how many ranks either engine may cut one expert."""
    names = ("tensor_parallel_size", "data_parallel_size", "tp_size")
    return math.prod(size_argument(engine_arguments, name) for name in names)


def parallel_sizes(engine_arguments: Mapping[str, Any]) -> dict[str, int]:
    def size(*names: str) -> int:
        return max((each for name in names if isinstance(each := engine_arguments.get(name), int)), default=1)

    # SGLang's data-parallel attention divides its tensor-parallel ranks.
    divides = engine_arguments.get("enable_dp_attention")
    attention_groups = size("attn_dp_size", *(["dp_size"] if divides else []))
    return {
        "tp": size("tensor_parallel_size", "tp_size") // max(attention_groups, 1),
        "dp": size("data_parallel_size", "dp_size", "attn_dp_size"),
        "pp": size("pipeline_parallel_size", "pp_size"),
    }


def parallelism(engine_arguments: Mapping[str, Any]) -> str:
    """Such as `tp4`, `dp2` or `tp2 pp2`. Empty for one rank."""
    return " ".join(f"{kind}{count}" for kind, count in parallel_sizes(engine_arguments).items() if count > 1)


@dataclass(frozen=True)
class Launch:
    model: Path
    drafts: int = 0
    # These override the driver's own arguments to the engine.
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)
    deterministic: bool = False
    max_requests: int = MAX_REQUESTS
    chunk_tokens: int = CHUNK_TOKENS
    context_length: int = CONTEXT_LENGTH
    cache_tokens: int = 65536
    graphs: bool = True
    prefill_graph_tokens: Sequence[int] = (128, 4096)
    # Beside one for `max_requests`.
    smaller_graphs: Sequence[int] = (1, MAX_REQUESTS)

    @property
    def decode_graph_requests(self) -> list[int]:
        return sorted({*self.smaller_graphs, self.max_requests})


def cache_bytes(config: Mapping[str, Any], tokens: int) -> int:
    """Enough on one GPU for so many tokens."""
    layers = positive_integer(config, "num_hidden_layers") + 1
    if family_of(config) is Family.DSA:
        return tokens * layers * DSA_TOKEN_BYTES
    # Those states follow a step's size, and leave room for far more keys.
    return min(tokens, Launch.cache_tokens) * layers * GROUPED_TOKEN_BYTES


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int = 0
    # A digest of the selections, from engines that were asked to return them.
    selections: str = ""
    # How fast the answer came is no part of it.
    accepted_drafts: int = field(default=0, compare=False)


def for_each(prompts: Sequence[object], new_tokens: int | Sequence[int]) -> Sequence[int]:
    return [new_tokens] * len(prompts) if isinstance(new_tokens, int) else new_tokens


class Driver(Protocol):
    def generate(
        self, prompts: Sequence[list[int]], new_tokens: int | Sequence[int], *, logprobs: bool = True
    ) -> list[Reply]:
        """Greedy answers of exactly `new_tokens` tokens, which may be given for each prompt."""

    def clear_prefix_cache(self) -> None: ...

    def close(self) -> None: ...


class EngineDriver(Driver, Protocol):
    def prompt_logprobs(self, prompt: list[int], last: int) -> list[float]:
        """Of each of the prompt's `last` tokens, given those before it."""


@dataclass(frozen=True, kw_only=True)
class LayerStep:
    """What one indexer saw and did in one step. Tensors have one row for each real token."""

    layer: int
    hidden: torch.Tensor
    # None for QSA.
    q_latent: torch.Tensor | None
    positions: torch.Tensor
    requests: torch.Tensor
    block_table: torch.Tensor
    cache: torch.Tensor
    # FP8 queries and head weights. None if the step only wrote keys.
    queries: tuple[torch.Tensor, torch.Tensor] | None
    # Positions within the request: of keys, or of QSA's tokens. None if attention was dense.
    picked: torch.Tensor | None
    # Set if a graph replayed: runs the indexer eagerly on the copied inputs, and returns `picked`.
    recompute: Callable[[], torch.Tensor | None] | None
    # Set where ranks share a step's rows: those of `picked` that this rank has selected.
    own_rows: torch.Tensor | None = None

    def written_keys(self, tokens_per_key: int = 1) -> torch.Tensor:
        """The bytes of those that this step's tokens end."""
        ends = self.positions % tokens_per_key == tokens_per_key - 1
        keys, size = self.positions[ends].long() // tokens_per_key, keys_per_page(self.cache.shape)
        place = self.block_table[self.requests[ends], keys // size].long(), keys % size
        if self.cache.ndim == 3:
            return self.cache.view(torch.uint8)[place]
        codes, scales = (view[place] for view in cache_views(self.cache))
        return torch.cat([codes, scales[:, None].view(torch.uint8)], dim=1)


class Observer(Protocol):
    def begin_step(self) -> bool:
        """Whether this step is wanted."""

    def end_step(self, kind: str, layers: Sequence[LayerStep]) -> None: ...

    def reporting_errors(self) -> ContextDecorator:
        """A worker may swallow an exception, and leave the other ranks waiting."""


@dataclass
class Copies:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    replayed: bool = False


class Tap:
    """Copies tensors out of a forward pass. Copies made during capture refill on every replay."""

    MAX_CAPTURES = 1 << 16

    def __init__(self) -> None:
        self._captured: list[tuple[int, dict[str, torch.Tensor]]] = []
        self._eager: list[tuple[int, dict[str, torch.Tensor]]] | None = None
        self._ran: torch.Tensor | None = None

    def prepare(self, device: torch.device) -> None:
        """Call before any capture: graphs share a pool, and overwrite each other's memory in it."""
        if self._ran is None:
            self._ran = torch.zeros(self.MAX_CAPTURES, dtype=torch.bool, device=device)

    def keep(self, layer: int, **tensors: torch.Tensor | None) -> None:
        capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
        destination = self._captured if capturing else self._eager
        if destination is None or self._ran is None:
            return
        if capturing:
            self._ran[len(self._captured)].fill_(True)
        destination.append((layer, {name: t.clone() for name, t in tensors.items() if t is not None}))

    def start(self) -> None:
        assert self._ran is not None
        self._ran.zero_()
        self._eager = []

    def stop(self) -> dict[int, Copies]:
        """Each layer's copies since `start`."""
        assert self._ran is not None
        assert self._eager is not None
        layers: dict[int, Copies] = {}
        for index in self._ran.nonzero().flatten().tolist():
            layer, tensors = self._captured[index]
            layers.setdefault(layer, Copies(replayed=True)).tensors.update(tensors)
        for layer, tensors in self._eager:
            layers.setdefault(layer, Copies()).tensors.update(tensors)
        self._eager = None
        return dict(sorted(layers.items()))
