"""Kernels for channels-first (NCHW) data: a block works on one channel at a time."""
