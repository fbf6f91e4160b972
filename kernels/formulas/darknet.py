"""The per-channel part of Darknet's step kernels; `channels` says what a step is.

A step costs two compiled variants, so kernels whose formulas differ by a factor share one. They
work in float64, which is cheap once for each channel and keeps powers of the variance in range.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import ABSENT
from .batch_norm import read, read_exactly, write
from .intrinsics import inverse_root, real, store_record
from .moments import no_coefficients
from .structs import Address, Coefficients, Moments, Parameter, Real, Sums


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


def scaled_mean(channel: int, total: Moments, job: Reduction) -> Coefficients:
    """factor * invstd * the tensor's mean. Plain sums come from here too: it reads one tensor."""
    mean = np.float64(total.mean) + total.mean_low
    deliver(channel, mean * invstd_of(job.spread, channel), job)
    return no_coefficients()


def scaled_products(channel: int, total: Sums, job: Reduction) -> Coefficients:
    """factor * invstd**3 * the sum of delta * (x - mean)."""
    _, mean_low = two_part_mean(job.mean, channel)
    products, invstd = np.float64(total.dy_deviation), invstd_of(job.spread, channel)
    if mean_low:
        products -= np.float64(mean_low) * total.dy
    deliver(channel, products * invstd * invstd * invstd, job)
    return no_coefficients()


def variance_about(channel: int, total: Moments, job: Variance) -> Coefficients:
    """The given mean need not be the tensor's own."""
    gap = (np.float64(total.mean) - read_exactly(job.mean, channel)) + total.mean_low
    # An overflow to infinity here would turn into a finite and wrong 0 in `normalize`.
    m2 = np.float64(total.m2 if math.isfinite(total.m2) else math.nan)
    write(job.result, channel, (m2 + gap * gap * job.values) / job.divisor)
    return no_coefficients()


def rounded_mean(channel: int, job: Centres) -> Coefficients:
    """The gradient-sums pass takes its means in the type of the arithmetic."""
    store_record(job.address, channel, read(job.mean, channel, real(0)))
    return no_coefficients()


def affine_map(channel: int, job: Affine) -> Coefficients:
    """(x - mean) * invstd * scale + bias. What is absent changes no bit of x."""
    mean, mean_low = two_part_mean(job.mean, channel)
    scale = real(invstd_of(job.spread, channel)) * read(job.scales, channel, real(1))
    shift = read(job.biases, channel, real(-0.0))  # adding +0 would flip a -0
    return Coefficients(mean, scale, shift - mean_low * scale if mean_low else shift, real(0))


def delta_map(channel: int, job: Delta) -> Coefficients:
    """The input-gradient pass scales last, so the other two terms are divided by that scale."""
    mean, mean_low = two_part_mean(job.mean, channel)
    invstd = invstd_of(job.spread, channel)
    per_term = -1 / (job.values * invstd)
    slope = 2 * read_exactly(job.variance_delta, channel) * per_term
    shift = read_exactly(job.mean_delta, channel) * per_term - mean_low * slope
    return Coefficients(mean, real(invstd), real(shift), real(slope))


def deliver(channel: int, value: Any, job: Reduction) -> None:
    write(job.result, channel, read_exactly(job.addend, channel) + job.factor * value)


def invstd_of(spread: Spread, channel: int) -> Any:
    if spread.variance.code == ABSENT:
        return np.float64(1)
    return inverse_root(read_exactly(spread.variance, channel) + spread.eps)


def two_part_mean(mean: Parameter, channel: int) -> tuple[Real, Real]:
    """A float64 mean of float32 data keeps its low bits."""
    exact = read_exactly(mean, channel)
    rounded = real(exact)
    return rounded, real(exact - rounded) if math.isfinite(rounded) else real(0)
