"""The finalizers of Darknet's ten functions; `batch_norm` says what a finalizer is.

Each costs two compiled variants, so functions whose formulas differ by a factor share one. They
work in float64, which is cheap once for each channel and keeps powers of the variance in range.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import ABSENT
from .batch_norm import read, read_exactly, write
from .intrinsics import acc_t, rsqrt, store_record
from .moments import no_coefficients
from .structs import Acc, Address, Coefficients, Moments, Parameter, Sums


class Spread(NamedTuple):
    """Stands for 1 / sqrt(variance + eps), or for 1 if the variance is absent."""

    variance: Parameter
    eps: float


class Reduction(NamedTuple):
    result: Parameter
    addend: Parameter  # the result itself, to accumulate
    factor: float
    mean: Parameter
    spread: Spread


class Variance(NamedTuple):
    result: Parameter
    mean: Parameter
    values: float
    divisor: float


class Centres(NamedTuple):
    address: Address
    mean: Parameter


class Affine(NamedTuple):
    mean: Parameter
    spread: Spread
    scales: Parameter
    biases: Parameter


class Delta(NamedTuple):
    mean: Parameter
    spread: Spread
    mean_delta: Parameter
    variance_delta: Parameter
    values: float


def scaled_mean(channel: int, total: Moments, params: Reduction) -> Coefficients:
    """factor * invstd * the tensor's mean. Plain sums come from here too: it reads one tensor."""
    mean = np.float64(total.mean) + total.mean_low
    deliver(channel, mean * invstd_of(params.spread, channel), params)
    return no_coefficients()


def scaled_products(channel: int, total: Sums, params: Reduction) -> Coefficients:
    """factor * invstd**3 * the sum of delta * (x - mean)."""
    _, mean_low = two_part_mean(params.mean, channel)
    products, invstd = np.float64(total.dy_deviation), invstd_of(params.spread, channel)
    if mean_low:
        products -= np.float64(mean_low) * total.dy
    deliver(channel, products * invstd * invstd * invstd, params)
    return no_coefficients()


def variance_about(channel: int, total: Moments, params: Variance) -> Coefficients:
    """The given mean need not be the tensor's own."""
    gap = (np.float64(total.mean) - read_exactly(params.mean, channel)) + total.mean_low
    # An overflow to infinity here would turn into a finite and wrong 0 in `normalize`.
    m2 = np.float64(total.m2 if math.isfinite(total.m2) else math.nan)
    write(params.result, channel, (m2 + gap * gap * params.values) / params.divisor)
    return no_coefficients()


def rounded_mean(channel: int, params: Centres) -> Coefficients:
    """The gradient-sums pass takes its means in the type of the arithmetic."""
    store_record(params.address, channel, read(params.mean, channel, acc_t(0)))
    return no_coefficients()


def affine_map(channel: int, params: Affine) -> Coefficients:
    """(x - mean) * invstd * scale + bias. What is absent changes no bit of x."""
    mean, mean_low = two_part_mean(params.mean, channel)
    scale = acc_t(invstd_of(params.spread, channel)) * read(params.scales, channel, acc_t(1))
    shift = read(params.biases, channel, acc_t(-0.0))  # adding +0 would flip a -0
    return Coefficients(mean, scale, shift - mean_low * scale if mean_low else shift, acc_t(0))


def delta_map(channel: int, params: Delta) -> Coefficients:
    """The input-gradient pass scales last, so the other two terms are divided by that scale."""
    mean, mean_low = two_part_mean(params.mean, channel)
    invstd = invstd_of(params.spread, channel)
    per_term = -1 / (params.values * invstd)
    slope = 2 * read_exactly(params.variance_delta, channel) * per_term
    shift = read_exactly(params.mean_delta, channel) * per_term - mean_low * slope
    return Coefficients(mean, acc_t(invstd), acc_t(shift), acc_t(slope))


def deliver(channel: int, value: Any, params: Reduction) -> None:
    write(params.result, channel, read_exactly(params.addend, channel) + params.factor * value)


def invstd_of(spread: Spread, channel: int) -> Any:
    if spread.variance.code == ABSENT:
        return np.float64(1)
    return rsqrt(read_exactly(spread.variance, channel) + spread.eps)


def two_part_mean(mean: Parameter, channel: int) -> tuple[Acc, Acc]:
    """A float64 mean of float32 data keeps its low bits."""
    exact = read_exactly(mean, channel)
    rounded = acc_t(exact)
    return rounded, acc_t(exact - rounded) if math.isfinite(rounded) else acc_t(0)
