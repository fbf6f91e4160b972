"""Batch norm's finalizers: the work between a reducing pass and an elementwise one.

A finalizer runs once for each channel, on the GPU or the CPU. It is `finalizer(channel, total,
params)`, where `total` is the channel's Moments or Sums, or `finalizer(channel, params)` if it
needs no reduction. It returns the channel's Coefficients.
"""

import math
from typing import Any

import numpy as np

from ..dtypes import FLOATS, INT64
from .activations import IDENTITY
from .intrinsics import (
    GROUPED,
    RECOMPUTES,
    acc_t,
    load_record,
    load_scalar,
    rsqrt,
    store_record,
    store_scalar,
)
from .moments import inverse_std, no_coefficients
from .structs import (
    BIAS,
    INVSTD,
    M2,
    MEAN,
    MEAN_LOW,
    WEIGHT,
    Acc,
    Address,
    BackwardParams,
    ChannelStats,
    Coefficients,
    Fusion,
    InferParams,
    Moments,
    OldRunning,
    Parameter,
    Running,
    StatsPtr,
    Sums,
    TrainParams,
)

# A new dtype stops the import here, because `read` and `write` each need a branch for it.
F16, BF16, F32, F64 = (dtype.code for dtype in FLOATS.values())
I64 = INT64.code


def train(channel: int, total: Moments, params: TrainParams) -> Coefficients:
    weight, bias = affine_parameters(channel, params)
    statistics = batch_statistics(total, weight, bias, params)
    update_running(channel, total, params.running)
    save_batch(channel, params.saved, statistics, total)
    return forward_coefficients(statistics)


def infer(channel: int, params: InferParams) -> Coefficients:
    weight, bias = affine_parameters(channel, params)
    exact_mean, variance = (
        read_exactly(params.mean, channel),
        read_exactly(params.variance, channel),
    )
    mean = acc_t(exact_mean)
    mean_low = acc_t(exact_mean - mean) if math.isfinite(mean) else acc_t(0)
    statistics = ChannelStats(mean, mean_low, acc_t(rsqrt(variance + params.eps)), weight, bias)
    save(channel, params.saved, statistics)
    return forward_coefficients(statistics)


def differentiate(channel: int, total: Sums, params: BackwardParams) -> Coefficients:
    statistics = saved_statistics(channel, params.saved)
    write_parameter_gradients(channel, total, statistics, params)
    return backward_coefficients(total, statistics, params)


def differentiate_frozen(channel: int, params: StatsPtr) -> Coefficients:
    """With fixed statistics, dx is dy scaled."""
    scale = saved_value(params, WEIGHT, channel) * saved_value(params, INVSTD, channel)
    return Coefficients(acc_t(0), scale, acc_t(0), acc_t(0))


def differentiate_frozen_fused(channel: int, params: StatsPtr) -> Coefficients:
    """The same for the input gradient pass, which also applies the activation's derivative."""
    forward = forward_coefficients(saved_statistics(channel, params))
    return Coefficients(forward.centre, forward.scale, acc_t(0), acc_t(0))


def count_batch(channel: int, params: int) -> Coefficients:
    """`params` is the address of the counter."""
    store_scalar(params, 0, I64, load_scalar(params, 0, I64) + 1)
    return no_coefficients()


# The finalizers' parts, which the persistent kernels call in an order of their own.


def affine_parameters(channel: int, params: TrainParams | InferParams) -> tuple[Acc, Acc]:
    return read(params.weight, channel, acc_t(1)), read(params.bias, channel, acc_t(0))


def batch_statistics(moments: Moments, weight: Acc, bias: Acc, params: TrainParams) -> ChannelStats:
    invstd = inverse_std(moments.m2 * acc_t(params.inv_dof) + acc_t(params.eps))
    return ChannelStats(moments.mean, moments.mean_low, invstd, weight, bias)


def forward_coefficients(statistics: ChannelStats) -> Coefficients:
    # No value of x is nearer to the true mean than `mean` is, so the low part is never more than
    # a deviation, and folding it into the shift costs no accuracy.
    mean, mean_low, invstd, weight, bias = statistics
    scale = weight * invstd
    return Coefficients(mean, scale, bias - mean_low * scale if mean_low else bias, acc_t(0))


def backward_coefficients(
    sums: Sums, statistics: ChannelStats, params: BackwardParams
) -> Coefficients:
    """For `moments.input_gradient`. With dz the gradient at the activation's input:

    dbias   = sum(dz)
    dweight = sum(dz * (x - mean)) * invstd
    dx      = (dz - dbias / count - (x - mean) * invstd * dweight / (count - ddof))
              * weight * invstd
    """
    mean, mean_low, invstd, weight, _ = statistics
    slope = weight_gradient(sums, statistics) * acc_t(params.inv_dof) * invstd
    shift = sums.dy * acc_t(params.inv_count) - mean_low * slope
    return Coefficients(mean, weight * invstd, shift, slope)


def recompute_forward(channel: int, means: Address, fusion: Fusion) -> Coefficients:
    """The forward's coefficients, as far as the gradient sums need them."""
    centre, scale, shift = load_record(means, channel, acc_t(0)), acc_t(0), acc_t(0)
    if RECOMPUTES and fusion.kind != IDENTITY:
        _, scale, shift, _ = forward_coefficients(saved_statistics(channel, fusion.saved))
    return Coefficients(centre, scale, shift, acc_t(0))


def forward_from_backward(backward: Coefficients, channel: int, fusion: Fusion) -> Coefficients:
    """The forward's coefficients, in the registers of the backward's where they are the same."""
    scale, shift = backward.scale, acc_t(0)
    if GROUPED or (RECOMPUTES and fusion.kind != IDENTITY):
        _, scale, shift, _ = forward_coefficients(saved_statistics(channel, fusion.saved))
    return Coefficients(backward.centre, scale if GROUPED else backward.scale, shift, acc_t(0))


def weight_gradient(sums: Sums, statistics: ChannelStats) -> Acc:
    return (sums.dy_deviation - statistics.mean_low * sums.dy) * statistics.invstd


def write_parameter_gradients(
    channel: int, sums: Sums, statistics: ChannelStats, params: BackwardParams
) -> None:
    write(params.dweight, channel, weight_gradient(sums, statistics))
    write(params.dbias, channel, sums.dy)


def update_running(channel: int, moments: Moments, running: Running) -> None:
    finish_running(channel, moments, running, start_running(channel, running))


def start_running(channel: int, running: Running) -> OldRunning:
    """The half of the update that loads, and needs nothing of the batch."""
    if running.tally and channel == 0:
        count_batch(channel, running.tally)
    momentum = running.momentum
    if running.counter:
        momentum = 1 / (load_scalar(running.counter, 0, I64) + 1)
    return OldRunning(
        momentum, read_exactly(running.mean, channel), read_exactly(running.variance, channel)
    )


def finish_running(channel: int, moments: Moments, running: Running, old: OldRunning) -> None:
    """Blend the batch statistics into the running ones."""
    mean = np.float64(moments.mean) + moments.mean_low
    variance = np.float64(moments.m2) * running.inv_dof
    write(running.mean, channel, (1 - old.momentum) * old.mean + old.momentum * mean)
    write(running.variance, channel, (1 - old.momentum) * old.variance + old.momentum * variance)


def save(channel: int, saved: StatsPtr, statistics: ChannelStats) -> None:
    save_statistics(channel, saved, statistics)
    save_parameters(channel, saved, statistics)


def save_batch(channel: int, saved: StatsPtr, statistics: ChannelStats, moments: Moments) -> None:
    save_moments(channel, saved, statistics, moments)
    save_parameters(channel, saved, statistics)


def save_moments(group: int, saved: StatsPtr, statistics: ChannelStats, moments: Moments) -> None:
    save_statistics(group, saved, statistics)
    store_record(saved.address + M2 * saved.pitch, group, moments.m2)


def save_statistics(group: int, saved: StatsPtr, statistics: ChannelStats) -> None:
    store_record(saved.address + MEAN * saved.pitch, group, statistics.mean)
    store_record(saved.address + MEAN_LOW * saved.pitch, group, statistics.mean_low)
    store_record(saved.address + INVSTD * saved.pitch, group, statistics.invstd)


def save_parameters(channel: int, saved: StatsPtr, statistics: ChannelStats) -> None:
    store_record(saved.address + WEIGHT * saved.pitch, channel, statistics.weight)
    store_record(saved.address + BIAS * saved.pitch, channel, statistics.bias)


def saved_value(saved: StatsPtr, row: int, channel: int) -> Acc:
    return load_record(saved.address + row * saved.pitch, channel, acc_t(0))


def saved_statistics(channel: int, saved: StatsPtr) -> ChannelStats:
    return saved_instance(channel, channel, saved)


def saved_instance(group: int, channel: int, saved: StatsPtr) -> ChannelStats:
    return ChannelStats(
        saved_value(saved, MEAN, group),
        saved_value(saved, MEAN_LOW, group),
        saved_value(saved, INVSTD, group),
        saved_value(saved, WEIGHT, channel),
        saved_value(saved, BIAS, channel),
    )


def saved_moments(group: int, saved: StatsPtr) -> Moments:
    """What `save_moments` was given, less the size."""
    mean, mean_low = saved_value(saved, MEAN, group), saved_value(saved, MEAN_LOW, group)
    return Moments(acc_t(0), mean, mean_low, saved_value(saved, M2, group))


def read(parameter: Parameter, channel: int, default: Acc) -> Acc:
    if parameter.code == F32:
        return acc_t(load_scalar(parameter.address, channel, F32))
    if parameter.code == F16:
        return acc_t(load_scalar(parameter.address, channel, F16))
    if parameter.code == BF16:
        return acc_t(load_scalar(parameter.address, channel, BF16))
    if parameter.code == F64:
        return acc_t(load_scalar(parameter.address, channel, F64))
    return default


def read_exactly(parameter: Parameter, channel: int) -> Any:
    if parameter.code == F64:
        return load_scalar(parameter.address, channel, F64)
    return np.float64(read(parameter, channel, acc_t(0)))


def write(parameter: Parameter, channel: int, value: Any) -> None:
    if parameter.code == F32:
        store_scalar(parameter.address, channel, F32, value)
    elif parameter.code == F16:
        store_scalar(parameter.address, channel, F16, value)
    elif parameter.code == BF16:
        store_scalar(parameter.address, channel, BF16, value)
    elif parameter.code == F64:
        store_scalar(parameter.address, channel, F64, value)
