"""The indexer of DeepSeek-V3.2 and GLM-5.x, as a module that needs no engine."""

import os
from typing import Any

import torch
from torch import nn

from indexfuse.indexer.checks import INTEGERS, check_cache, check_keys, check_tensor
from indexfuse.indexer.families.dsa_front import Front, linear_fp32
from indexfuse.indexer.spec import IndexerSpec, check_spec
from indexfuse.indexer.weights import CheckpointError, NamedTensors, WeightLoader
from indexfuse.kernels.common.launch import has_kernels
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_SIZE
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.select.paged import topk_paged
from indexfuse.settings import Settings


class _UnroundedLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear_fp32(input, self.weight)


class DSAIndexer(nn.Module):
    """Hidden states to top-k positions. Submodules have the names that checkpoints use.

    The fused path runs one GEMM for key and gates and one kernel for both encodings. The split
    path calls each projection and then plain torch. It serves when `fused` is false, when an
    adapter wraps `wk` or `weights_proj`, and on devices that cannot run the kernels.
    """

    def __init__(self, spec: IndexerSpec, *, device: torch.device | str = "cpu", fused: bool = True) -> None:
        super().__init__()
        check_spec(spec)
        self.spec = spec
        self.fused = fused
        self.wq_b = nn.Linear(spec.q_lora_rank, spec.heads * HEAD_DIM, bias=False, device="meta")
        self.wk = _UnroundedLinear(spec.hidden_size, HEAD_DIM, bias=False, device="meta")
        self.weights_proj = _UnroundedLinear(spec.hidden_size, spec.heads, bias=False, device="meta")
        self.k_norm = nn.LayerNorm(HEAD_DIM, eps=spec.encoding.norm_eps, device=device, dtype=torch.float32)
        for linear in (self.wq_b, self.wk, self.weights_proj):
            linear.weight = nn.Parameter(torch.zeros_like(linear.weight, dtype=torch.bfloat16, device=device))
        self.requires_grad_(False)
        self._projections = {"wq_b": self.wq_b, "wk": self.wk, "weights_proj": self.weights_proj}
        self._loader = WeightLoader()
        self.register_load_state_dict_post_hook(DSAIndexer._place_if_moved)
        self._place()

    @classmethod
    def from_config(cls, config: object, *, device: torch.device | str = "cpu") -> "DSAIndexer":
        """Follows DISABLE_DSA_INDEXER_FUSION and INDEXFUSE_HADAMARD, as the plugin does."""
        settings = Settings.from_environment(os.environ)
        spec = IndexerSpec.from_config(config, hadamard=bool(settings.hadamard))
        return cls(spec, device=device, fused=not settings.split)

    def _place(self) -> None:
        """Make wk and weights_proj views of one matrix, on the device where they now are."""
        wk, weights_proj = self._projections["wk"].weight, self._projections["weights_proj"].weight
        self._key_gates = torch.cat([wk.data, weights_proj.data])
        wk.data, weights_proj.data = self._key_gates[:HEAD_DIM], self._key_gates[HEAD_DIM:]
        self.cos_sin = self.spec.cos_sin(wk.device)

    def _place_if_moved(self, *_: object) -> None:
        if not self._weights_are_joined():
            self._place()

    def _apply(self, *args: Any, **kwargs: Any) -> "DSAIndexer":
        super()._apply(*args, **kwargs)
        self._place_if_moved()
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A copy joins its own weights and shares the RoPE table.
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_key_gates", "cos_sin")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # torch would cast FP8 codes to bf16 and leave their scales out.
        for name in (f"{prefix}{projection}.weight" for projection in self._projections):
            tensor = state_dict.get(name)
            if isinstance(tensor, torch.Tensor) and tensor.itemsize == 1:
                raise CheckpointError(f"{name} is {tensor.dtype}. Use load_weights for quantised tensors.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _weights_are_joined(self) -> bool:
        wk, weights_proj = self._projections["wk"].weight, self._projections["weights_proj"].weight
        start, row_bytes = self._key_gates.data_ptr(), self._key_gates.stride(0) * self._key_gates.itemsize
        return (wk.data_ptr(), weights_proj.data_ptr()) == (start, start + HEAD_DIM * row_bytes)

    def _is_plain(self, name: str) -> bool:
        module = self._projections[name]
        intercepted = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        return getattr(self, name) is module and not intercepted

    def _front(self) -> Front:
        return Front(
            encoding=self.spec.encoding,
            key_gates=self._key_gates,
            wq_b=self.wq_b,
            query_matrix=Matrix(self.wq_b.weight) if self._is_plain("wq_b") else None,
            norm_weight=self.k_norm.weight,
            norm_bias=self.k_norm.bias,
            cos_sin=self.cos_sin,
        )

    @property
    def runs_fused(self) -> bool:
        unwrapped = self._is_plain("wk") and self._is_plain("weights_proj")
        return self.fused and unwrapped and self._weights_are_joined() and has_kernels(self.cos_sin.device)

    def load_weights(self, tensors: NamedTensors) -> set[str]:
        """Copy checkpoint tensors in, in place. Returns the parameters that were completed.

        Names may carry a prefix that ends in `indexer.`. Nothing changes if a tensor is refused.
        """
        return self._loader.load(tensors, self.checkpoint_tensors())

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        """Where each checkpoint tensor goes."""
        return {
            **{f"{name}.weight": linear.weight for name, linear in self._projections.items()},
            **dict(self.k_norm.named_parameters(prefix="k_norm")),
        }

    def forward(
        self,
        hidden: torch.Tensor,
        q_latent: torch.Tensor,
        *,
        positions: torch.Tensor,
        slots: torch.Tensor,
        cache: torch.Tensor,
        block_table: torch.Tensor,
        lengths: torch.Tensor,
        requests: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Write this step's keys, then return each token's selection as int32 [tokens, top_k]."""
        self._check_hidden(hidden)
        _check_rows(hidden, block_table, lengths, requests)
        q_fp8, weights = self.prepare(hidden, q_latent, positions=positions, slots=slots, cache=cache)
        select = topk_paged if has_kernels(hidden.device) else reference.topk_paged
        return select(q_fp8, weights, cache, block_table, lengths, self.spec.top_k, requests=requests)

    @torch.no_grad()
    def prepare(
        self,
        hidden: torch.Tensor,
        q_latent: torch.Tensor,
        *,
        positions: torch.Tensor,
        slots: torch.Tensor,
        cache: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Write this step's keys; return FP8 queries and head weights."""
        arguments = self._key_arguments(hidden, positions, slots, cache)
        dtype = self._projections["wq_b"].weight.dtype
        check_tensor("q_latent", q_latent, (len(hidden), self.spec.q_lora_rank), (dtype,), hidden.device)
        if self.runs_fused:
            return self._front().prepare(hidden, q_latent, positions, slots, cache)
        queries = self.wq_b(q_latent).unflatten(1, (-1, HEAD_DIM))
        return reference.prepare(
            self.spec.encoding, queries, self.wk(hidden), self.weights_proj(hidden), **arguments
        )

    @torch.no_grad()
    def write_keys(
        self, hidden: torch.Tensor, *, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor
    ) -> None:
        """The key-only form, for prefills in which no row has more than top_k keys."""
        arguments = self._key_arguments(hidden, positions, slots, cache)
        if self.runs_fused:
            self._front().write_keys(hidden, positions, slots, cache)
        else:
            reference.prepare_keys(self.spec.encoding, self.wk(hidden), **arguments)

    def _check_hidden(self, hidden: torch.Tensor) -> None:
        weight = self._key_gates
        check_tensor("hidden", hidden, ("tokens", self.spec.hidden_size), (weight.dtype,), weight.device)

    def _key_arguments(
        self, hidden: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        self._loader.require_complete()
        self._check_hidden(hidden)
        check_tensor("positions", positions, (len(hidden),), INTEGERS, hidden.device)
        check_tensor("slots", slots, (len(hidden),), INTEGERS, hidden.device)
        check_cache(cache, hidden.device)
        if not self.runs_fused:
            # The kernel's rule for a position outside the table. Indexing by one would kill a CUDA context.
            positions = positions.where((positions >= 0) & (positions < len(self.cos_sin)), 0)
        return {
            "norm_weight": self.k_norm.weight,
            "norm_bias": self.k_norm.bias,
            "cos_sin": self.cos_sin,
            "positions": positions,
            "slots": slots,
            "cache": cache,
        }


def _check_rows(
    hidden: torch.Tensor, block_table: torch.Tensor, lengths: torch.Tensor, requests: torch.Tensor | None
) -> None:
    """`topk_paged` checks these too, but only after the keys are written, and its reference does not."""
    rows, device = len(hidden), hidden.device
    check_tensor("block_table", block_table, ("requests", "pages"), INTEGERS, device)
    check_keys("block_table", block_table.shape[1] * PAGE_SIZE)
    check_tensor("lengths", lengths, (rows,), INTEGERS, device)
    if requests is not None:
        check_tensor("requests", requests, (rows,), INTEGERS, device)
    elif len(block_table) < rows:
        raise ValueError(
            f"block_table has {len(block_table)} rows, too few for {rows} tokens. "
            "Pass requests if tokens share a row of the table."
        )
