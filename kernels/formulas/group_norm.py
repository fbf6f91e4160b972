"""The finalizers of group and instance norm; `batch_norm` says what a finalizer is.

An instance is one channel of one sample. The passes treat each as batch norm does a channel, so
each has its own partials, coefficients and column of the saved statistics. A group's instances are
neighbours, and these finalizers pool them. In instance norm a group is one instance.
"""

from typing import NamedTuple

import numpy as np

from .batch_norm import (
    affine_parameters,
    batch_statistics,
    forward_coefficients,
    save_batch,
    saved_moments,
    saved_statistics,
    saved_value,
    update_running,
    weight_gradient,
    write,
)
from .intrinsics import acc_t, load_record, store_record
from .moments import fast_two_sum, no_coefficients
from .structs import (
    M2,
    MEAN,
    MEAN_LOW,
    WEIGHT,
    Acc,
    Address,
    BackwardParams,
    Coefficients,
    Moments,
    StatsPtr,
    Sums,
    TrainParams,
)


class Groups(NamedTuple):
    samples: int
    channels: int
    size: int  # channels in a group
    values: float  # in an instance


class GroupTrainParams(NamedTuple):
    training: TrainParams
    groups: Groups
    coefficients: Address  # of the instances


class GroupBackwardParams(NamedTuple):
    gradients: BackwardParams
    groups: Groups
    terms: Address  # of the instances
    coefficients: Address  # likewise


class Terms(NamedTuple):
    """What one instance adds to its channel's gradients."""

    dweight: Acc
    dbias: Acc


def keep_moments(instance: int, total: Moments, params: StatsPtr) -> Coefficients:
    """Leave them in the instance's column, which `train_group` then overwrites."""
    store_record(params.address + MEAN * params.pitch, instance, total.mean)
    store_record(params.address + MEAN_LOW * params.pitch, instance, total.mean_low)
    store_record(params.address + M2 * params.pitch, instance, total.m2)
    return no_coefficients()


def train_group(group: int, params: GroupTrainParams) -> Coefficients:
    """Each instance gets the group's statistics, and its own channel's weight and bias."""
    training, groups, coefficients = params
    first = group * groups.size
    total = pooled_moments(first, groups, training.saved)
    first_channel = first % groups.channels
    for k in range(groups.size):
        weight, bias = affine_parameters(first_channel + k, training)
        statistics = batch_statistics(total, weight, bias, training)
        save_batch(first + k, training.saved, statistics, total)
        store_record(coefficients, first + k, forward_coefficients(statistics))
    return no_coefficients()


def track_instances(channel: int, params: GroupTrainParams) -> Coefficients:
    """Instance norm's running statistics follow the average of the samples' own."""
    training, groups, _ = params
    mean, m2 = 0.0, 0.0
    for sample in range(groups.samples):
        own = saved_moments(sample * groups.channels + channel, training.saved)
        mean += (np.float64(own.mean) + own.mean_low) / groups.samples
        m2 += np.float64(own.m2) / groups.samples
    update_running(channel, Moments(groups.values, mean, 0.0, m2), training.running)
    return no_coefficients()


def keep_terms(instance: int, total: Sums, params: GroupBackwardParams) -> Coefficients:
    dweight = weight_gradient(total, saved_statistics(instance, params.gradients.saved))
    store_record(params.terms, instance, Terms(dweight, total.dy))
    return no_coefficients()


def differentiate_group(group: int, params: GroupBackwardParams) -> Coefficients:
    """As `batch_norm.backward_coefficients`, but the weights differ, so they go inside the sums:

    dx = (weight * dz - sum(weight * dbias) / count
          - (x - mean) * invstd * sum(weight * dweight) / count) * invstd

    The pass multiplies dz by the weight. To divide the rest by it would fail where it is 0.
    """
    gradients, groups, terms, coefficients = params
    first = group * groups.size
    dweight, dbias = 0.0, 0.0
    for instance in range(first, first + groups.size):
        weight = np.float64(saved_value(gradients.saved, WEIGHT, instance))
        own = load_terms(terms, instance)
        dweight += weight * own.dweight
        dbias += weight * own.dbias
    mean, mean_low, invstd, _, _ = saved_statistics(first, gradients.saved)
    slope = acc_t(dweight * gradients.inv_dof) * invstd
    shift = acc_t(dbias * gradients.inv_count) - mean_low * slope
    for instance in range(first, first + groups.size):
        store_record(coefficients, instance, Coefficients(mean, invstd, shift, slope))
    return no_coefficients()


def sum_over_samples(channel: int, params: GroupBackwardParams) -> Coefficients:
    gradients, groups, terms, _ = params
    dweight, dbias = 0.0, 0.0
    for sample in range(groups.samples):
        own = load_terms(terms, sample * groups.channels + channel)
        dweight += own.dweight
        dbias += own.dbias
    write(gradients.dweight, channel, dweight)
    write(gradients.dbias, channel, dbias)
    return no_coefficients()


def pooled_moments(first: int, groups: Groups, saved: StatsPtr) -> Moments:
    """Of a group, in float64. Its instances are equally large, so its mean is that of theirs."""
    pivot = np.float64(saved_value(saved, MEAN, first))
    offset, m2 = 0.0, 0.0
    for instance in range(first, first + groups.size):
        offset += mean_less(pivot, instance, saved)
    offset /= groups.size
    for instance in range(first, first + groups.size):
        gap = mean_less(pivot, instance, saved) - offset
        m2 += saved_value(saved, M2, instance) + groups.values * gap * gap
    wide, wide_low = fast_two_sum(pivot, offset)
    mean = acc_t(wide)
    mean_low = acc_t((wide - mean) + wide_low)
    return Moments(acc_t(groups.size * groups.values), mean, mean_low, acc_t(m2))


def mean_less(pivot: float, instance: int, saved: StatsPtr) -> float:
    return (saved_value(saved, MEAN, instance) - pivot) + saved_value(saved, MEAN_LOW, instance)


def load_terms(terms: Address, instance: int) -> Terms:
    return load_record(terms, instance, Terms(acc_t(0), acc_t(0)))


def forward_and_weight(instance: int, saved: StatsPtr) -> Coefficients:
    """For the input gradient pass: the forward's coefficients, with the weight as their slope."""
    statistics = saved_statistics(instance, saved)
    centre, scale, shift, _ = forward_coefficients(statistics)
    return Coefficients(centre, scale, shift, statistics.weight)
