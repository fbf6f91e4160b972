"""The per-channel part of synchronised batch norm; `channels` says what a step is.

Each way has two. One leaves this rank's total for the other ranks, and one runs on the total of
all ranks, whose count the host never learns.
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
from .intrinsics import load_record, real, store_record
from .moments import no_coefficients
from .structs import Address, Coefficients, Gradients, Moments, Parameter, Running, Sums, Training


class JointTraining(NamedTuple):
    training: Training  # its divisors are not read
    counts: Address  # where each channel's count is left for the backward


class JointGradients(NamedTuple):
    gradients: Gradients  # its divisors are not read
    counts: Address
    outgoing: Parameter


def share_moments(channel: int, total: Moments, job: Parameter) -> Coefficients:
    """`job` is one part of a `Partials`, whose type need not be that of the arithmetic."""
    write(job, 4 * channel, total.size)
    write(job, 4 * channel + 1, total.mean)
    write(job, 4 * channel + 2, total.mean_low)
    write(job, 4 * channel + 3, total.m2)
    return no_coefficients()


def train_jointly(channel: int, total: Moments, job: JointTraining) -> Coefficients:
    store_record(job.counts, channel, total.size)
    count = np.float64(total.size)
    weight, bias, saved, running, _, eps = job.training
    mean, variance, _, momentum, counter, tally = running
    # Fewer than two values have no variance to track, and to raise would take a host read.
    tracked = Parameter(mean.address, mean.code if count > 1 else ABSENT)
    joint = Running(tracked, variance, 1 / max(count - 1, 1.0), momentum, counter, tally)
    floor = eps if count else 1.0  # with no values and no eps, dweight would be 0 times NaN
    return train(channel, total, Training(weight, bias, saved, joint, 1 / max(count, 1.0), floor))


def share_sums(channel: int, total: Sums, job: JointGradients) -> Coefficients:
    """The parameters' gradients are this rank's share alone, as any other layer's are."""
    statistics = saved_statistics(channel, job.gradients.saved)
    write_parameter_gradients(channel, total, statistics, job.gradients)
    write(job.outgoing, 2 * channel, total.dy)
    write(job.outgoing, 2 * channel + 1, total.dy_deviation)
    return no_coefficients()


def differentiate_jointly(channel: int, total: Sums, job: JointGradients) -> Coefficients:
    dweight, dbias, saved, _, _ = job.gradients
    per_value = 1 / np.float64(load_record(job.counts, channel, real(0)))
    joint = Gradients(dweight, dbias, saved, per_value, per_value)
    return backward_coefficients(total, saved_statistics(channel, saved), joint)
