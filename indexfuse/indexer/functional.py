"""The query and key kernels, called with a spec."""

import torch

from indexfuse.indexer.checks import FLOATS, check_tensor, kernel_device
from indexfuse.indexer.spec import IndexerSpec, check_spec
from indexfuse.kernels.common.layout import HEAD_DIM
from indexfuse.kernels.front import prepare as kernels


def prepare(
    spec: IndexerSpec,
    q: torch.Tensor,
    key: torch.Tensor,
    gates: torch.Tensor,
    *,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Encode q [T, H, 128] and gates [T, H], and write key [T, 128] to `cache` at `slots`.

    Returns FP8 queries [T, H, 128] and fp32 weights [T, H]. Slot -1 is skipped.
    """
    check_spec(spec)
    check_tensor("q", q, ("tokens", spec.heads, HEAD_DIM), FLOATS, kernel_device("q", q))
    return kernels.prepare(
        spec.encoding,
        q,
        key,
        gates,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        cos_sin=cos_sin,
        positions=positions,
        slots=slots,
        cache=cache,
    )


def prepare_keys(
    spec: IndexerSpec,
    key: torch.Tensor,
    *,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
) -> None:
    """Write the same cache bytes as `prepare`, for steps that need no scores."""
    check_spec(spec)
    kernels.prepare_keys(
        spec.encoding,
        key,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        cos_sin=cos_sin,
        positions=positions,
        slots=slots,
        cache=cache,
    )
