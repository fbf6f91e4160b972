"""cuDNN's way through a norm and a depthwise convolution, with the host in the library's place."""

import ctypes
from math import prod

import numpy as np

from nbnorm.backends import CpuBackend
from nbnorm.cudnn.batch_norm import depthwise
from nbnorm.cudnn.conv.operation import IDS
from nbnorm.kernels.convolution import ACTIVATIONS
from nbnorm.kernels.formulas.activations import activations
from nbnorm.testing import reference


class SeparateCalls(CpuBackend):
    name = "separate"
    takes_depthwise = True
    reserve = depthwise.RESERVE

    def forward(self, plan, job):
        depthwise.forward(CpuBackend(), plan, job, job.convolution)

    def backward(self, plan, job):
        depthwise.backward(CpuBackend(), plan, job, job.convolution)


def on_the_host(monkeypatch):
    monkeypatch.setattr(depthwise, "execute", _execute)
    monkeypatch.setattr(depthwise, "elementwise", _elementwise)
    return SeparateCalls()


def _execute(ctx, computation, rules, addresses):
    geometry, dtype = computation.geometry, computation.dtype

    def channels_last(name, identifier):
        first, channels, *plane = shape = getattr(geometry, name)
        memory = (ctypes.c_byte * (prod(shape) * dtype.itemsize)).from_address(
            addresses[identifier]
        )
        return np.moveaxis(
            np.frombuffer(memory, dtype.numpy).reshape(first, *plane, channels), -1, 1
        )

    arrays = dict(zip("xwy", map(channels_last, "xwy", IDS), strict=True))
    x, w, y = (array.astype(np.float64) for array in arrays.values())
    follows = reference.Depthwise(w.swapaxes(0, 1), geometry.stride[0], geometry.x)
    directions = {
        "y": lambda: follows.convolve(x),
        "x": lambda: follows.input_gradient(y),
        "w": lambda: _filter_gradient(follows, x, y).swapaxes(0, 1),
    }
    arrays[computation.written][...] = directions[computation.written]()


def _filter_gradient(follows, x, dy):
    """cuDNN multiplies by the padding's zeros, so a dy that is not finite spoils every tap."""
    return follows.filter_gradient(x, dy) + (0 * dy).sum((0, 2, 3), keepdims=True)


def _elementwise(inputs, outputs, code):
    formulas = {name: depthwise.FORMULAS[activations(0)[name].kind] for name in ACTIVATIONS}
    (name,) = (name for name, pair in formulas.items() if any(f"float({f}))" in code for f in pair))

    def run(z, *others):
        z, (*gradient, output) = z.astype(np.float64), others
        value, slope = reference.activate(z, name, 0) if name else (z, 1)
        off = reference.is_off(z, name, 0)
        output[...] = np.where(off, 0, gradient[0].astype(float) * slope) if gradient else value

    return run
