"""Darknet's ten batch norm kernels as ordinary `@cuda.jit` kernels. Copy this file and change it.

    fast_mean_kernel[blocks, threads](x, mean)

A tensor is a float32 or float64 array of shape (batch, filters, spatial), with m = batch * spatial
values for each filter; `delta` is Darknet's word for a gradient. Every other array has shape
(filters,). As in CUDA C, no shape is checked.

Any 1-D grid and block give the right result. For speed, give a reduction one block for each filter,
and an elementwise kernel one thread for every dozen elements or so.

Sums and deviations are in float64, which on a data-centre card costs little beside the memory
traffic. With no GPU, set NUMBA_ENABLE_CUDASIM=1 and keep the arrays and the launches small.
"""

import math
from importlib import import_module
from typing import Any

import numpy as np
from numba import config, cuda

__all__ = [
    "add_bias_kernel",
    "backward_bias_kernel",
    "backward_scale_kernel",
    "fast_mean_delta_kernel",
    "fast_mean_kernel",
    "fast_variance_delta_kernel",
    "fast_variance_kernel",
    "normalize_delta_kernel",
    "normalize_kernel",
    "scale_bias_kernel",
]

Array = Any  # of Numba or CuPy; in the simulator, of NumPy too

MOST_THREADS = 1024  # in a block
# Without this, a kernel may take too many registers for a block of that size.
BOUNDS = {} if config.ENABLE_CUDASIM else {"launch_bounds": MOST_THREADS}

if not hasattr(np, "row_stack") and not config.ENABLE_CUDASIM:
    # Only for compatibility: NumPy 2.5 has removed a name that numba-cuda 0.30 needs to load.
    vars(np)["row_stack"] = np.vstack
    try:
        import_module("numba.cuda.descriptor").cuda_target.target_context.refresh()
    finally:
        del vars(np)["row_stack"]


@cuda.jit(device=True)
def share(rows: int, columns: int, thread: int, threads: int) -> tuple[slice, range]:
    """The rows and the columns of a matrix that one thread of many takes.

    Neighbouring threads take neighbouring columns, so that their accesses coalesce. If there are
    more threads than columns, they work on several rows at once.
    """
    across = max(min(columns, threads), 1)
    down = threads // across
    rows_each = (rows + down - 1) // down
    layer, column = divmod(thread, across)
    first = layer * rows_each  # for the threads left over, past the last row
    # A loop over a slice steps a pointer, where x[b, f, i] would multiply out each address.
    return slice(first, first + rows_each), range(column, columns, across)


@cuda.jit(device=True)
def block_share(x: Array) -> tuple[slice, range]:
    """For a block that has one filter: this thread's samples, and its positions in each."""
    return share(x.shape[0], x.shape[2], cuda.threadIdx.x, cuda.blockDim.x)


@cuda.jit(device=True)
def grid_share(x: Array) -> tuple[slice, range]:
    """For a grid that has all of x: this thread's samples, and its elements in each."""
    return share(x.shape[0], x.shape[1] * x.shape[2], cuda.grid(1), cuda.gridsize(1))


@cuda.jit(device=True)
def block_filters(x: Array) -> range:
    """The filters that this block reduces: one, if there are blocks enough."""
    return range(cuda.blockIdx.x, x.shape[1], cuda.gridDim.x)


@cuda.jit(device=True)
def thread_sum(values: Array) -> Any:
    """Eight at a time, so that their loads are in flight together."""
    total, whole = np.float64(0), len(values) // 8 * 8
    for start in range(0, whole, 8):
        eight = values[start : start + 8]
        for k in range(8):
            total += eight[k]
    for b in range(whole, len(values)):
        total += values[b]
    return total


@cuda.jit(device=True)
def block_sum(value: Any) -> Any:
    """The sum of every thread's value, by a tree in shared memory. All call, and all get it."""
    sums = cuda.shared.array(MOST_THREADS, np.float64)
    thread, active = cuda.threadIdx.x, cuda.blockDim.x
    sums[thread] = value
    cuda.syncthreads()
    while active > 1:
        half = (active + 1) // 2
        if thread + half < active:
            sums[thread] += sums[thread + half]
        cuda.syncthreads()
        active = half
    total = sums[0]
    cuda.syncthreads()  # the next call overwrites it
    return total


@cuda.jit(device=True)
def count(x: Array) -> int:
    """m, the number of values for each filter."""
    return x.shape[0] * x.shape[2]


@cuda.jit(device=True)
def invstd(variance: Any, eps: float) -> Any:
    return np.float64(1) / math.sqrt(np.float64(variance) + eps)


# The reductions. A block owns a filter, and a thread some of its values. Neighbouring threads
# differ in the position i, so every load of the inner loop coalesces.


@cuda.jit(**BOUNDS)
def fast_mean_kernel(x: Array, mean: Array) -> None:
    """mean = sum(x) / m"""
    samples, positions = block_share(x)
    for f in block_filters(x):
        total = np.float64(0)
        for i in positions:
            total += thread_sum(x[samples, f, i])
        total = block_sum(total)
        if cuda.threadIdx.x == 0:
            mean[f] = total / count(x)


@cuda.jit(**BOUNDS)
def fast_variance_kernel(x: Array, mean: Array, variance: Array, ddof: int) -> None:
    """variance = sum((x - mean)**2) / (m - ddof). Darknet's ddof is 1."""
    samples, positions = block_share(x)
    for f in block_filters(x):
        total, centre = np.float64(0), np.float64(mean[f])
        for i in positions:
            for value in x[samples, f, i]:
                total += (value - centre) * (value - centre)
        total = block_sum(total)
        if cuda.threadIdx.x == 0:
            variance[f] = total / (count(x) - ddof)


@cuda.jit(**BOUNDS)
def backward_bias_kernel(bias_updates: Array, delta: Array) -> None:
    """bias_updates += sum(delta)"""
    samples, positions = block_share(delta)
    for f in block_filters(delta):
        total = np.float64(0)
        for i in positions:
            total += thread_sum(delta[samples, f, i])
        total = block_sum(total)
        if cuda.threadIdx.x == 0:
            bias_updates[f] += total


@cuda.jit(**BOUNDS)
def backward_scale_kernel(x_norm: Array, delta: Array, scale_updates: Array) -> None:
    """scale_updates += sum(delta * x_norm)"""
    samples, positions = block_share(delta)
    for f in block_filters(delta):
        total = np.float64(0)
        for i in positions:
            values, deltas = x_norm[samples, f, i], delta[samples, f, i]
            for b in range(len(values)):
                total += np.float64(deltas[b]) * values[b]
        total = block_sum(total)
        if cuda.threadIdx.x == 0:
            scale_updates[f] += total


@cuda.jit(**BOUNDS)
def fast_mean_delta_kernel(delta: Array, variance: Array, mean_delta: Array, eps: float) -> None:
    """mean_delta = -sum(delta) / sqrt(variance + eps)"""
    samples, positions = block_share(delta)
    for f in block_filters(delta):
        total = np.float64(0)
        for i in positions:
            total += thread_sum(delta[samples, f, i])
        total = block_sum(total)
        if cuda.threadIdx.x == 0:
            mean_delta[f] = -total * invstd(variance[f], eps)


@cuda.jit(**BOUNDS)
def fast_variance_delta_kernel(
    x: Array, delta: Array, mean: Array, variance: Array, variance_delta: Array, eps: float
) -> None:
    """variance_delta = -sum(delta * (x - mean)) / 2 / (variance + eps)**1.5"""
    samples, positions = block_share(x)
    for f in block_filters(x):
        total, centre = np.float64(0), np.float64(mean[f])
        for i in positions:
            values, deltas = x[samples, f, i], delta[samples, f, i]
            for b in range(len(values)):
                total += deltas[b] * (values[b] - centre)
        total = block_sum(total)
        if cuda.threadIdx.x == 0:
            variance_delta[f] = -total / 2 * invstd(variance[f], eps) ** 3


# The elementwise kernels. A thread owns the same element of several samples, and works in place.


@cuda.jit(**BOUNDS)
def normalize_kernel(x: Array, mean: Array, variance: Array, eps: float) -> None:
    """x = (x - mean) / sqrt(variance + eps)"""
    samples, elements = grid_share(x)
    for element in elements:
        f, i = divmod(element, x.shape[2])
        centre, scale = np.float64(mean[f]), invstd(variance[f], eps)
        values = x[samples, f, i]
        for b in range(len(values)):
            values[b] = (values[b] - centre) * scale


@cuda.jit(**BOUNDS)
def scale_bias_kernel(x: Array, scales: Array) -> None:
    """x *= scales"""
    samples, elements = grid_share(x)
    for element in elements:
        f, i = divmod(element, x.shape[2])
        values, scale = x[samples, f, i], scales[f]
        for b in range(len(values)):
            values[b] *= scale


@cuda.jit(**BOUNDS)
def add_bias_kernel(x: Array, biases: Array) -> None:
    """x += biases"""
    samples, elements = grid_share(x)
    for element in elements:
        f, i = divmod(element, x.shape[2])
        values, bias = x[samples, f, i], biases[f]
        for b in range(len(values)):
            values[b] += bias


@cuda.jit(**BOUNDS)
def normalize_delta_kernel(
    x: Array,
    mean: Array,
    variance: Array,
    mean_delta: Array,
    variance_delta: Array,
    delta: Array,
    eps: float,
) -> None:
    """delta = delta / sqrt(variance + eps) + (2 * variance_delta * (x - mean) + mean_delta) / m"""
    samples, elements = grid_share(x)
    for element in elements:
        f, i = divmod(element, x.shape[2])
        centre, scale = np.float64(mean[f]), invstd(variance[f], eps)
        slope = 2 * np.float64(variance_delta[f]) / count(x)
        shift = np.float64(mean_delta[f]) / count(x)
        values, deltas = x[samples, f, i], delta[samples, f, i]
        for b in range(len(values)):
            deltas[b] = deltas[b] * scale + (values[b] - centre) * slope + shift
