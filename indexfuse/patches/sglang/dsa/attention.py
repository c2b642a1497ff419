"""Our attention, in the place of every kernel of SGLang's DSA backend."""

import functools
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.runtime_context import get_exec, get_parallel

from indexfuse.hooks import Call, PatchContext
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.sharding.shards import shards_of
from indexfuse.kernels.attention.sparse import attend
from indexfuse.kernels.common.layout import LATENT_DIM, SCALED_LATENT_BYTES
from indexfuse.patches.common import self_check
from indexfuse.patches.common.warm_up import warm_up_attention
from indexfuse.patches.sglang.start import before_capture
from indexfuse.patches.sglang.targets import DSA_BACKEND, MLA

# The one route that always reads the pool by slot. Others attend to a prefill's keys before their rounding.
ROUTE = "fa3"
_ROW_SHAPES = ("cache_seqlens", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q")
_CONSTANT_IN_THESE_MODELS = ("v_head_dim", "logit_cap", "page_size")
# The others keep another cache layout, or prepare their queries differently.
_REPLACED_KERNELS = ("fa3", "flashmla_auto", "flashmla_kv", "flashmla_sparse")


def other_backends(kernel: Any) -> dict[str, bool]:
    """The choices among SGLang's kernel arguments that our attention cannot stand in for."""
    return {
        "another attention backend for one phase": not {None, "dsa"}.issuperset(
            (kernel.prefill_attention_backend, kernel.decode_attention_backend)
        ),
        **{
            f"the DSA backend {name}": name not in _REPLACED_KERNELS
            for name in (kernel.dsa_prefill_backend, kernel.dsa_decode_backend)
        },
    }


def _latents(pool: torch.Tensor) -> torch.Tensor:
    """SGLang types the scaled format's bytes as FP8."""
    return pool.view(torch.uint8) if pool.shape[-1] == SCALED_LATENT_BYTES else pool


def _take_our_route(call: Call, self: Any) -> None:
    call()
    self.dsa_prefill_impl = self.dsa_decode_impl = ROUTE


def _stay_sparse(call: Call, self: Any) -> None:
    """Stock picks dense attention for the whole batch, by its longest prompt."""
    self.use_mha = False


def _keep_one_gemm(call: Call, self: Any) -> Any:
    """Even in this mode, GLM's sharded bf16 projection would change its kernel above 16 tokens."""
    self._use_min_latency_q_b_gemm = False
    return call()


def _warm_up(mode: Mode, runner: Any, indexer: Any) -> None:
    pool = _latents(runner.token_to_kv_pool.get_key_buffer(indexer.layer_id))
    heads = runner.model_config.num_attention_heads
    # A step that is split by rows brings all ranks' heads.
    for each in {heads // get_parallel().attn_tp_size, heads}:
        warm_up_attention(each, indexer.index_topk, pool, mode.target, paged=False)


def declare_kernels(context: PatchContext, mode: Mode) -> None:
    context.wrap(f"{DSA_BACKEND}.__init__")(_take_our_route)
    context.replace(f"{DSA_BACKEND}.set_dsa_prefill_impl", ignores=["forward_batch"])(_stay_sparse)

    @context.replace(f"{DSA_BACKEND}._forward_{ROUTE}", ignores=[*_ROW_SHAPES, *_CONSTANT_IN_THESE_MODELS])
    def attend_to_slots(
        call: Call, self: Any, q_nope: torch.Tensor, q_rope: torch.Tensor, kv_cache: torch.Tensor,
        page_table: torch.Tensor, sm_scale: float,
    ) -> torch.Tensor:  # fmt: skip
        # A prefill graph drops its padded queries, but not their indices.
        latents, slots, shards = _latents(kv_cache), page_table[: len(q_nope)], shards_of(self.forward_metadata)
        if shards is None or not shards.attends:
            return attend(q_nope, q_rope, latents, slots, sm_scale, mode.target)

        def attend_own_rows(q: torch.Tensor, own: slice) -> torch.Tensor:
            return attend(q[..., :LATENT_DIM], q[..., LATENT_DIM:], latents, slots[own], sm_scale, mode.target)

        return shards.attend(torch.cat([q_nope, q_rope], dim=2), LATENT_DIM, attend_own_rows)

    before_capture(context, Indexer, functools.partial(_warm_up, mode))
    self_check.declare_attention(context, mode)


def declare(context: PatchContext, mode: Mode) -> None:
    """For the deterministic mode."""
    kernel = get_exec().kernel
    context.note(f"in the place of {kernel.dsa_prefill_backend} and {kernel.dsa_decode_backend}")
    context.wrap(f"{MLA}.q_b_proj_forward")(_keep_one_gemm)
    declare_kernels(context, mode)
