"""Both engines build linear layers alike."""

from typing import Any

from indexfuse.kernels.project import Matrix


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
