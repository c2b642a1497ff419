"""What the modules of V4 and QSA share: one key for each four tokens, and a state for open groups."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from indexfuse.indexer.checks import FLOATS, INTEGERS, check_input, check_integer, check_table, check_tensor
from indexfuse.indexer.families.module import IndexerModule, may_wait
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.step import Step
from indexfuse.kernels.common.addressing import dense
from indexfuse.kernels.common.layout import GROUP_SIZE, MAX_KEYS, keys_per_page
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front.invariant import project_invariant
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.front.reference import outside_table
from indexfuse.kernels.grouped.groups import TAGS, GroupState, Tokens
from indexfuse.kernels.grouped.reference import first_tokens, foreign_cells, pages_of

# More than the usual draft models propose in a step.
DEFAULT_DRAFTS = 16

# For each state's rows, the module and the cache of its last step. If both change, another layer has it.
_last_users: Any = WeakIdKeyDictionary()


class GroupedModule(IndexerModule):
    """The split path is plain torch, and waits for the device."""

    # How many tokens a key is pooled from, and what the state keeps of each.
    WINDOW: ClassVar[int]
    ROW_WIDTH: ClassVar[int]
    ROW_DTYPE: ClassVar[torch.dtype]

    def new_state(self, requests: int, *, drafts: int = DEFAULT_DRAFTS) -> GroupState:
        """Room for each request's open groups. A request may take back its last `drafts` tokens."""
        check_integer("requests", requests, 1, MAX_KEYS)
        check_integer("drafts", drafts, 0, MAX_KEYS)
        ring = self.WINDOW - 1 + drafts
        return GroupState.empty(requests, ring, self.ROW_WIDTH, self.ROW_DTYPE, next(self.parameters()).device)

    def _check_hidden(self, hidden: torch.Tensor, weight: torch.Tensor) -> None:
        self._require_loaded()
        check_tensor("The module's matrix", weight, ("outputs", "inputs"), FLOATS, weight.device)
        check_tensor("cos_sin", self.cos_sin, ("positions", self.spec.encoding.rope_dim), FLOATS, weight.device)
        check_tensor("hidden", hidden, ("tokens", self.spec.hidden_size), (weight.dtype,), weight.device)

    def _project(self, inputs: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return project_invariant(inputs, Matrix(weight), self.mode.target, dtype)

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
        check_tensor("state.origins", state.origins, (*state.rows.shape[:2], 2), (torch.int32,), device)
        if not (all(tensor.is_contiguous() for tensor in vars(state).values()) and state.rows.numel()):
            raise ValueError("state must be contiguous, and hold at least one request.")
        coordinates, page_keys = coordinates.long().contiguous(), keys_per_page(cache.shape)
        checked = Tokens(rows, positions, requests, coordinates, state, block_table, page_keys)
        user = (id(self), cache.data_ptr())
        changes_layer = all(map(int.__ne__, user, _last_users.get(state.rows, user)))
        if may_wait(device):
            usable = replace(state, tags=torch.full_like(state.tags, -1)) if changes_layer else state
            name = "positions" if rope_positions is None else "rope_positions"
            self._refuse_wrong_keys(replace(checked, state=usable), name)
        if changes_layer:
            state.tags.fill_(-1)
        _last_users[state.rows] = user
        return checked

    def _refuse_wrong_keys(self, tokens: Tokens, coordinates_name: str) -> None:
        """Raises where the kernels would store NaN, before anything is written. It reads one flag."""
        outside = outside_table(self.cos_sin, tokens.coordinates) & tokens.is_live()
        is_first, requests = first_tokens(tokens), tokens.requests.long().clamp(0, len(tokens.block_table) - 1)
        runs = requests.new_zeros(len(tokens.block_table)).index_add_(0, requests, is_first.long())
        lost, foreign = self._lacking(tokens, is_first, requests)
        if not (outside.any() | (runs > 1).any() | (lost | foreign).any()):
            return
        if outside.any():
            raise self._position_error(f"{coordinates_name} has {int(tokens.coordinates[outside][0])}")
        if (runs > 1).any():
            raise ValueError(
                f"The tokens of request {int(runs.argmax())} must be consecutive rows with consecutive "
                "positions. Mark padding with request -1."
            )
        token = int((lost | foreign).int().argmax())
        request, drafts = int(requests[token]), tokens.state.rows.shape[1] + 1 - self.WINDOW
        step = f"Request {request} cannot go on at position {int(tokens.positions[token])}"
        if foreign[token]:
            raise ValueError(
                f"{step}: its row of state holds the tokens of a request with other pages. Start it at "
                f"position 0, or restore its state. If only its pages changed, call state.moved({request})."
            )
        raise ValueError(
            f"{step}: state lacks the tokens before it. With drafts={drafts} in new_state, a request can take "
            "back that many tokens. It can skip none, and a new one starts at 0 or from a restored state. "
            "Each layer needs a state of its own."
        )

    def _lacking(
        self, tokens: Tokens, is_first: torch.Tensor, requests: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens whose key needs one from before the step that is lost, or that is another request's."""
        places = torch.arange(len(tokens), device=requests.device)
        in_step = places - places.where(is_first, 0).cummax(dim=0).values
        back, positions = torch.arange(1, self.WINDOW, device=places.device), tokens.positions.long()[:, None]
        wanted = positions - back
        needed = (back > in_step[:, None]) & (back <= positions % GROUP_SIZE + self.WINDOW - GROUP_SIZE)
        has_page = tokens.is_live() & (pages_of(tokens, requests, tokens.positions) >= 0)
        needed &= (wanted >= 0) & has_page[:, None]
        cells = requests[:, None], wanted % tokens.state.rows.shape[1]
        is_kept = tokens.state.tags[..., 0][cells] == wanted
        return (needed & ~is_kept).any(dim=1), (needed & is_kept & foreign_cells(tokens)[cells]).any(dim=1)

    def _select(
        self, tokens: Tokens, queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        lengths, requests = tokens.visible_tokens() // GROUP_SIZE, tokens.requests.where(tokens.is_live(), 0)
        step = Step(Rows(tokens.block_table, lengths, requests))
        return LayerIndexer(self.spec, self.mode).select(step, queries, weights, cache)
