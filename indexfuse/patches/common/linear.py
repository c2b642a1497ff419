"""Both engines build linear layers alike."""

from typing import Any

from indexfuse.kernels.front.project import TOKEN_TILES, Matrix


def own_gemm_tokens(matrix: Matrix | None) -> int:
    """For an engine that overlaps its two GEMMs: with FP8 weights, they win by 1 µs at 64 tokens."""
    return TOKEN_TILES[-1] if matrix is None or matrix.scales is None else TOKEN_TILES[-2]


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
