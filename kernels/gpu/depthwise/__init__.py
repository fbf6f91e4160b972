"""Batch norm and its activation inside the depthwise convolution that follows them.

The convolution normalizes and activates x as it loads it, so the activation is never in memory.

forward.py, backward.py   the kernels over the tensors; start with walk.py, which both follow
filters.py                the small kernels that save the filters and add up their gradient
plan.py                   their variants and grids
"""
