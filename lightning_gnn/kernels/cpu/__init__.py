"""Numba kernels. All release the GIL."""
