"""The indexer of DeepSeek-V3.2 and GLM-5.x, as a module that needs no engine."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from indexfuse.indexer.checks import FLOATS, INTEGERS, check_cache, check_rows, check_tensor
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer, Queries, Weights
from indexfuse.indexer.families.module import IndexerModule, inference_only, is_sharded, may_wait, unloaded
from indexfuse.indexer.gradients import wants_gradient
from indexfuse.indexer.packed import Chunk
from indexfuse.indexer.spec import Family
from indexfuse.indexer.step import Step
from indexfuse.kernels.common.launch import has_kernels, target_of
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_BYTES
from indexfuse.kernels.common.rows import Rows, slots_at
from indexfuse.kernels.front.invariant import project_invariant
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.front.reference import outside_table


class _InvariantLinear(nn.Linear):
    """Gives the fused path's bytes to an adapter that wraps it, and a gradient to a caller who wants one."""

    def __init__(self, inputs: int, outputs: int, *, rounds: bool, device: torch.device) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.weight, self.rounds = unloaded(outputs, inputs, dtype=torch.bfloat16, device=device), rounds

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        dtype = input.dtype if self.rounds else torch.float32
        if wants_gradient((input, self.weight)):
            return F.linear(input.to(dtype), self.weight.to(dtype))
        shape = (*input.shape[:-1], self.in_features)
        rows = check_tensor("input", input, shape, FLOATS, self.weight.device).reshape(-1, self.in_features)
        outputs = project_invariant(rows, Matrix(self.weight), target_of(rows.device), dtype)
        return outputs.view(*shape[:-1], self.out_features)


class DSAIndexer(IndexerModule):
    """Hidden states to top-k positions. Submodules have the names that checkpoints use.

    The fused path runs one GEMM for key and gates and one kernel for both encodings. The split
    path calls each projection and then plain torch. It serves when `fused` is false, when an
    adapter wraps `wk` or `weights_proj`, when the projections differ in dtype, and on devices
    that cannot run the kernels.
    """

    FAMILY = Family.DSA

    def _add_parameters(self, device: torch.device) -> None:
        spec = self.spec
        self.wq_b = _InvariantLinear(spec.q_lora_rank, spec.heads * HEAD_DIM, rounds=True, device=device)
        self.wk = _InvariantLinear(spec.hidden_size, HEAD_DIM, rounds=False, device=device)
        self.weights_proj = _InvariantLinear(spec.hidden_size, spec.heads, rounds=False, device=device)
        self.k_norm = nn.LayerNorm(HEAD_DIM, eps=spec.encoding.norm_eps, device="meta")
        self.k_norm.weight = unloaded(HEAD_DIM, dtype=torch.float32, device=device)
        self.k_norm.bias = unloaded(HEAD_DIM, dtype=torch.float32, device=device)
        self._projections = {"wq_b": self.wq_b, "wk": self.wk, "weights_proj": self.weights_proj}
        self._place()

    def _key_and_gate_weights(self) -> list[torch.Tensor]:
        return [self._projections[name].weight for name in ("wk", "weights_proj")]

    def _place(self) -> None:
        """Make wk and weights_proj views of one matrix, on the device where they now are."""
        wk, weights_proj = self._key_and_gate_weights()
        self.cos_sin = self.spec.cos_sin(wk.device)
        self._key_gates: torch.Tensor | None = None
        if not (is_sharded(wk) or is_sharded(weights_proj)):
            self._key_gates = torch.cat([wk.data, weights_proj.data])
            wk.data, weights_proj.data = self._key_gates[:HEAD_DIM], self._key_gates[HEAD_DIM:]

    def _follow_parameters(self, *_: object) -> None:
        wk, weights_proj = self._key_and_gate_weights()
        if wk.device == weights_proj.device and self._joined_weights() is None:
            self._place()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Both engines hold `k_norm` in fp32, so a module that matches one lets no cast round it."""
        norms = self.k_norm.parameters() if self.engine else ()
        kept = [tensor for each in norms for tensor in (each, each.grad)]

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            is_cast = any(tensor is each for each in kept) and converted.dtype != torch.float32
            return tensor.to(converted.device) if is_cast else converted

        return super()._apply(convert, recurse)

    def __getstate__(self) -> dict[str, Any]:
        # A copy joins its own weights and shares the RoPE table.
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_key_gates", "cos_sin")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place()

    def _tensors_in_use(self) -> dict[str, torch.Tensor]:
        # A projection may have been replaced by a module with weights of its own.
        return dict(self.named_parameters())

    def _joined_weights(self) -> torch.Tensor | None:
        """The matrix that `_place` made, unless an owner such as FSDP has put other tensors in."""
        if (joined := self._key_gates) is None:
            return None
        start, row_bytes = joined.data_ptr(), joined.stride(0) * joined.itemsize
        starts = [each.data_ptr() for each in self._key_and_gate_weights()]
        return joined if starts == [start, start + HEAD_DIM * row_bytes] else None

    def _is_plain(self, name: str) -> bool:
        module = self._projections[name]
        intercepted = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        return getattr(self, name) is module and not intercepted

    def _project_queries(self, q_latent: torch.Tensor) -> torch.Tensor:
        shape = (len(q_latent), self.spec.heads * HEAD_DIM)
        return check_tensor("The output of wq_b", self.wq_b(q_latent), shape, FLOATS, q_latent.device)

    def _weights(self) -> Weights:
        matrix = Matrix(self.wq_b.weight) if self._is_plain("wq_b") else None
        if (key_gates := self._joined_weights()) is None:
            key_gates = torch.cat(self._key_and_gate_weights())
        return Weights(
            key_gates, self._project_queries, matrix, self.k_norm.weight, self.k_norm.bias, self.cos_sin
        )

    @property
    def runs_fused(self) -> bool:
        unwrapped = self._is_plain("wk") and self._is_plain("weights_proj")
        dtypes = {linear.weight.dtype for linear in self._projections.values()}
        return super().runs_fused and unwrapped and len(dtypes) == 1

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        return {
            **{f"{name}.weight": linear.weight for name, linear in self._projections.items()},
            **dict(self.k_norm.named_parameters(prefix="k_norm")),
        }

    @torch.no_grad()
    def forward(
        self, hidden: torch.Tensor, q_latent: torch.Tensor, *,
        positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor,
        block_table: torch.Tensor, lengths: torch.Tensor, requests: torch.Tensor | None = None,
    ) -> torch.Tensor:  # fmt: skip
        """Write this step's keys, then return each token's selection as int32 [tokens, top_k]."""
        layer, destination = self._checked(hidden, positions, slots, cache)
        rows = Rows(block_table, lengths, requests)
        check_rows(rows, len(hidden), cache)
        return layer.select(Step(rows), *self._prepare(layer, hidden, q_latent, destination), cache)

    def varlen(self, hidden: torch.Tensor, q_latent: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
        """int32 [tokens, top_k]: the positions that each token of whole, packed sequences picks in its own."""
        self._check_hidden(hidden)
        self._check_latent(hidden, q_latent)
        packed = self._packed(hidden, cu_seqlens)
        cache = hidden.new_empty(packed.pages, PAGE_BYTES, dtype=torch.uint8)

        def select(chunk: Chunk) -> torch.Tensor:
            tokens, positions, requests, table = chunk
            slots = slots_at(table, requests, positions)
            return self.forward(
                hidden[tokens], q_latent[tokens], positions=positions, slots=slots, cache=cache,
                block_table=table, lengths=positions + 1, requests=requests,
            )  # fmt: skip

        return self._select_packed(hidden, packed, self.spec.top_k, select)

    @inference_only
    def prepare(
        self, hidden: torch.Tensor, q_latent: torch.Tensor, *,
        positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor,
    ) -> Queries:  # fmt: skip
        """Write this step's keys; return FP8 queries and head weights."""
        layer, destination = self._checked(hidden, positions, slots, cache)
        return self._prepare(layer, hidden, q_latent, destination)

    @torch.no_grad()
    def write_keys(
        self, hidden: torch.Tensor, *, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor
    ) -> None:
        """The key-only form, for prefills in which no row has more than top_k keys."""
        layer, destination = self._checked(hidden, positions, slots, cache)
        layer.write_keys(hidden, destination, key=None if self.runs_fused else self.wk(hidden))

    def _prepare(
        self, layer: DSALayer, hidden: torch.Tensor, q_latent: torch.Tensor, to: Destination
    ) -> Queries:
        self._check_latent(hidden, q_latent)
        if self.runs_fused:
            return layer.prepare(hidden, q_latent, to)
        return layer.encode(self._project_queries(q_latent), self.wk(hidden), self.weights_proj(hidden), to)

    def _require_parity(self) -> None:
        """What an engine cannot do in its deterministic mode would change the picks in silence."""
        if wrapped := [name for name in self._projections if not self._is_plain(name)]:
            raise ValueError(f"To match {self.engine}, merge what wraps {wrapped[0]} into its weight.")
        for name, tensor in self.checkpoint_tensors().items():
            dtype = torch.float32 if name.startswith("k_norm") else torch.bfloat16
            if tensor.dtype != dtype:
                raise TypeError(f"To match {self.engine}, {name} must be {dtype}, not {tensor.dtype}.")
        if has_kernels(self.cos_sin.device) and not self.fused:
            raise ValueError(f"To match {self.engine}, keep fused set.")

    def _check_latent(self, hidden: torch.Tensor, q_latent: torch.Tensor) -> None:
        dtype = self._projections["wq_b"].weight.dtype
        check_tensor("q_latent", q_latent, (len(hidden), self.spec.q_lora_rank), (dtype,), hidden.device)

    def _check_hidden(self, hidden: torch.Tensor) -> None:
        self._require_loaded()
        if self.engine:
            self._require_parity()
        dtype, device = self._projections["wq_b"].weight.dtype, self._projections["wk"].weight.device
        for name, rows in (("wk", HEAD_DIM), ("weights_proj", self.spec.heads)):
            shape = (rows, self.spec.hidden_size)
            check_tensor(f"{name}.weight", self._projections[name].weight, shape, FLOATS, device)
        for name in ("weight", "bias"):
            check_tensor(f"k_norm.{name}", getattr(self.k_norm, name), (HEAD_DIM,), FLOATS, device)
        check_tensor("cos_sin", self.cos_sin, ("positions", self.spec.encoding.rope_dim), FLOATS, device)
        check_tensor("hidden", hidden, ("tokens", self.spec.hidden_size), (dtype,), device)

    def _checked(
        self, hidden: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor
    ) -> tuple[DSALayer, Destination]:
        self._check_hidden(hidden)
        device = hidden.device
        check_tensor("positions", positions, (len(hidden),), INTEGERS, device)
        check_tensor("slots", slots, (len(hidden),), INTEGERS, device)
        check_cache(cache, device)
        if may_wait(device) and (outside := outside_table(self.cos_sin, positions) & (slots != -1)).any():
            raise self._position_error(f"positions has {int(positions[outside][0])}")
        # The layer asks for them more than once, and joining them may take a copy.
        weights = self._weights()
        layer = DSALayer(self.spec, self.mode, lambda: weights, settled=False)
        return layer, Destination(positions, slots, cache)
