"""What rounding may cost an honest implementation, on this data: see docs/accuracy.md."""

from dataclasses import replace
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from .. import reference
from ..reference import Depthwise, Floats, Reference, rows, total
from .cases import Case
from .summation import STEPS, relative_error
from .tolerances import without_what_stops, y_scale

Losses = dict[str, Floats]  # by result; "normalized" is that of an x-hat of 1
# Of the activations with no slope to choose. Between kinks their second derivatives stay below 1,
# and at a kink their slopes jump by 1 at most.
STEEPEST = {"silu": 1.1, "mish": 1.1, "gelu": 1.13, "relu6": 1.0, "hardswish": 1.5}
RUNS = 64  # a row is cut into this many, to see how its mean moves along it


@np.errstate(all="ignore")
def losses(case: Case, exact: Reference, one_pass: bool) -> Losses:
    """Bounds on the errors of the mean and variance, carried through to each result."""
    roundoff = 2.0**-53 if case.x.dtype == np.float64 else 2.0**-24
    mean, below, above = _of_the_statistics(case, exact, roundoff, one_pass)
    # A sum of squares is never negative. A difference can be, and then nothing bounds invstd.
    least = 0.0 if one_pass else case.options.get("eps", 1e-5) * exact.invstd**2
    growth = 1 / np.sqrt(np.maximum(1 - below * exact.invstd**2, least))
    relative = np.maximum(growth - 1, 1 - 1 / np.sqrt(1 + above * exact.invstd**2))
    shift = mean * exact.invstd * growth
    normalized = shift + relative * np.abs(exact.normalized)
    z, follows = np.abs(exact.weight) * normalized, case.convolution
    y, slope = _through_the_activation(case, exact, z + _stored(case, exact.z) if follows else z)
    lost = {
        "y": y,
        "normalized": shift + relative,
        "mean": mean,
        "var": above,
        "invstd": relative * exact.invstd,
    }
    if exact.training and exact.running_mean is not None:
        lost |= _of_the_running_statistics(case, exact, roundoff, mean, above)
    stored: Floats | None = None
    if follows:
        of_the_convolution, stored = _of_a_convolution(case, exact, follows, y, roundoff)
        lost |= of_the_convolution
        case = replace(case, dy=follows.input_gradient(case.dy))
    if case.dy is not None:
        lost |= _of_the_gradients(case, exact, roundoff, (shift, relative, growth), slope, stored)
        if one_pass and exact.training:
            lost["dx"] += _of_a_clamp(case, exact, below >= exact.variance)
    return lost


def _of_a_convolution(
    case: Case, exact: Reference, follows: Depthwise, activation: Floats, roundoff: float
) -> tuple[Losses, Floats]:
    """Of a separate one, given a bound on the activation's error. Also what it adds to dz's."""
    sizes, dy = follows.of_sizes(), np.abs(np.asarray(case.dy, np.float64))
    terms = activation + _stored(case, exact.y) + STEPS * roundoff * np.abs(exact.y)
    lost = {"y": sizes.convolve(terms), "dfilters": follows.filter_gradient(terms, dy)}
    gradient = without_what_stops(sizes.input_gradient(dy), exact.off, exact)
    # It is stored at the activation's output, and again at its input.
    return lost, 2 * _stored(case, max(STEEPEST.values()) * gradient) + STEPS * roundoff * gradient


def _stored(case: Case, values: Floats) -> Floats:
    """What rounding to x's type takes from values that pass from one call to the next."""
    limits, size = ml_dtypes.finfo(case.x.dtype), np.abs(values)
    rounding = float(limits.eps) * (size + float(limits.smallest_normal))
    return np.where(size + rounding < float(limits.max), rounding, np.inf)


def _of_the_statistics(
    case: Case, exact: Reference, roundoff: float, one_pass: bool
) -> tuple[Floats, Floats, Floats]:
    """How far the mean may be off, and how far the variance may be too small and too large."""
    size, spread = np.abs(exact.mean), np.sqrt(exact.variance)
    if not exact.training:
        return STEPS * roundoff * size, np.zeros_like(size), np.zeros_like(size)

    def of_a_mean(terms: Floats, size: Floats) -> Floats:
        return relative_error(terms, exact.reduced_axes, exact.count * size, roundoff)

    x = np.asarray(case.x, np.float64).reshape(exact.y.shape)
    centred = x - exact.mean
    of_values, of_squares = of_a_mean(x, size + spread), of_a_mean(centred**2, exact.variance)
    mean = of_values * (size + spread)
    # Welford's and Chan's updates multiply the error of the mean so far by its distance from the
    # next values: a few roundings by the whole spread, and a long sum's by the mean's trend.
    few = STEPS * roundoff * (size + spread)
    below = 2 * np.minimum(few * spread + mean * _trend(centred, exact), mean * spread)
    if one_pass:
        of_squares = np.maximum(of_squares, of_a_mean(x**2, size**2 + exact.variance))
        below += 3 * np.maximum(of_values, of_squares) * size**2 + 2 * of_values * size * spread
    below += of_squares * exact.variance
    return mean, below, below + mean**2


def _trend(centred: Floats, exact: Reference) -> Floats:
    """The spread of the means of consecutive runs of values."""
    starts = np.linspace(0, exact.count, min(RUNS, exact.count), endpoint=False, dtype=int)
    sums = np.add.reduceat(rows(centred, exact.reduced_axes), starts, axis=1)
    means = sums / np.diff(starts, append=exact.count)
    trend: Floats = np.sqrt((means**2).mean(axis=1))
    return trend.reshape(exact.mean.shape)


def _of_the_running_statistics(
    case: Case, exact: Reference, roundoff: float, mean: Floats, variance: Floats
) -> Losses:
    momentum = case.options.get("momentum", 0.1)
    share = abs(reference.share_of_the_batch(momentum, case.num_batches_tracked))
    size, axes = np.abs(exact.mean), exact.parameter_axes
    samples = prod(size.shape[axis] for axis in axes)  # whose statistics instance norm averages
    of_the_average = roundoff * (samples - 1) / 2
    mean = share * (mean + of_the_average * size) + STEPS * roundoff * size
    variance = share * (variance + of_the_average * exact.variance)
    return {
        "running_mean": mean.mean(axes, keepdims=True),
        "running_var": variance.mean(axes, keepdims=True) * exact.count / max(exact.count - 1, 1),
    }


def _of_the_gradients(
    case: Case,
    exact: Reference,
    roundoff: float,
    of_normalized: tuple[Floats, Floats, Floats],
    slope: Floats,
    stored: Floats | None,
) -> Losses:
    (shift, relative, growth), plane = of_normalized, exact.plane_axes
    dy = without_what_stops(case.dy, exact.off, exact)
    gradients, dz = reference.backward(dy, exact, case.backward_ddof), np.abs(dy) * slope
    weight, magnitude = np.abs(exact.weight), np.abs(exact.normalized)
    normalized = shift + relative * magnitude
    terms, products = gradients.dz, gradients.dz * exact.normalized

    def size_of(terms: Floats, axes: tuple[int, ...]) -> Floats:
        size: Floats = np.abs(total(terms, axes)) + np.sqrt(total(terms**2, axes))
        return size

    def rounded(terms: Floats, axes: tuple[int, ...]) -> Floats:
        size = size_of(terms, axes)
        return relative_error(terms, axes, size, roundoff) * size

    # What the errors of x-hat and of the slope do to each plane's two sums.
    dot_size = size_of(products, plane)
    sums, dots = np.zeros_like(dot_size), relative * dot_size + shift * size_of(terms, plane)
    dx = relative * np.abs(gradients.dx)
    if stored is not None:
        dz = dz + stored
    if exact.activation_slope is not None or stored is not None:
        sums += total(dz, plane)
        dots += total(dz * (magnitude + normalized), plane)
        dx += weight * exact.invstd * growth * dz

    axes = exact.parameter_axes
    dbias = rounded(terms, axes) + total(sums, axes)
    dweight = rounded(products, axes) + total(dots, axes)
    if exact.training:
        axes = exact.reduced_axes
        if axes == exact.parameter_axes:  # then dx's two sums are those two, times the weight
            of_sum, of_dot = weight * dbias, weight * dweight
        else:
            of_sum = rounded(exact.weight * terms, axes) + total(weight * sums, axes)
            of_dot = rounded(exact.weight * products, axes) + total(weight * dots, axes)
        both = of_sum + magnitude * of_dot + normalized * (total(weight * dot_size, axes) + of_dot)
        dx += exact.invstd * growth * both / (exact.count - exact.ddof)
    return {"dx": dx, "dweight": dweight, "dbias": dbias, "dresidual": dz}


def _of_a_clamp(case: Case, exact: Reference, clamped: Any) -> Floats | float:
    """A variance that came out negative may be clamped at 0, where autodiff finds no slope."""
    if not clamped.any():
        return 0.0
    dz = exact.weight * reference.backward(case.dy, exact).dz
    dot = total(dz * exact.normalized, exact.reduced_axes) / (exact.count - exact.ddof)
    return np.where(clamped, np.abs(exact.invstd * exact.normalized * dot), 0.0)


def _through_the_activation(case: Case, exact: Reference, z: Floats) -> tuple[Floats, Floats]:
    """From a bound on the error of the activation's input, those on its value and its slope."""
    activation = case.options.get("activation")
    if activation is None:
        return z, np.zeros(())
    if activation in reference.SMOOTH:
        return STEEPEST[activation] * z, z
    # The terms of z may be rounded to x's type before its side of a kink is taken.
    width = z + float(ml_dtypes.finfo(case.x.dtype).eps) * y_scale(exact)
    clear = reference.distance_to_a_kink(exact.z, activation) > width
    if activation in reference.CLAMPED:
        return STEEPEST[activation] * z, np.where(clear, z, 1 + z)
    negative_slope = case.options.get("negative_slope", 0.1)
    below = float(reference.activate(np.array(-1.0), activation, negative_slope)[1])
    return max(abs(below), 1) * z, np.where(clear, 0.0, abs(1 - below))
