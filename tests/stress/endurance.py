"""Calls on shapes that never come back must leave host and device memory flat.

    python -m tests.stress.endurance SUBJECT cpu|cuda CALLS

The first shapes fill the caches. The rest run in laps, and the median lap is judged: a leak grows
in every lap, and a kernel that is loaded late in one.
"""

import gc
import os
import statistics
import sys
import time
from functools import lru_cache
from itertools import islice, product
from pathlib import Path

import numpy as np

import nbnorm
from nbnorm.kernels.tensor.array import import_cupy
from nbnorm.testing.arrays.transfer import to_device

from ..support import forget_plans, normal

MOST = 33, 32, 10, 10  # batch, channels, height and width
FILLING_SHAPES, LAPS = 4500, 5  # the largest cache has 4096 entries
MEMOISED = type(lru_cache(print))
# A leak of one object for each shape is past the first. Allocators grow in steps: hence the second.
OBJECTS_PER_SHAPE, BYTES_PER_LAP = 0.5, 2**20


class OnArrays:
    """On a GPU each shape is seen twice, so that it is planned and then replayed."""

    def __init__(self, device, backend):
        self.device, self.backend, self.repeats = device, backend, 1 if device == "cpu" else 2
        self.calls_per_shape = 2 * self.repeats
        self.x, self.dy = (self.put(normal(np.prod(MOST), seed=seed)) for seed in (1, 2))
        self.per_channel = [self.put(np.ones(MOST[1], np.float32)) for _ in range(4)]

    def put(self, host):
        return host if self.device == "cpu" else to_device(host)

    def tensors(self, shape, last):
        n, c, h, w = shape
        flat = self.x[: n * c * h * w], self.dy[: n * c * h * w]
        if last:
            return [array.reshape(n, h, w, c).swapaxes(1, 3).swapaxes(2, 3) for array in flat]
        return [array.reshape(shape) for array in flat]

    def visit(self, x, dy):
        weight, bias, mean, variance = (array[: x.shape[1]] for array in self.per_channel)
        for _ in range(self.repeats):
            _, saved = nbnorm.batch_norm(
                x, weight, bias, running_mean=mean, running_var=variance, backend=self.backend
            )
            nbnorm.batch_norm_backward(dy, saved)

    def device_bytes(self):
        """In use, and held by the allocator."""
        if self.device == "cpu":
            return 0, 0
        pool = import_cupy().get_default_memory_pool()
        return pool.used_bytes(), pool.total_bytes()


class OnStepKernels(OnArrays):
    def __init__(self, device, backend):
        super().__init__(device, backend)
        self.calls_per_shape = 4

    def visit(self, x, dy):
        variance = nbnorm.kernels.fast_variance(x, mean := nbnorm.kernels.fast_mean(x))
        nbnorm.kernels.fast_variance_delta(x, dy, mean, variance)
        nbnorm.kernels.scale_bias(dy, self.per_channel[0][: x.shape[1]])


class OnGroups(OnArrays):
    def visit(self, x, dy):
        weight, bias = (array[: x.shape[1]] for array in self.per_channel[:2])
        if x.shape[2:] == (1, 1):  # an instance of one value is refused
            return
        for groups in (x.shape[1], 1)[: self.repeats]:
            nbnorm.group_norm_backward(dy, nbnorm.group_norm(x, groups, weight, bias)[1])


class OnTorchLayers(OnArrays):
    def __init__(self, device, backend):
        import torch

        self.torch = torch
        torch.autograd.set_multithreading_enabled(False)  # so the backward's plans are ours too
        super().__init__(device, backend)
        self.layers = [nbnorm.torch.BatchNorm2d(1 + c).to(device) for c in range(MOST[1])]

    def put(self, host):
        return self.torch.from_numpy(host).to(self.device)

    def visit(self, x, dy):
        layer, x = self.layers[x.shape[1] - 1], x.detach().requires_grad_()
        for _ in range(self.repeats):
            self.torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), dy)

    def device_bytes(self):
        if self.device == "cpu":
            return 0, 0
        return self.torch.cuda.memory_allocated(), self.torch.cuda.memory_reserved()


SUBJECTS = {
    "auto": OnArrays,
    "cudnn": OnArrays,
    "steps": OnStepKernels,
    "groups": OnGroups,
    "torch": OnTorchLayers,
}


def shapes():
    """The largest comes first, so that no later one is a reason for a pool to grow."""
    every = list(product(range(2, MOST[0] + 1), *(range(1, most + 1) for most in MOST[1:])))
    order = np.random.default_rng(0).permutation(len(every) - 1)
    return (every[index] for index in [-1, *order])


def empty_sized_caches():
    """Some take tens of thousands of calls to fill, which would look like a leak."""
    forget_plans()
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("nbnorm.") else ():
            if isinstance(value, MEMOISED) and value.cache_info().maxsize:
                value.cache_clear()


def memory(subject):
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    empty_sized_caches()
    gc.collect()
    return sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE"), *subject.device_bytes()


def main(name, device, calls):
    subject, fresh, start = SUBJECTS[name](device, name), shapes(), time.monotonic()
    lap = -(-(int(calls) // subject.calls_per_shape - FILLING_SHAPES) // LAPS)
    assert lap >= 100, "too few calls to get past the filling of the caches"
    print(f"{'calls':>8} {'objects':>12} {'resident':>12} {'device used':>12} {'device held':>12}")
    readings, visited = [], 0
    for count in [FILLING_SHAPES] + [lap] * LAPS:
        for shape in islice(fresh, count):
            visited += 1
            subject.visit(*subject.tensors(shape, last=visited % 2))
        readings.append(memory(subject))
        print(f"{visited * subject.calls_per_shape:8}", *(f"{n:12}" for n in readings[-1]))
    growth = [statistics.median(column) for column in np.diff(readings, axis=0).T.tolist()]
    print(f"{'a lap':>8}", *(f"{n:+12}" for n in growth), f"in {time.monotonic() - start:.0f} s")
    allowed = OBJECTS_PER_SHAPE * lap, BYTES_PER_LAP, 0, BYTES_PER_LAP
    assert all(np.less_equal(growth, allowed)), f"a lap may add at most {allowed}"


if __name__ == "__main__":
    main(*sys.argv[1:])
