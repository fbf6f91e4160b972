"""The arithmetic of batch norm, written once for the GPU, the CPU and the simulator."""

import math

from .intrinsics import FUSED, SMALLEST_NORMAL, inverse_root, quotient, real
from .structs import Coefficients, Moments, Real, Sums


def no_moments() -> Moments:
    return Moments(real(0), real(0), real(0), real(0))


def no_sums() -> Sums:
    return Sums(real(0), real(0))


def no_coefficients() -> Coefficients:
    return Coefficients(real(0), real(0), real(0), real(0))


def two_part_sum(large: Real, small: Real) -> tuple[Real, Real]:
    """The rounded sum, and what the rounding lost."""
    total = large + small
    return total, small - (total - large)


def moments_about(pivot: Real, size: Real, total: Real, squares: Real) -> Moments:
    """From the sums of (x - pivot) and of its square, over one or more values.

    The subtraction below cancels, unless the pivot is near the mean or the values are few.
    """
    offset = quotient(total, size)
    mean, mean_low = two_part_sum(pivot, offset)
    return Moments(size, mean, mean_low, squares - total * offset)


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of values together. Either set may be empty."""
    size = a.size + b.size
    gap = (b.mean - a.mean) + (b.mean_low - a.mean_low)
    move = gap * quotient(b.size, size)
    mean, mean_low = two_part_sum(a.mean, a.mean_low + move)
    merged = Moments(size, mean, mean_low, a.m2 + b.m2 + gap * move * a.size)
    return merged if a.size else b  # a select: an early return would be a branch


def add_sums(a: Sums, b: Sums) -> Sums:
    return Sums(a.dy + b.dy, a.dy_deviation + b.dy_deviation)


def sums_of(x: Real, dy: Real, mean: Real) -> Sums:
    return Sums(dy, dy * (x - mean))


def inverse_deviation(variance: Real) -> Real:
    """1 / sqrt(variance), or NaN where overflow or underflow would make it finite and wrong."""
    if SMALLEST_NORMAL <= variance < real(math.inf):
        return inverse_root(variance)
    return real(math.nan)


def normalized(x: Real, channel: Coefficients) -> Real:
    """Subtracting before scaling keeps every bit of a small spread under a large offset."""
    return (x - channel.centre) * channel.scale + channel.shift


def input_gradient(x: Real, dy: Real, channel: Coefficients) -> Real:
    through_variance = (x - channel.centre) * channel.slope
    if FUSED and not channel.slope:  # frozen statistics: a NaN in x must stay out of dx
        through_variance = real(0)
    return (dy - channel.shift - through_variance) * channel.scale
