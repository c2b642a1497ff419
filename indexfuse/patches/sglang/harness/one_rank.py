"""Lets one GPU run a tensor-parallel rank's share of V4's heads."""

from typing import Any

from indexfuse.hooks import Call, PatchContext


def pad_heads(context: PatchContext, ranks: int) -> None:
    """FlashMLA takes no fewer than 64, and SGLang pads them only in layers that have other ranks."""

    @context.wrap("sglang.srt.models.deepseek_v4:MQALayer.__init__")
    def count_other_ranks(call: Call, self: Any) -> None:
        call()
        self.attn_tp_size = ranks
