"""The finalizers of synchronised batch norm; `batch_norm` says what a finalizer is.

Each direction has two. One leaves this rank's total for the other ranks, and one runs on the total
of all ranks, whose count the host never learns.
"""

from typing import NamedTuple

import numpy as np

from ..dtypes import ABSENT
from .batch_norm import (
    backward_coefficients,
    saved_statistics,
    train,
    write,
    write_parameter_gradients,
)
from .intrinsics import acc_t, load_record, store_record
from .moments import no_coefficients
from .structs import (
    Address,
    BackwardParams,
    Coefficients,
    Moments,
    Parameter,
    Running,
    Sums,
    TrainParams,
)


class SyncTrainParams(NamedTuple):
    training: TrainParams  # its divisors are not read
    counts: Address  # where each channel's count is left for the backward


class SyncBackwardParams(NamedTuple):
    gradients: BackwardParams  # its divisors are not read
    counts: Address
    outgoing: Parameter


def share_moments(channel: int, total: Moments, params: Parameter) -> Coefficients:
    """`params` is one part of a `Partials`, whose type need not be that of the arithmetic."""
    write(params, 4 * channel, total.size)
    write(params, 4 * channel + 1, total.mean)
    write(params, 4 * channel + 2, total.mean_low)
    write(params, 4 * channel + 3, total.m2)
    return no_coefficients()


def train_jointly(channel: int, total: Moments, params: SyncTrainParams) -> Coefficients:
    store_record(params.counts, channel, total.size)
    count = np.float64(total.size)
    weight, bias, saved, running, _, eps = params.training
    mean, variance, _, momentum, counter, tally = running
    # Fewer than two values have no variance to track, and to raise would take a host read.
    mean = Parameter(mean.address, mean.code if count > 1 else ABSENT)
    variance = Parameter(variance.address, variance.code if count > 1 else ABSENT)
    joint = Running(mean, variance, 1 / max(count - 1, 1.0), momentum, counter, tally)
    floor = eps if count else 1.0  # with no values and no eps, dweight would be 0 times NaN
    return train(
        channel, total, TrainParams(weight, bias, saved, joint, 1 / max(count, 1.0), floor)
    )


def share_sums(channel: int, total: Sums, params: SyncBackwardParams) -> Coefficients:
    """The parameters' gradients are this rank's share alone, as any other layer's are."""
    statistics = saved_statistics(channel, params.gradients.saved)
    write_parameter_gradients(channel, total, statistics, params.gradients)
    write(params.outgoing, 2 * channel, total.dy)
    write(params.outgoing, 2 * channel + 1, total.dy_deviation)
    return no_coefficients()


def differentiate_jointly(channel: int, total: Sums, params: SyncBackwardParams) -> Coefficients:
    dweight, dbias, saved, _, _, _ = params.gradients
    inv_count = 1 / np.float64(load_record(params.counts, channel, acc_t(0)))
    joint = BackwardParams(dweight, dbias, saved, inv_count, inv_count, 0)
    return backward_coefficients(total, saved_statistics(channel, saved), joint)
