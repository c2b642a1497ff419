"""The indexer of Qwen's QSA, as a module that needs no engine."""

from typing import Any

import torch

from indexfuse.indexer.checks import INTEGERS, check_plain_cache, check_tensor
from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.families.grouped import GroupedModule
from indexfuse.indexer.families.module import inference_only, unloaded
from indexfuse.indexer.packed import Chunk
from indexfuse.indexer.spec import Family
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, PAGE_SIZE
from indexfuse.kernels.grouped import qsa, reference
from indexfuse.kernels.grouped.groups import GroupState, Tokens


def qsa_weights(queries: torch.Tensor) -> torch.Tensor:
    return torch.full(queries.shape[:2], HEAD_DIM**-0.5, dtype=torch.float32, device=queries.device)


class QSAIndexer(GroupedModule):
    """Hidden states to the tokens of the top-k groups and of the open one. A key is its group's mean."""

    FAMILY = Family.QSA
    WINDOW, ROW_WIDTH, ROW_DTYPE = GROUP_SIZE, HEAD_DIM, torch.bfloat16
    _check_cache = staticmethod(check_plain_cache)

    def _add_parameters(self, device: torch.device) -> None:
        outputs = (self.spec.heads + 1) * HEAD_DIM
        self.index_qk_proj = unloaded(outputs, self.spec.hidden_size, dtype=torch.bfloat16, device=device)
        self.q_layernorm = unloaded(HEAD_DIM, dtype=torch.float32, device=device)
        self.k_layernorm = unloaded(HEAD_DIM, dtype=torch.float32, device=device)

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        return {f"{name}.weight": parameter for name, parameter in self.named_parameters()}

    @torch.no_grad()
    def forward(
        self, hidden: torch.Tensor, *, positions: torch.Tensor, requests: torch.Tensor, state: GroupState,
        cache: torch.Tensor, block_table: torch.Tensor, rope_positions: torch.Tensor | None = None,
    ) -> torch.Tensor:  # fmt: skip
        """Write the keys of the groups that end here, then return int32 [tokens, 4 * top_k + 3] positions.

        `rope_positions` [3, tokens] are MRoPE's time, height and width. By default all are `positions`.
        """
        places = (positions, requests, state, block_table, rope_positions)
        tokens, queries = self._prepare(hidden, self.spec.heads, cache, *places)
        return self.expand(self._select(tokens, queries, qsa_weights(queries), cache), tokens.visible_tokens())

    def varlen(
        self, hidden: torch.Tensor, cu_seqlens: torch.Tensor, *, rope_positions: torch.Tensor | None = None
    ) -> torch.Tensor:
        """As `forward`, for whole, packed sequences. Positions count from each one's start. Keys stay bf16."""
        self._check_hidden(hidden, self.index_qk_proj)
        if rope_positions is not None:
            check_tensor("rope_positions", rope_positions, (3, len(hidden)), INTEGERS, hidden.device)
        packed = self._packed(hidden, cu_seqlens)
        cache = hidden.new_empty(packed.pages, PAGE_SIZE, HEAD_DIM, dtype=torch.bfloat16)
        state = self.new_state(max(packed.count, 1), drafts=0)

        def select(chunk: Chunk) -> torch.Tensor:
            return self.forward(
                hidden[chunk.tokens], positions=chunk.positions, requests=chunk.requests, state=state,
                cache=cache, block_table=chunk.block_table,
                rope_positions=None if rope_positions is None else rope_positions[:, chunk.tokens],
            )  # fmt: skip

        return self._select_packed(hidden, packed, GROUP_SIZE * (self.spec.top_k + 1) - 1, select)

    @inference_only
    def prepare(
        self, hidden: torch.Tensor, *, positions: torch.Tensor, requests: torch.Tensor, state: GroupState,
        cache: torch.Tensor, block_table: torch.Tensor, rope_positions: torch.Tensor | None = None,
    ) -> Queries:  # fmt: skip
        """Write the keys, and return the queries and head weights that `topk_paged` takes."""
        places = (positions, requests, state, block_table, rope_positions)
        _, queries = self._prepare(hidden, self.spec.heads, cache, *places)
        return queries, qsa_weights(queries)

    @torch.no_grad()
    def write_keys(
        self, hidden: torch.Tensor, *, positions: torch.Tensor, requests: torch.Tensor, state: GroupState,
        cache: torch.Tensor, block_table: torch.Tensor, rope_positions: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        """The key-only form, for steps that need no selection."""
        self._prepare(hidden, 0, cache, positions, requests, state, block_table, rope_positions)

    def expand(self, groups: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if self.runs_fused:
            return qsa.expand_groups(groups, lengths, self.mode.target)
        return reference.expand_groups(groups, lengths)

    def _prepare(
        self, hidden: torch.Tensor, heads: int, cache: torch.Tensor, *places: Any
    ) -> tuple[Tokens, torch.Tensor]:
        self._check_hidden(hidden, self.index_qk_proj)
        q, rows = self._project(hidden, self.index_qk_proj, hidden.dtype).tensor_split([-HEAD_DIM], dim=1)
        tokens = self._tokens(rows, cache, *places)
        encoding, q = self.spec.encoding, q.unflatten(1, (-1, HEAD_DIM))[:, :heads]
        norms = {"q_norm_weight": self.q_layernorm, "k_norm_weight": self.k_layernorm}
        tensors = {**norms, "cos_sin": self.cos_sin, "cache": cache}
        if self.runs_fused:
            return tokens, qsa.prepare_qsa(encoding, q, tokens, self.mode.target, **tensors)
        return tokens, reference.prepare_qsa(encoding, q, tokens, **tensors)
