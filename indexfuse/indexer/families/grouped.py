"""The indexers of DeepSeek-V4 and of Qwen's QSA, as modules that need no engine."""

import os
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import nn

from indexfuse.indexer.checks import check_cache, check_integer, check_plain_cache, check_tensor
from indexfuse.indexer.families.dsa_front import linear_fp32
from indexfuse.indexer.spec import Family, IndexerSpec, check_spec
from indexfuse.indexer.weights import NamedTensors, WeightLoader
from indexfuse.kernels.common.launch import has_kernels
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, MAX_KEYS
from indexfuse.kernels.front import reference
from indexfuse.kernels.grouped import qsa as prepare_qsa
from indexfuse.kernels.grouped import reference as reference_groups
from indexfuse.kernels.grouped import v4 as prepare_v4
from indexfuse.kernels.grouped.groups import GroupState, GroupStep
from indexfuse.kernels.select.paged import topk_paged
from indexfuse.settings import Settings


class _GroupedIndexer(nn.Module):
    """One key for each four tokens. The split path is plain torch, and waits for the device."""

    FAMILY: ClassVar[Family]
    # How many tokens a key is pooled from, and what the state keeps of each.
    WINDOW: ClassVar[int]
    ROW_WIDTH: ClassVar[int]
    ROW_DTYPE: ClassVar[torch.dtype]

    def __init__(self, spec: IndexerSpec, *, device: torch.device | str = "cpu", fused: bool = True) -> None:
        super().__init__()
        check_spec(spec, self.FAMILY)
        self.spec = spec
        self.fused = fused
        self.cos_sin = spec.cos_sin(device)
        self._loader = WeightLoader()
        self._add_parameters()

    @classmethod
    def from_config(cls, config: object, *, device: torch.device | str = "cpu") -> Self:
        """Follows DISABLE_DSA_INDEXER_FUSION and INDEXFUSE_HADAMARD, as the plugin does."""
        settings = Settings.from_environment(os.environ)
        spec = IndexerSpec.from_config(config, hadamard=cls.FAMILY is Family.V4 and bool(settings.hadamard))
        return cls(spec, device=device, fused=not settings.split)

    def _add_parameters(self) -> None:
        raise NotImplementedError

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        """Where each checkpoint tensor goes."""
        raise NotImplementedError

    def _zeros(self, *shape: int, dtype: torch.dtype) -> nn.Parameter:
        return nn.Parameter(torch.zeros(shape, dtype=dtype, device=self.cos_sin.device), requires_grad=False)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.cos_sin = self.spec.cos_sin(next(self.parameters()).device)
        return self

    @property
    def runs_fused(self) -> bool:
        return self.fused and has_kernels(self.cos_sin.device)

    def load_weights(self, tensors: NamedTensors) -> set[str]:
        """Copy checkpoint tensors in, in place. Returns the names of those that were completed."""
        return self._loader.load(tensors, self.checkpoint_tensors())

    def new_state(self, requests: int, *, drafts: int = 0) -> GroupState:
        """Room for each request's open groups. Up to `drafts` tokens of a step may be rejected."""
        check_integer("requests", requests, 1, MAX_KEYS)
        check_integer("drafts", drafts, 0, MAX_KEYS)
        ring = self.WINDOW - 1 + drafts
        return GroupState.empty(requests, ring, self.ROW_WIDTH, self.ROW_DTYPE, self.cos_sin.device)

    def _check_hidden(self, hidden: torch.Tensor, weight: torch.Tensor) -> None:
        self._loader.require_complete()
        check_tensor("hidden", hidden, ("tokens", self.spec.hidden_size), (weight.dtype,), weight.device)

    def _select(
        self, queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, step: GroupStep
    ) -> torch.Tensor:
        select = topk_paged if has_kernels(cache.device) else reference.topk_paged
        requests = step.requests.where(step.is_live(), 0)
        lengths = step.visible_tokens() // GROUP_SIZE
        return select(queries, weights, cache, step.block_table, lengths, self.spec.top_k, requests=requests)


class V4Indexer(_GroupedIndexer):
    """Hidden states to the top-k groups. A key is a softmax pool over its group and the one before."""

    FAMILY = Family.V4
    WINDOW, ROW_WIDTH, ROW_DTYPE = 2 * GROUP_SIZE, prepare_v4.ROW_WIDTH.value, torch.float32

    def _add_parameters(self) -> None:
        spec = self.spec
        self.wq_b = self._zeros(spec.heads * HEAD_DIM, spec.q_lora_rank, dtype=torch.bfloat16)
        # wkv, wgate and weights_proj, for one GEMM.
        self.rows_and_gates = self._zeros(self.ROW_WIDTH + spec.heads, spec.hidden_size, dtype=torch.bfloat16)
        self.ape = self._zeros(GROUP_SIZE, 2 * HEAD_DIM, dtype=torch.float32)
        self.norm = self._zeros(HEAD_DIM, dtype=torch.float32)

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        wkv, wgate, weights_proj = self.rows_and_gates.tensor_split([self.ROW_WIDTH // 2, self.ROW_WIDTH])
        return {
            "wq_b.weight": self.wq_b,
            "weights_proj.weight": weights_proj,
            "compressor.wkv.weight": wkv,
            "compressor.wgate.weight": wgate,
            "compressor.ape": self.ape,
            "compressor.norm.weight": self.norm,
        }

    @torch.no_grad()
    def forward(
        self,
        hidden: torch.Tensor,
        q_latent: torch.Tensor,
        *,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
    ) -> torch.Tensor:
        """Write the keys of the groups that end here, then return int32 [tokens, top_k] groups."""
        q = self._project_queries(hidden, q_latent)
        step, queries = self._prepare(hidden, q, positions, requests, state, cache, block_table)
        return self._select(*queries, cache, step)

    @torch.no_grad()
    def prepare(
        self,
        hidden: torch.Tensor,
        q_latent: torch.Tensor,
        *,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Write the keys, and return the queries and head weights that `topk_paged` takes."""
        q = self._project_queries(hidden, q_latent)
        return self._prepare(hidden, q, positions, requests, state, cache, block_table)[1]

    @torch.no_grad()
    def write_keys(
        self,
        hidden: torch.Tensor,
        *,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
    ) -> None:
        """The key-only form, for steps that need no selection."""
        self._check_hidden(hidden, self.wq_b)
        no_heads = hidden.new_empty(len(hidden), 0, HEAD_DIM)
        self._prepare(hidden, no_heads, positions, requests, state, cache, block_table)

    def _project_queries(self, hidden: torch.Tensor, q_latent: torch.Tensor) -> torch.Tensor:
        self._check_hidden(hidden, self.wq_b)
        check_tensor("q_latent", q_latent, (len(hidden), self.spec.q_lora_rank), (hidden.dtype,), hidden.device)
        return F.linear(q_latent, self.wq_b).view(len(hidden), self.spec.heads, HEAD_DIM)

    def _prepare(
        self,
        hidden: torch.Tensor,
        q: torch.Tensor,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
    ) -> tuple[GroupStep, tuple[torch.Tensor, torch.Tensor]]:
        check_cache(cache, hidden.device)
        rows, gates = linear_fp32(hidden, self.rows_and_gates).tensor_split([self.ROW_WIDTH], dim=1)
        step = GroupStep.checked(rows, positions, requests, None, state, block_table, cache)
        prepare = prepare_v4.prepare_v4 if self.runs_fused else reference_groups.prepare_v4
        tensors = {"bias": self.ape, "norm_weight": self.norm, "cos_sin": self.cos_sin, "cache": cache}
        return step, prepare(self.spec.encoding, q, gates[:, : q.shape[1]], step, **tensors)


def qsa_weights(queries: torch.Tensor) -> torch.Tensor:
    return torch.full(queries.shape[:2], HEAD_DIM**-0.5, dtype=torch.float32, device=queries.device)


class QSAIndexer(_GroupedIndexer):
    """Hidden states to the tokens of the top-k groups and of the open one. A key is its group's mean."""

    FAMILY = Family.QSA
    WINDOW, ROW_WIDTH, ROW_DTYPE = GROUP_SIZE, HEAD_DIM, torch.bfloat16

    def _add_parameters(self) -> None:
        outputs = (self.spec.heads + 1) * HEAD_DIM
        self.index_qk_proj = self._zeros(outputs, self.spec.hidden_size, dtype=torch.bfloat16)
        self.q_layernorm = self._zeros(HEAD_DIM, dtype=torch.float32)
        self.k_layernorm = self._zeros(HEAD_DIM, dtype=torch.float32)

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        return {f"{name}.weight": parameter for name, parameter in self.named_parameters()}

    @torch.no_grad()
    def forward(
        self,
        hidden: torch.Tensor,
        *,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
        rope_positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Write the keys of the groups that end here, then return int32 [tokens, 4 * top_k + 3] positions."""
        step, queries = self._prepare(hidden, positions, requests, state, cache, block_table, rope_positions)
        expand = prepare_qsa.expand_groups if self.runs_fused else reference_groups.expand_groups
        return expand(self._select(queries, qsa_weights(queries), cache, step), step.visible_tokens())

    @torch.no_grad()
    def prepare(
        self,
        hidden: torch.Tensor,
        *,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
        rope_positions: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Write the keys, and return the queries and head weights that `topk_paged` takes."""
        _, queries = self._prepare(hidden, positions, requests, state, cache, block_table, rope_positions)
        return queries, qsa_weights(queries)

    @torch.no_grad()
    def write_keys(
        self,
        hidden: torch.Tensor,
        *,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
        rope_positions: torch.Tensor | None = None,
    ) -> None:
        """The key-only form, for steps that need no selection."""
        self._prepare(hidden, positions, requests, state, cache, block_table, rope_positions, heads=0)

    def _prepare(
        self,
        hidden: torch.Tensor,
        positions: torch.Tensor,
        requests: torch.Tensor,
        state: GroupState,
        cache: torch.Tensor,
        block_table: torch.Tensor,
        rope_positions: torch.Tensor | None,
        heads: int | None = None,
    ) -> tuple[GroupStep, torch.Tensor]:
        self._check_hidden(hidden, self.index_qk_proj)
        check_plain_cache(cache, hidden.device)
        q, rows = F.linear(hidden, self.index_qk_proj).tensor_split([-HEAD_DIM], dim=1)
        step = GroupStep.checked(rows, positions, requests, rope_positions, state, block_table, cache)
        prepare = prepare_qsa.prepare_qsa if self.runs_fused else reference_groups.prepare_qsa
        norms = {"q_norm_weight": self.q_layernorm, "k_norm_weight": self.k_layernorm}
        q = q.unflatten(1, (-1, HEAD_DIM))[:, :heads]
        return step, prepare(self.spec.encoding, q, step, **norms, cos_sin=self.cos_sin, cache=cache)
