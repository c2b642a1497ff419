"""Tensor-parallel ranks that each take their own rows of a prefill."""
