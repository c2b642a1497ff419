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


def join(first: Any, second: Any) -> None:
    """Make two plain layers' weights views of one buffer. Their names and loading stay the engine's."""
    matrices = [matrix_of(each) for each in (first, second)]
    if (
        all(matrix and matrix.scales is None for matrix in matrices)
        and first.weight.dtype == second.weight.dtype
    ):
        both = torch.cat([first.weight.data, second.weight.data])
        first.weight.data, second.weight.data = both.split([first.output_size, second.output_size])


def _joined(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    """That buffer, unless a loader has given them memory of their own."""
    start = first.data_ptr()
    if second.data_ptr() != start + first.nbytes or second.untyped_storage().data_ptr() != start:
        return None
    return first.as_strided((first.shape[0] + second.shape[0], first.shape[1]), first.stride())


def _caller(linear: Any) -> Callable[[torch.Tensor], Any]:
    return lambda inputs: linear(inputs)[0]


def weights_reader(indexer: Any, cos_sin: Callable[[], torch.Tensor]) -> Callable[[], Weights]:
    """It holds the indexer's layers and not the indexer, which can then be a weak key to it."""
    wq_b, norm, layers = indexer.wq_b, indexer.k_norm, dict(indexer.named_children())
    merged, wk, gates = (layers.get(name) for name in ("wk_weights_proj", "wk", "weights_proj"))

    def read() -> Weights:
        shared = (_caller(wq_b), matrix_of(wq_b), norm.weight, norm.bias, cos_sin())
        if merged is not None:
            return Weights(merged.weight, *shared)
        assert gates is not None
        matrix = matrix_of(wk)
        if matrix and (both := _joined(matrix.weight, gates.weight)) is not None:
            return Weights(both, *shared)
        return Weights(gates.weight, *shared, _caller(wk), matrix)

    return read
