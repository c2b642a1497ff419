"""Sparse MLA attention over the selected tokens."""
