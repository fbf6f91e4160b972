"""`device="cuda"`, on a stand-in for CuPy whose memory is the host's."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from nbnorm.testing import ParityError, fuzz

from ..support import candidates


class Pointer:
    device_id = 0

    def __init__(self, memory, offset):
        self.memory, self.offset, self.ptr = memory, offset, memory.ctypes.data + offset

    def __add__(self, nbytes):
        return Pointer(self.memory, self.offset + nbytes)


class DeviceArray:
    def __init__(self, shape, dtype, pointer, strides=None):
        self.data, self.shape, self.dtype = pointer, shape, np.dtype(dtype)
        self.values = np.ndarray(shape, dtype, pointer.memory, pointer.offset, strides)
        self.strides, self.size = self.values.strides, self.values.size

    def __getitem__(self, tail):
        return DeviceArray((self.size - tail.start,), self.dtype, self.data + tail.start)

    def set(self, host):
        self.values[...] = host

    def get(self):
        return self.values.copy()


def empty(count, dtype):
    return DeviceArray((count,), dtype, Pointer(np.empty(count, dtype), 0))


def on_device(function):
    def wrapped(*arguments):
        y = np.ascontiguousarray(function(*(a.values for a in arguments[:-1]), arguments[-1]))
        return DeviceArray(y.shape, y.dtype, Pointer(y, 0))

    return wrapped


@pytest.fixture
def runtime(monkeypatch):
    runtime = SimpleNamespace(getDeviceCount=lambda: 1, deviceSynchronize=lambda: None)
    cupy = ModuleType("cupy")
    cupy.ndarray, cupy.empty, cupy.cuda = DeviceArray, empty, SimpleNamespace(runtime=runtime)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return runtime


def test_arrays_and_guard_bands_go_there_and_back(runtime):
    options = {"device": "cuda", "layouts": ("channels_last",), "examples": 30, "seed": 0}
    assert fuzz(on_device(candidates.forward), **options).examples == 30
    with pytest.raises(ParityError, match="past the end of bias"):
        fuzz(on_device(candidates.writes_past_the_end), **options)


def test_a_lost_context_is_put_down_to_the_case_that_lost_it(runtime):
    culprits = []

    def illegal_address():
        raise RuntimeError("cudaErrorIllegalAddress")

    def forward(x, *rest):
        if x.shape[0] > 100 or culprits:
            culprits.append(x.shape)
            runtime.deviceSynchronize = illegal_address
        return candidates.forward(x, *rest)

    with pytest.raises(ParityError, match="cudaErrorIllegalAddress") as failure:
        fuzz(on_device(forward), device="cuda", seed=0)
    assert culprits == [failure.value.finding.problem.shape]
    assert "device='cuda'" in failure.value.finding.script
