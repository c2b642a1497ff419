"""Both engines build a DSA indexer's layers alike."""

from collections.abc import Callable
from typing import Any

import torch

from indexfuse.indexer.families.dsa_layer import Weights
from indexfuse.kernels.front.project import Matrix


def matrix_of(linear: Any) -> Matrix | None:
    """The layer's matrix, if multiplying by it is all that the layer does. An adapter does more."""
    if type(linear).__name__ != "ReplicatedLinear" or linear.bias is not None or linear._forward_hooks:
        return None
    method = type(linear.quant_method).__name__
    scales = getattr(linear, "weight_scale_inv", None)
    if method != ("UnquantizedLinearMethod" if scales is None else "Fp8LinearMethod"):
        return None
    return (
        Matrix(linear.weight, scales)
        if linear.weight.shape == (linear.output_size, linear.input_size)
        else None
    )


def weights_reader(indexer: Any, cos_sin: Callable[[], torch.Tensor]) -> Callable[[], Weights]:
    """It holds the indexer's parts and not the indexer, which can then be a weak key to it."""
    wq_b, key_gates, norm = indexer.wq_b, indexer.wk_weights_proj, indexer.k_norm

    def project(latent: torch.Tensor) -> Any:
        return wq_b(latent)[0]

    return lambda: Weights(key_gates.weight, project, matrix_of(wq_b), norm.weight, norm.bias, cos_sin())
