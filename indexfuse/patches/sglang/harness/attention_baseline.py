"""SGLang's default sparse attention on Hopper for an FP8 cache: FlashMLA on the scaled format."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend, _flashmla_kv_padded_heads

from indexfuse.kernels.common.layout import LATENT_DIM, LATENT_ROPE_DIM, PAGE_SIZE, SCALED_LATENT_BYTES
from indexfuse.patches.common.harness.baseline import Attention


class Baseline:
    scaled = True

    def attend(self, step: Attention) -> Callable[[], torch.Tensor]:
        (rows, top_k), heads = step.slots.shape, step.q_latent.shape[1]
        backend = object.__new__(DeepseekSparseAttnBackend)
        vars(backend).update(
            dsa_index_topk=top_k,
            dsa_kv_cache_store_fp8=True,
            flashmla_kv_format="V32",
            kv_cache_dim=SCALED_LATENT_BYTES,
            physical_page_size=PAGE_SIZE,
        )
        lengths = step.slots.new_full((rows,), top_k)
        schedule = backend._compute_flashmla_metadata(lengths, 1, _flashmla_kv_padded_heads(heads))
        arguments = {
            "q_all": torch.cat([step.q_latent, step.q_rope], dim=2),
            "kv_cache": step.latents.view(torch.float8_e4m3fn),
            "layer": SimpleNamespace(tp_q_head_num=heads, head_dim=LATENT_DIM + LATENT_ROPE_DIM),
            "metadata": SimpleNamespace(dsa_cache_seqlens_int32=lengths, flashmla_metadata=schedule),
            "page_table_1": step.slots,
        }
        return lambda: backend._forward_flashmla_kv(
            **arguments, v_head_dim=LATENT_DIM, sm_scale=step.scale, forward_batch=None
        )
