"""What the modules of V4 and QSA share: one key for each four tokens, and a state for open groups."""

from typing import ClassVar

import torch

from indexfuse.indexer.checks import FLOATS, INTEGERS, check_input, check_integer, check_table, check_tensor
from indexfuse.indexer.families.module import IndexerModule
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.step import Step
from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.layout import GROUP_SIZE, MAX_KEYS
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.grouped.groups import TAGS, GroupState, Tokens


class GroupedModule(IndexerModule):
    """The split path is plain torch, and waits for the device."""

    # How many tokens a key is pooled from, and what the state keeps of each.
    WINDOW: ClassVar[int]
    ROW_WIDTH: ClassVar[int]
    ROW_DTYPE: ClassVar[torch.dtype]

    def new_state(self, requests: int, *, drafts: int = 0) -> GroupState:
        """Room for each request's open groups. Up to `drafts` tokens of a step may be rejected."""
        check_integer("requests", requests, 1, MAX_KEYS)
        check_integer("drafts", drafts, 0, MAX_KEYS)
        ring = self.WINDOW - 1 + drafts
        return GroupState.empty(requests, ring, self.ROW_WIDTH, self.ROW_DTYPE, next(self.parameters()).device)

    def _check_hidden(self, hidden: torch.Tensor, weight: torch.Tensor) -> None:
        self._require_loaded()
        check_tensor("The module's matrix", weight, ("outputs", "inputs"), FLOATS, weight.device)
        check_tensor("cos_sin", self.cos_sin, ("positions", self.spec.encoding.rope_dim), FLOATS, weight.device)
        check_tensor("hidden", hidden, ("tokens", self.spec.hidden_size), (weight.dtype,), weight.device)

    def _check_cache(self, cache: object, device: torch.device) -> torch.Tensor:
        raise NotImplementedError

    def _tokens(
        self, rows: torch.Tensor, cache: torch.Tensor, positions: torch.Tensor, requests: torch.Tensor,
        state: GroupState, block_table: torch.Tensor, rope_positions: torch.Tensor | None = None,
    ) -> Tokens:  # fmt: skip
        device, (tokens, width) = rows.device, rows.shape
        block_table = dense(check_table(block_table, self._check_cache(cache, device)))
        positions = check_input("positions", positions, (tokens,), INTEGERS, device)
        requests = check_input("requests", requests, (tokens,), INTEGERS, device)
        coordinates = positions.expand(3, -1) if rope_positions is None else rope_positions
        check_tensor("rope_positions", coordinates, (3, tokens), INTEGERS, device)
        if not isinstance(state, GroupState):
            raise TypeError(f"state must come from new_state, not be a {type(state).__name__}.")
        check_tensor("state.rows", state.rows, (len(block_table), "ring", width), (rows.dtype,), device)
        check_tensor("state.tags", state.tags, (*state.rows.shape[:2], TAGS.value), (torch.int32,), device)
        if not (state.rows.is_contiguous() and state.tags.is_contiguous() and state.rows.numel()):
            raise ValueError("state must be contiguous, and hold at least one request.")
        return Tokens(rows, positions, requests, coordinates.long().contiguous(), state, block_table)

    def _select(
        self, tokens: Tokens, queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        lengths, requests = tokens.visible_tokens() // GROUP_SIZE, tokens.requests.where(tokens.is_live(), 0)
        step = Step(Rows(tokens.block_table, lengths, requests))
        return LayerIndexer(self.spec, self.mode).select(step, queries, weights, cache)
