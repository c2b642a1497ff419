"""Triton kernels, their launchers and their plain-torch references. Nothing here knows its host."""
