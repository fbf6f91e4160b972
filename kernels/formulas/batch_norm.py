"""The work between a reducing pass and an elementwise one, done once per channel.

A step is `step(channel, total, job)`, where `total` is the channel's Moments or Sums, or
`step(channel, job)` if it needs no reduction. It returns the channel's Coefficients. The GPU and
the CPU both run these.
"""

import math
from typing import Any

import numpy as np

from ..dtypes import ABSENT, FLOATS, INT64
from .activations import IDENTITY
from .intrinsics import (
    RECOMPUTES,
    inverse_root,
    load_record,
    load_scalar,
    real,
    store_record,
    store_scalar,
)
from .moments import inverse_deviation, no_coefficients
from .structs import (
    BIAS,
    INVSTD,
    M2,
    MEAN,
    MEAN_LOW,
    WEIGHT,
    Coefficients,
    Fusion,
    Gradients,
    Inference,
    Moments,
    Parameter,
    Real,
    Running,
    Saved,
    Sums,
    Table,
    Training,
)

# A new dtype stops the import here, because `read` and `write` each need a branch for it.
F16, BF16, F32, F64 = (dtype.code for dtype in FLOATS.values())
I64 = INT64.code


def train(channel: int, total: Moments, job: Training) -> Coefficients:
    weight, bias = affine_parameters(channel, job)
    statistics = batch_statistics(total, weight, bias, job)
    track(channel, total, job.running)
    save_batch(channel, job.saved, statistics, total)
    return forward_coefficients(statistics)


def infer(channel: int, job: Inference) -> Coefficients:
    weight, bias = affine_parameters(channel, job)
    exact_mean, variance = read_exactly(job.mean, channel), read_exactly(job.variance, channel)
    mean = real(exact_mean)
    mean_low = real(exact_mean - mean) if math.isfinite(mean) else real(0)
    statistics = Saved(mean, mean_low, real(inverse_root(variance + job.eps)), weight, bias)
    save(channel, job.saved, statistics)
    return forward_coefficients(statistics)


def differentiate(channel: int, total: Sums, job: Gradients) -> Coefficients:
    statistics = saved_statistics(channel, job.saved)
    write_parameter_gradients(channel, total, statistics, job)
    return backward_coefficients(total, statistics, job)


def differentiate_frozen(channel: int, job: Table) -> Coefficients:
    """With fixed statistics, dx is dy scaled."""
    scale = saved_value(job, WEIGHT, channel) * saved_value(job, INVSTD, channel)
    return Coefficients(real(0), scale, real(0), real(0))


def differentiate_frozen_fused(channel: int, job: Table) -> Coefficients:
    """The same for the input gradient pass, which can undo an activation."""
    forward = forward_coefficients(saved_statistics(channel, job))
    return Coefficients(forward.centre, forward.scale, real(0), real(0))


def count_batch(channel: int, job: int) -> Coefficients:
    """`job` is the address of the counter."""
    store_scalar(job, 0, I64, load_scalar(job, 0, I64) + 1)
    return no_coefficients()


# The steps' parts, which the one-launch kernels call in an order of their own.


def affine_parameters(channel: int, job: Training | Inference) -> tuple[Real, Real]:
    return read(job.weight, channel, real(1)), read(job.bias, channel, real(0))


def batch_statistics(moments: Moments, weight: Real, bias: Real, job: Training) -> Saved:
    invstd = inverse_deviation(moments.m2 * real(job.per_m2) + real(job.eps))
    return Saved(moments.mean, moments.mean_low, invstd, weight, bias)


def forward_coefficients(statistics: Saved) -> Coefficients:
    # No value of x is nearer to the true mean than `mean` is, so the low part is never more than
    # a deviation, and folding it into the shift costs no accuracy.
    mean, mean_low, invstd, weight, bias = statistics
    scale = weight * invstd
    return Coefficients(mean, scale, bias - mean_low * scale if mean_low else bias, real(0))


def backward_coefficients(sums: Sums, statistics: Saved, job: Gradients) -> Coefficients:
    mean, mean_low, invstd, weight, _ = statistics
    slope = weight_gradient(sums, statistics) * real(job.per_m2) * invstd
    shift = sums.dy * real(job.per_value) - mean_low * slope
    return Coefficients(mean, weight * invstd, shift, slope)


def recompute(channel: int, means: int, fusion: Fusion) -> Coefficients:
    """The forward's coefficients, as far as the gradient sums need them."""
    centre, scale, shift = load_record(means, channel, real(0)), real(0), real(0)
    if RECOMPUTES and fusion.kind != IDENTITY:
        _, scale, shift, _ = forward_coefficients(saved_statistics(channel, fusion.saved))
    return Coefficients(centre, scale, shift, real(0))


def forward_beside(backward: Coefficients, channel: int, fusion: Fusion) -> Coefficients:
    """The forward's coefficients, in the registers of the backward's where they are the same."""
    shift = real(0)
    if RECOMPUTES and fusion.kind != IDENTITY:
        shift = forward_coefficients(saved_statistics(channel, fusion.saved)).shift
    return Coefficients(backward.centre, backward.scale, shift, real(0))


def weight_gradient(sums: Sums, statistics: Saved) -> Real:
    return (sums.dy_deviation - statistics.mean_low * sums.dy) * statistics.invstd


def write_parameter_gradients(channel: int, sums: Sums, statistics: Saved, job: Gradients) -> None:
    write(job.dweight, channel, weight_gradient(sums, statistics))
    write(job.dbias, channel, sums.dy)


def track(channel: int, moments: Moments, running: Running) -> None:
    """Blend the batch statistics into the running ones."""
    if running.tally and channel == 0:
        count_batch(channel, running.tally)
    if running.mean.code == ABSENT:
        return
    momentum = running.momentum
    if running.counter:
        momentum = 1 / (load_scalar(running.counter, 0, I64) + 1)
    mean = np.float64(moments.mean) + moments.mean_low
    variance = np.float64(moments.m2) * running.per_m2
    old_mean = read_exactly(running.mean, channel)
    old_variance = read_exactly(running.variance, channel)
    write(running.mean, channel, (1 - momentum) * old_mean + momentum * mean)
    write(running.variance, channel, (1 - momentum) * old_variance + momentum * variance)


def save(channel: int, saved: Table, statistics: Saved) -> None:
    store_record(saved.address + MEAN * saved.pitch, channel, statistics.mean)
    store_record(saved.address + MEAN_LOW * saved.pitch, channel, statistics.mean_low)
    store_record(saved.address + INVSTD * saved.pitch, channel, statistics.invstd)
    store_record(saved.address + WEIGHT * saved.pitch, channel, statistics.weight)
    store_record(saved.address + BIAS * saved.pitch, channel, statistics.bias)


def save_batch(channel: int, saved: Table, statistics: Saved, moments: Moments) -> None:
    save(channel, saved, statistics)
    store_record(saved.address + M2 * saved.pitch, channel, moments.m2)


def saved_value(saved: Table, row: int, channel: int) -> Real:
    return load_record(saved.address + row * saved.pitch, channel, real(0))


def saved_statistics(channel: int, saved: Table) -> Saved:
    return Saved(
        saved_value(saved, MEAN, channel),
        saved_value(saved, MEAN_LOW, channel),
        saved_value(saved, INVSTD, channel),
        saved_value(saved, WEIGHT, channel),
        saved_value(saved, BIAS, channel),
    )


def saved_moments(channel: int, saved: Table) -> Moments:
    """What `save_batch` was given, less the size."""
    mean, mean_low, _, _, _ = saved_statistics(channel, saved)
    return Moments(real(0), mean, mean_low, saved_value(saved, M2, channel))


def read(parameter: Parameter, channel: int, default: Real) -> Real:
    if parameter.code == F32:
        return real(load_scalar(parameter.address, channel, F32))
    if parameter.code == F16:
        return real(load_scalar(parameter.address, channel, F16))
    if parameter.code == BF16:
        return real(load_scalar(parameter.address, channel, BF16))
    if parameter.code == F64:
        return real(load_scalar(parameter.address, channel, F64))
    return default


def read_exactly(parameter: Parameter, channel: int) -> Any:
    if parameter.code == F64:
        return load_scalar(parameter.address, channel, F64)
    return np.float64(read(parameter, channel, real(0)))


def write(parameter: Parameter, channel: int, value: Any) -> None:
    if parameter.code == F32:
        store_scalar(parameter.address, channel, F32, value)
    elif parameter.code == F16:
        store_scalar(parameter.address, channel, F16, value)
    elif parameter.code == BF16:
        store_scalar(parameter.address, channel, BF16, value)
    elif parameter.code == F64:
        store_scalar(parameter.address, channel, F64, value)
