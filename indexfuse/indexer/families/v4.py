"""The indexer of DeepSeek-V4, as a module that needs no engine."""

from typing import Any

import torch

from indexfuse.indexer.checks import check_cache, check_tensor
from indexfuse.indexer.families.dsa_layer import Queries
from indexfuse.indexer.families.grouped import GroupedModule
from indexfuse.indexer.families.module import inference_only, unloaded
from indexfuse.indexer.packed import Chunk
from indexfuse.indexer.spec import Family
from indexfuse.kernels.common.layout import GROUP_SIZE, HEAD_DIM, PAGE_BYTES
from indexfuse.kernels.grouped import reference, v4
from indexfuse.kernels.grouped.groups import GroupState, Tokens


class V4Indexer(GroupedModule):
    """Hidden states to the top-k groups. A key is a softmax pool over its group and the one before."""

    FAMILY = Family.V4
    WINDOW, ROW_WIDTH, ROW_DTYPE = 2 * GROUP_SIZE, v4.ROW_WIDTH.value, torch.float32
    _check_cache = staticmethod(check_cache)

    def _add_parameters(self, device: torch.device) -> None:
        spec = self.spec
        self.wq_b = unloaded(spec.heads * HEAD_DIM, spec.q_lora_rank, dtype=torch.bfloat16, device=device)
        # wkv, wgate and weights_proj, for one GEMM.
        outputs = self.ROW_WIDTH + spec.heads
        self.rows_and_gates = unloaded(outputs, spec.hidden_size, dtype=torch.bfloat16, device=device)
        self.ape = unloaded(GROUP_SIZE, 2 * HEAD_DIM, dtype=torch.float32, device=device)
        self.norm = unloaded(HEAD_DIM, dtype=torch.float32, device=device)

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
        self, hidden: torch.Tensor, q_latent: torch.Tensor, *, positions: torch.Tensor, requests: torch.Tensor,
        state: GroupState, cache: torch.Tensor, block_table: torch.Tensor,
    ) -> torch.Tensor:  # fmt: skip
        """Write the keys of the groups that end here, then return int32 [tokens, top_k] groups."""
        q = self._project_queries(hidden, q_latent)
        tokens, queries = self._prepare(hidden, q, cache, positions, requests, state, block_table)
        return self._select(tokens, *queries, cache)

    def varlen(self, hidden: torch.Tensor, q_latent: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
        """int32 [tokens, top_k]: the groups that each token of whole, packed sequences picks in its own."""
        self._check_inputs(hidden, q_latent)
        packed = self._packed(hidden, cu_seqlens)
        cache = hidden.new_empty(packed.pages, PAGE_BYTES, dtype=torch.uint8)
        state = self.new_state(max(packed.count, 1), drafts=0)

        def select(chunk: Chunk) -> torch.Tensor:
            return self.forward(
                hidden[chunk.tokens], q_latent[chunk.tokens], positions=chunk.positions,
                requests=chunk.requests, state=state, cache=cache, block_table=chunk.block_table,
            )  # fmt: skip

        return self._select_packed(hidden, packed, self.spec.top_k, select)

    @inference_only
    def prepare(
        self, hidden: torch.Tensor, q_latent: torch.Tensor, *, positions: torch.Tensor, requests: torch.Tensor,
        state: GroupState, cache: torch.Tensor, block_table: torch.Tensor,
    ) -> Queries:  # fmt: skip
        """Write the keys, and return the queries and head weights that `topk_paged` takes."""
        q = self._project_queries(hidden, q_latent)
        return self._prepare(hidden, q, cache, positions, requests, state, block_table)[1]

    @torch.no_grad()
    def write_keys(
        self, hidden: torch.Tensor, *, positions: torch.Tensor, requests: torch.Tensor,
        state: GroupState, cache: torch.Tensor, block_table: torch.Tensor,
    ) -> None:  # fmt: skip
        """The key-only form, for steps that need no selection."""
        self._check_hidden(hidden, self.wq_b)
        self._prepare(
            hidden, hidden.new_empty(len(hidden), 0, HEAD_DIM), cache, positions, requests, state, block_table
        )

    def _check_inputs(self, hidden: torch.Tensor, q_latent: torch.Tensor) -> None:
        self._check_hidden(hidden, self.wq_b)
        check_tensor("q_latent", q_latent, (len(hidden), self.spec.q_lora_rank), (hidden.dtype,), hidden.device)

    def _project_queries(self, hidden: torch.Tensor, q_latent: torch.Tensor) -> torch.Tensor:
        self._check_inputs(hidden, q_latent)
        return self._project(q_latent, self.wq_b, q_latent.dtype).view(len(hidden), self.spec.heads, HEAD_DIM)

    def _prepare(
        self, hidden: torch.Tensor, q: torch.Tensor, cache: torch.Tensor, *places: Any
    ) -> tuple[Tokens, Queries]:
        both = self._project(hidden, self.rows_and_gates, torch.float32)
        rows, gates = both.tensor_split([self.ROW_WIDTH], dim=1)
        tokens = self._tokens(rows, cache, *places)
        encoding, gates = self.spec.encoding, gates[:, : q.shape[1]]
        tensors = {"bias": self.ape, "norm_weight": self.norm, "cos_sin": self.cos_sin, "cache": cache}
        if self.runs_fused:
            return tokens, v4.prepare_v4(encoding, q, gates, tokens, self.mode.target, **tensors)
        return tokens, reference.prepare_v4(encoding, q, gates, tokens, **tensors)
