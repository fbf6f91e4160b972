"""Batch norm on a GPU. Numba compiles the kernels, and CuPy launches them."""
