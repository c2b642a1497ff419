"""vLLM's default sparse attention on Hopper: FlashAttention 3 on a bf16 cache."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseImpl

from indexfuse.kernels.common.layout import LATENT_DIM, LATENT_ROPE_DIM, PAGE_SIZE
from indexfuse.patches.common.harness.baseline import Attention


class Baseline:
    scaled = False

    def attend(self, step: Attention) -> Callable[[], torch.Tensor]:
        rows, top_k = step.slots.shape
        layer = SimpleNamespace(
            kv_lora_rank=LATENT_DIM,
            qk_rope_head_dim=LATENT_ROPE_DIM,
            scale=step.scale,
            cu_seqlens_q_buffer=torch.arange(rows + 1, dtype=torch.int32, device=step.slots.device),
        )
        tensors = (step.q_latent, step.q_rope), step.latents, step.slots, step.slots.new_full((rows,), top_k)
        run = FlashAttnMLASparseImpl._forward_mqa_kernel
        return lambda: run(layer, *tensors, layer=None, block_size=PAGE_SIZE, is_decode=False)[0]
