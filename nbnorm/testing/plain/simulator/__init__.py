"""Runs ordinary `@cuda.jit` kernels as Python, one greenlet a thread.

Numba's own simulator is some fifty times slower, has no warps, and sees a race only by chance.
This one checks each access against the barriers that have been passed, so it needs no luck.
"""
