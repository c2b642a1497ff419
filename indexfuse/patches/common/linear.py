"""Both engines build a DSA indexer's layers alike."""

from collections.abc import Callable
from typing import Any

import torch

from indexfuse.indexer.families.dsa_layer import Weights
from indexfuse.kernels.front.project import Matrix


def _tensor(module: Any, name: str) -> Any:
    """`getattr(module, name, None)`, which every layer of an eager step would pay 2 µs for."""
    for members in (module._parameters, module._buffers, module.__dict__):
        if name in members:
            return members[name]
    return None


def matrix_of(linear: Any) -> Matrix | None:
    """The layer's matrix, if multiplying by it is all that the layer does. An adapter does more."""
    if type(linear).__name__ != "ReplicatedLinear" or linear._forward_hooks:
        return None
    weight, scales = _tensor(linear, "weight"), _tensor(linear, "weight_scale_inv")
    method = "UnquantizedLinearMethod" if scales is None else "Fp8LinearMethod"
    if _tensor(linear, "bias") is not None or type(linear.quant_method).__name__ != method:
        return None
    return Matrix(weight, scales) if weight.shape == (linear.output_size, linear.input_size) else None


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

    project_queries = _caller(wq_b)

    def read() -> Weights:
        shared = (project_queries, matrix_of(wq_b), _tensor(norm, "weight"), _tensor(norm, "bias"), cos_sin())
        if merged is not None:
            return Weights(merged.weight, *shared)
        matrix, gate_weight = matrix_of(wk), _tensor(gates, "weight")
        if matrix and (both := _joined(matrix.weight, gate_weight)) is not None:
            return Weights(both, *shared)
        return Weights(gate_weight, *shared, _caller(wk), matrix)

    return read
