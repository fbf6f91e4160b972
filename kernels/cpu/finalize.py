"""Runs a step from `channels` for channels `first` to `last`."""

from typing import Any

from ..formulas.intrinsics import load_record, real, step, store_record
from ..formulas.moments import add_sums, merge_moments
from ..formulas.structs import Moments, Partials, Sums
from .kernel import kernel
from .sums import NO_MOMENTS, NO_SUMS


@kernel()
def after_moments(first: int, last: int, partials: Partials, coefficients: int, job: Any) -> None:
    for channel in range(first, last):
        total = NO_MOMENTS
        for entry in range(channel, partials.parts * partials.channels, partials.channels):
            total = merge_moments(total, load_record(partials.address, entry, total))
        mean = real(total.mean)
        mean_low = real((total.mean - mean) + total.mean_low)
        rounded = Moments(real(total.size), mean, mean_low, real(total.m2))
        store_record(coefficients, channel, step(channel, rounded, job))


@kernel()
def after_sums(first: int, last: int, partials: Partials, coefficients: int, job: Any) -> None:
    for channel in range(first, last):
        total = NO_SUMS
        for entry in range(channel, partials.parts * partials.channels, partials.channels):
            total = add_sums(total, load_record(partials.address, entry, total))
        rounded = Sums(real(total.dy), real(total.dy_deviation))
        store_record(coefficients, channel, step(channel, rounded, job))


@kernel()
def each_channel(first: int, last: int, coefficients: int, job: Any) -> None:
    for channel in range(first, last):
        store_record(coefficients, channel, step(channel, job))
