"""Runs the source of ordinary `@cuda.jit` kernels on NumPy arrays, with the same scheduler."""

import random
from types import FunctionType, SimpleNamespace

import numpy as np

from nbnorm.backends import PlainBackend
from nbnorm.backends.plain import by_position

from .machine import Machine, _dim


class PlainMachine(Machine):
    def __init__(self, kernel, blocks, threads, arguments, seed=0):
        self.launch = SimpleNamespace(
            variant=SimpleNamespace(name=kernel.__name__),
            grid=(blocks, 1),
            block=(threads, 1),
            arguments=arguments,
            cooperative=False,
        )
        self.memory, self._random = SimpleNamespace(), random.Random(seed)
        self.gridDim, self.blockDim = _dim(self.launch.grid), _dim(self.launch.block)
        self.shared = SimpleNamespace(array=self._shared_array)
        scope = {**kernel.py_func.__globals__, "cuda": self}
        for name, value in scope.items():
            if hasattr(value, "py_func"):
                scope[name] = FunctionType(value.py_func.__code__, scope)
        self._kernel = scope[kernel.__name__]

    def grid(self, axes):
        return self.blockIdx.x * self.blockDim.x + self.threadIdx.x

    def gridsize(self, axes):
        return self.gridDim.x * self.blockDim.x

    def _shared_array(self, length, dtype):
        if not self.block.shared:
            self.block.shared["the one"] = np.full(length, np.nan, dtype)
        return self.block.shared["the one"]


class SimulatedPlain(PlainBackend):
    on_host = True

    def run(self, ctx, name, *arrays, **options):
        from nbnorm.kernels import plain

        arrays, scalars = by_position(*arrays, **options)
        PlainMachine(getattr(plain, f"{name}_kernel"), 2, 4, (*arrays, *scalars)).run()
