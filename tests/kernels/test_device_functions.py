"""`nbnorm.kernels.device`, in kernels compiled as a user would compile them."""

import re

import numpy as np
import pytest

from nbnorm.testing.oracle.tolerances import TOLERANCE

from ..support import normal, python

pytestmark = pytest.mark.compiler
REALS = ["float32", "float64"]


def sums_kernel():
    from numba import cuda

    from nbnorm.kernels.device import add, block_reduce, warp_reduce

    @cuda.jit
    def sums(x, y):
        """Of each warp's values, and of the block's first 70."""
        row, thread = cuda.blockIdx.x, cuda.threadIdx.x
        value = x[row, thread]
        zero = value - value
        of_warp = warp_reduce(value, add, 32)
        of_block = block_reduce(value if thread < 70 else zero, add, zero, 70)
        y[row, thread] = of_warp if thread % 32 == 0 else of_block

    return sums


def layer_norm_kernel():
    from examples.own_kernel import layer_norm

    return layer_norm


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("make", [sums_kernel, layer_norm_kernel])
def test_a_users_kernel_compiles_in_its_own_precision(make, dtype):
    kernel = make()
    from numba import cuda, types

    from nbnorm.kernels.gpu.codegen.compiler import compiling_for

    matrix = getattr(types, dtype)[:, ::1]
    with compiling_for((7, 5)):
        ptx, _ = cuda.compile(
            kernel.py_func, (matrix, matrix), device=False, abi="numba", cc=(7, 5)
        )
    assert "shfl.sync.down" in ptx
    assert bool(re.search(r"\.f64\b", ptx)) == (dtype == "float64")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*under-utilization")
@pytest.mark.parametrize("dtype", REALS)
def test_a_users_kernels_run(dtype):
    sums, layer_norm = sums_kernel(), layer_norm_kernel()
    from numba import cuda

    from examples.own_kernel import THREADS, in_float64

    def launch(kernel, x):
        y = cuda.device_array_like(x)
        kernel[len(x), THREADS](cuda.to_device(x), y)
        return y.copy_to_host()

    x = np.arange(2 * THREADS, dtype=dtype).reshape(2, THREADS)
    expected = np.repeat(x[:, :70].sum(axis=1, keepdims=True), THREADS, axis=1)
    expected[:, ::32] = x.reshape(2, -1, 32).sum(axis=2)
    assert np.array_equal(launch(sums, x), expected)
    for columns in (5, 1000):
        x, t = normal((3, columns), dtype) + 1000, TOLERANCE[dtype]
        assert np.allclose(launch(layer_norm, x), in_float64(x), rtol=t, atol=t)


def test_without_numba_cuda_the_import_says_how_to_get_it():
    done = python("-c", "import sys; sys.modules['cuda'] = None; import nbnorm.kernels.device")
    assert "[cu12] or [cu13]" in done.stderr
