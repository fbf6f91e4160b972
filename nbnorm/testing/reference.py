"""The norms in plain float64 NumPy. They share no code with any back end, and are their judge."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Reference:
    """One forward. Statistics and parameters keep x's rank, with length 1 where they are shared."""

    y: Floats
    z: Floats  # the activation's input
    activation_slope: Floats | None  # dy / dz, if there is an activation
    off: Any  # where the activation's unit passes no gradient, not even a NaN
    residual: Floats | None
    normalized: Floats
    weight: Floats
    bias: Floats
    mean: Floats
    variance: Floats
    invstd: Floats
    running_mean: Floats | None  # after the update
    running_var: Floats | None
    reduced_axes: tuple[int, ...]
    count: int
    training: bool
    ddof: int
    parameter_axes: tuple[int, ...]  # those that share a weight: in batch norm, the reduced ones

    @property
    def plane_axes(self) -> tuple[int, ...]:
        """Those that share both a statistic and a weight."""
        return tuple(axis for axis in self.reduced_axes if axis in self.parameter_axes)


@dataclass(frozen=True)
class ReferenceGradients:
    dx: Floats
    dweight: Floats
    dbias: Floats
    dz: Floats  # the residual's gradient, if there is one


@np.errstate(all="ignore")
def forward(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = True,
    momentum: float | None = 0.1,
    num_batches_tracked: Any = None,
    eps: float = 1e-5,
    channel_axis: int | tuple[int, ...] = 1,
    ddof: int = 0,
    running_ddof: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.1,
    residual: Any = None,
    num_groups: int | None = None,
) -> Reference:
    """Takes `batch_norm`'s arguments as NumPy arrays, and changes none of them.

    With `num_groups` it is group norm, or instance norm if each channel is a group. Channels are
    then on axis 1, and the results' axes are (sample, group, channel in the group, position).
    """
    x = np.asarray(x, np.float64)
    axes: tuple[int, ...]
    if num_groups is None:
        kept = {int(axis) % x.ndim for axis in np.atleast_1d(channel_axis)}
        axes = parameter_axes = tuple(axis for axis in range(x.ndim) if axis not in kept)
    else:
        x = x.reshape(len(x), num_groups, x.shape[1] // num_groups, -1)
        axes, parameter_axes = (2, 3), (0, 3)
    shape = _summed_shape(x, parameter_axes)
    count = int(np.prod([x.shape[axis] for axis in axes]))

    def per_channel(values: Any) -> Floats:
        return np.array(values, np.float64).reshape(shape)

    weight = np.ones(shape) if weight is None else per_channel(weight)
    bias = np.zeros(shape) if bias is None else per_channel(bias)
    if running_mean is not None:
        running_mean, running_var = per_channel(running_mean), per_channel(running_var)

    if training:
        mean = total(x, axes) / count
        centred = x - mean
        correction = total(centred, axes) / count  # what rounding took from the mean
        centred -= correction
        mean += correction
        squares = total(centred * centred, axes)
        variance = squares / (count - ddof)
        if running_mean is not None:
            share = share_of_the_batch(momentum, num_batches_tracked)
            tracked = mean, squares / (count - running_ddof)
            # Instance norm tracks the average of its samples' statistics.
            new_mean, new_var = (each.mean(parameter_axes, keepdims=True) for each in tracked)
            running_mean = (1 - share) * running_mean + share * new_mean
            running_var = (1 - share) * running_var + share * new_var
    else:
        mean, variance = running_mean, running_var
        centred = x - mean

    invstd = 1 / np.sqrt(variance + eps)
    normalized = centred * invstd
    z = weight * normalized + bias
    if residual is not None:
        residual = np.asarray(residual, np.float64).reshape(x.shape)
        z += residual
    y, activation_slope = (
        (z, None) if activation is None else activate(z, activation, negative_slope)
    )
    return Reference(
        y=y,
        z=z,
        activation_slope=activation_slope,
        off=is_off(z, activation, negative_slope),
        residual=residual,
        normalized=normalized,
        weight=weight,
        bias=bias,
        mean=mean,
        variance=variance,
        invstd=invstd,
        running_mean=running_mean,
        running_var=running_var,
        reduced_axes=axes,
        count=count,
        training=training,
        ddof=ddof,
        parameter_axes=parameter_axes,
    )


def share_of_the_batch(momentum: float | None, num_batches_tracked: Any) -> float:
    """In the running statistics."""
    return 1 / (np.asarray(num_batches_tracked).item() + 1) if momentum is None else momentum


@np.errstate(all="ignore")
def backward(dy: Any, of: Reference, ddof: int | None = None) -> ReferenceGradients:
    """The exact gradients, unless `ddof` is not the forward's, as in Darknet."""
    dy = np.asarray(dy, np.float64).reshape(of.y.shape)
    dz = dy if of.activation_slope is None else np.where(of.off, 0.0, dy * of.activation_slope)
    sums, dots = total(dz, of.plane_axes), total(dz * of.normalized, of.plane_axes)
    dnormalized = dz * of.weight
    if of.training:
        divisor = of.count - (of.ddof if ddof is None else ddof)
        dnormalized -= total(of.weight * sums, of.reduced_axes) / of.count
        dnormalized -= of.normalized * (total(of.weight * dots, of.reduced_axes) / divisor)
    dweight, dbias = total(dots, of.parameter_axes), total(sums, of.parameter_axes)
    return ReferenceGradients(dnormalized * of.invstd, dweight, dbias, dz)


def activate(z: Floats, activation: str, negative_slope: float) -> tuple[Floats, Floats]:
    """The activation and its derivative."""
    if activation in PIECEWISE_LINEAR:
        return PIECEWISE_LINEAR[activation](z, negative_slope)
    if activation in CLAMPED or activation in SMOOTH:
        return (CLAMPED | SMOOTH)[activation](z)
    raise ValueError(
        f"activation must be one of {(*PIECEWISE_LINEAR, *SMOOTH, *CLAMPED)}, got {activation!r}"
    )


def is_off(z: Floats, activation: str | None, negative_slope: float) -> Any:
    """Leaky ReLU with a slope of 0 is ReLU."""
    if activation == "relu" or (activation == "leaky_relu" and negative_slope == 0):
        return z <= 0
    if activation == "relu6":
        return (z <= 0) | (z >= 6)
    return z <= -3 if activation == "hardswish" else False


def distance_to_a_kink(z: Floats, activation: str) -> Floats:
    distances: Floats = np.min([np.abs(z - kink) for kink in KINKS[activation]], axis=0)
    return distances


def _relu(z: Floats, _: float) -> tuple[Floats, Floats]:
    return np.where(z <= 0, 0.0, z), np.where(z <= 0, 0.0, 1.0)


def _leaky_relu(z: Floats, negative_slope: float) -> tuple[Floats, Floats]:
    slope = np.where(z <= 0, negative_slope, 1.0)
    return z * slope, slope


def _relu6(z: Floats) -> tuple[Floats, Floats]:
    return np.clip(z, 0, 6), np.where((z <= 0) | (z >= 6), 0.0, 1.0)


def _hardswish(z: Floats) -> tuple[Floats, Floats]:
    slope = np.select([z <= -3, z >= 3], [0.0, 1.0], z / 3 + 0.5)
    return z * (np.clip(z + 3, 0, 6) / 6), slope


def _gelu(z: Floats) -> tuple[Floats, Floats]:
    probability = np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2
    return z * probability, probability + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _silu(z: Floats) -> tuple[Floats, Floats]:
    sigmoid = _sigmoid(z)
    return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))


def _mish(z: Floats) -> tuple[Floats, Floats]:
    tanh = np.tanh(np.logaddexp(0, z))
    return z * tanh, tanh + z * (1 - tanh * tanh) * _sigmoid(z)


def _sigmoid(z: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -z))


PIECEWISE_LINEAR = {"relu": _relu, "leaky_relu": _leaky_relu}
SMOOTH = {"silu": _silu, "mish": _mish, "gelu": _gelu}
CLAMPED = {"relu6": _relu6, "hardswish": _hardswish}
KINKS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
AFTER_A_RESIDUAL = (None, *PIECEWISE_LINEAR)


def total(values: Floats, axes: tuple[int, ...]) -> Floats:
    """The sum over `axes`, which stay, with length 1."""
    # NumPy sums pairwise only along contiguous memory.
    sums: Floats = rows(values, axes).sum(axis=1)
    return sums.reshape(_summed_shape(values, axes))


def rows(values: Floats, axes: tuple[int, ...]) -> Floats:
    """The terms of each sum over `axes`, as one contiguous row."""
    gathered = np.ascontiguousarray(np.moveaxis(values, axes, range(-len(axes), 0)))
    return gathered.reshape(math.prod(_summed_shape(values, axes)), -1)


def _summed_shape(values: Floats, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else length for axis, length in enumerate(values.shape))


@dataclass(frozen=True)
class Depthwise:
    """A convolution of (N, C, H, W) values, with half a filter of zeros as the padding."""

    filters: Floats  # (1, C, K, K)
    stride: int
    x_shape: tuple[int, ...]

    @property
    def y_shape(self) -> tuple[int, ...]:
        return *self.x_shape[:2], *(-(-length // self.stride) for length in self.x_shape[2:])

    def of_sizes(self) -> "Depthwise":
        """The one whose filters are the absolute values of these."""
        return replace(self, filters=np.abs(self.filters))

    def of_ones(self) -> "Depthwise":
        return replace(self, filters=np.ones_like(self.filters))

    @np.errstate(all="ignore")
    def convolve(self, x: Any) -> Floats:
        y = np.zeros(self.y_shape)
        for tap, in_x, in_y in self._meetings():
            y[in_y] += self.filters[tap] * x[in_x]
        return y

    @np.errstate(all="ignore")
    def input_gradient(self, dy: Any) -> Floats:
        dx = np.zeros(self.x_shape)
        for tap, in_x, in_y in self._meetings():
            dx[in_x] += self.filters[tap] * dy[in_y]
        return dx

    @np.errstate(all="ignore")
    def filter_gradient(self, x: Floats, dy: Floats) -> Floats:
        dfilters = np.zeros(self.filters.shape)
        for tap, in_x, in_y in self._meetings():
            dfilters[tap] = (x[in_x] * dy[in_y]).sum((0, 2, 3), keepdims=True)
        return dfilters

    def _meetings(self) -> Iterator[tuple[Any, ...]]:
        """The indices of a tap, of the pixels of x that it takes, and of their places in y."""
        for rows, columns in product(self._along(2), self._along(3)):
            yield tuple((..., *pair) for pair in zip(rows, columns, strict=True))

    def _along(self, axis: int) -> Iterator[tuple[slice, slice, slice]]:
        size = self.filters.shape[axis]
        for tap in range(size):
            of_x = np.arange(self.y_shape[axis]) * self.stride + tap - size // 2
            (of_y,) = np.nonzero((of_x >= 0) & (of_x < self.x_shape[axis]))
            if len(of_y):
                first, last = of_y[0], of_y[-1]
                in_x = slice(of_x[first], of_x[last] + 1, self.stride)
                yield slice(tap, tap + 1), in_x, slice(first, last + 1)
