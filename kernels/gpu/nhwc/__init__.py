"""Kernels for channels-last (NHWC) data: a thread walks down a few columns of a matrix.

They also take NCHW data whose planes are small, and the elementwise passes of large batches.
"""
