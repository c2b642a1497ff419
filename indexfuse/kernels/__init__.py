"""Triton kernels, their launchers and their plain-torch references. Launchers trust their arguments."""
