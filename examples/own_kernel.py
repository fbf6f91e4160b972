"""Layer norm as a numba.cuda kernel of your own, made of nbnorm's device functions.

From a checkout: python -m examples.own_kernel. With no GPU, set NUMBA_ENABLE_CUDASIM=1.
"""

from typing import Any

import numpy as np
from numba import config, cuda

from nbnorm.kernels.device import block_reduce, merge_moments, moments_of, no_moments

THREADS = 128  # whole warps
EPS, MINUS_HALF = np.float32(1e-5), np.float32(-0.5)  # Python floats would promote to float64


@cuda.jit
def layer_norm(x: Any, y: Any) -> None:
    """A block normalizes a row, of float32 or float64."""
    row, columns = cuda.blockIdx.x, x.shape[1]
    own = empty = no_moments(x[row, 0])
    for column in range(cuda.threadIdx.x, columns, THREADS):
        own = merge_moments(own, moments_of(x[row, column]))
    total = block_reduce(own, merge_moments, empty, THREADS)  # every thread calls, and gets it
    invstd = (total.m2 / total.size + EPS) ** MINUS_HALF
    for column in range(cuda.threadIdx.x, columns, THREADS):
        y[row, column] = (x[row, column] - total.mean - total.mean_low) * invstd


def in_float64(x: Any) -> Any:
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    return centred / np.sqrt(centred.var(axis=1, keepdims=True) + EPS)


def main() -> None:
    if not cuda.is_available():
        raise SystemExit("This example needs an NVIDIA GPU, or NUMBA_ENABLE_CUDASIM=1.")
    rows = 4 if config.ENABLE_CUDASIM else 512  # the simulator takes a while for each block
    x = np.random.default_rng(0).normal(1e6, 1, (rows, 1000)).astype(np.float32)
    y = cuda.device_array_like(x)
    layer_norm[len(x), THREADS](cuda.to_device(x), y)
    error = np.abs(y.copy_to_host() - in_float64(x)).max()
    print(f"largest error, for a spread of 1 at an offset of 1e6: {error:.1e}")


if __name__ == "__main__":
    main()
