"""Batch norm in plain float64 NumPy. It shares no code with any back end, and is their judge."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Reference:
    """One forward. Per-channel arrays keep x's rank, with length 1 on the reduced axes."""

    y: Floats
    z: Floats  # the activation's input
    activation_slope: Floats | None  # dy / dz, if there is an activation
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
    momentum: float = 0.1,
    eps: float = 1e-5,
    channel_axis: int | tuple[int, ...] = 1,
    ddof: int = 0,
    running_ddof: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.1,
    residual: Any = None,
) -> Reference:
    """Takes `batch_norm`'s arguments as NumPy arrays, and changes none of them."""
    x = np.asarray(x, np.float64)
    kept = {int(axis) % x.ndim for axis in np.atleast_1d(channel_axis)}
    axes = tuple(axis for axis in range(x.ndim) if axis not in kept)
    shape = tuple(length if axis in kept else 1 for axis, length in enumerate(x.shape))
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
            running_mean = (1 - momentum) * running_mean + momentum * mean
            running_var = (1 - momentum) * running_var + momentum * squares / (count - running_ddof)
    else:
        mean, variance = running_mean, running_var
        centred = x - mean

    invstd = 1 / np.sqrt(variance + eps)
    normalized = centred * invstd
    z = weight * normalized + bias
    if residual is not None:
        residual = np.asarray(residual, np.float64)
        z += residual
    y, activation_slope = (
        (z, None) if activation is None else activate(z, activation, negative_slope)
    )
    return Reference(
        y=y,
        z=z,
        activation_slope=activation_slope,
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
    )


@np.errstate(all="ignore")
def backward(dy: Any, of: Reference) -> ReferenceGradients:
    dy = np.asarray(dy, np.float64)
    dz = dy = dy if of.activation_slope is None else dy * of.activation_slope
    dbias = total(dy, of.reduced_axes)
    dweight = total(dy * of.normalized, of.reduced_axes)
    if of.training:
        dy = dy - dbias / of.count - of.normalized * (dweight / (of.count - of.ddof))
    return ReferenceGradients(dy * (of.weight * of.invstd), dweight, dbias, dz)


def activate(z: Floats, activation: str, negative_slope: float) -> tuple[Floats, Floats]:
    """The activation and its derivative."""
    if activation in PIECEWISE_LINEAR:
        return PIECEWISE_LINEAR[activation](z, negative_slope)
    if activation in CLAMPED or activation in SMOOTH:
        return (CLAMPED | SMOOTH)[activation](z)
    raise ValueError(
        f"activation must be one of {(*PIECEWISE_LINEAR, *SMOOTH, *CLAMPED)}, got {activation!r}"
    )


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
    """The sum over `axes`, which stay, with length 1.

    NumPy sums pairwise only along contiguous memory, so each channel is gathered first.
    """
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(values.shape))
    gathered = np.ascontiguousarray(np.moveaxis(values, axes, range(-len(axes), 0)))
    sums: Floats = gathered.reshape(int(np.prod(shape)), -1).sum(axis=1)
    return sums.reshape(shape)
