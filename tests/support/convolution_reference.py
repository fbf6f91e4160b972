"""Convolution and its gradients in float64, one filter tap at a time, and problems to try."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from . import normal


@dataclass(frozen=True)
class Convolution:
    x_shape: tuple
    w_shape: tuple
    stride: tuple
    padding: tuple
    dilation: tuple
    groups: int = 1

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def y_shape(self):
        return (self.x_shape[0], self.w_shape[0], *map(len, self._corners()))

    def arrays(self, dtype="float64"):
        """x, w and dy."""
        shapes = self.x_shape, self.w_shape, self.y_shape
        return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]

    def forward(self, x, w):
        x, y = self._grouped(self._padded(x)), self._grouped(np.zeros(self.y_shape))
        for tap, window in self._taps():
            y += np.einsum("ngc...,gkc->ngk...", x[window], self._filters(w)[tap], optimize=True)
        return y.reshape(self.y_shape)

    def backward_data(self, dy, w):
        padded, dy = self._padded(np.zeros(self.x_shape)), self._grouped(dy)
        for tap, window in self._taps():
            share = np.einsum("ngk...,gkc->ngc...", dy, self._filters(w)[tap], optimize=True)
            self._grouped(padded)[window] += share
        inside = zip(self.padding, self.x_shape[2:], strict=True)
        return padded[(..., *(slice(pad, pad + length) for pad, length in inside))]

    def backward_filter(self, x, dy):
        x, dy = self._grouped(self._padded(x)), self._grouped(dy)
        dw, space = self._filters(np.zeros(self.w_shape)), "dhw"[: len(self.stride)]
        for tap, window in self._taps():
            dw[tap] = np.einsum(f"ngk{space},ngc{space}->gkc", dy, x[window], optimize=True)
        return dw.reshape(self.w_shape)

    def _corners(self):
        """For each axis, where in the padded x the filter's first tap goes."""
        axes = self.x_shape[2:], self.w_shape[2:], self.stride, self.padding, self.dilation
        return [
            range(0, length + 2 * pad - gap * (taps - 1), step)
            for length, taps, step, pad, gap in zip(*axes, strict=True)
        ]

    def _taps(self):
        """Each tap's index in w, and the part of the padded x that it meets."""
        for tap in np.ndindex(self.w_shape[2:]):
            axes = zip(tap, self.dilation, self._corners(), strict=True)
            window = [slice(i * gap, i * gap + at.stop, at.step) for i, gap, at in axes]
            yield (..., *tap), (..., *window)

    def _padded(self, x):
        widths = [(pad, pad) for pad in (0, 0, *self.padding)]
        return np.pad(np.ascontiguousarray(x, np.float64), widths)

    def _grouped(self, array):
        batch, channels, *space = array.shape
        shape = batch, self.groups, channels // self.groups, *space
        return np.asarray(array, np.float64).reshape(shape)

    def _filters(self, w):
        return np.asarray(w, np.float64).reshape(self.groups, -1, *self.w_shape[1:])


@st.composite
def convolutions(draw, axes):
    def each_axis(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * axes))

    groups = draw(st.sampled_from([1, 1, 2, 3]))
    channels, filters = (draw(st.sampled_from([8, 1, 3, 16])) for _ in range(2))
    taps, padding, dilation = each_axis(1, 3), each_axis(0, 2), each_axis(1, 2)
    space = [
        max(gap * (count - 1) + 1 - 2 * pad, 1) + spare
        for count, pad, gap, spare in zip(taps, padding, dilation, each_axis(0, 6), strict=True)
    ]
    x_shape = (draw(st.integers(1, 3)), groups * channels, *space)
    w_shape = (groups * filters, channels, *taps)
    return Convolution(x_shape, w_shape, each_axis(1, 3), padding, dilation, groups)
