"""Runs a finalizer for channels `first` to `last`, and writes their coefficients."""

from typing import Any

from ..formulas.intrinsics import acc_t, finalizer, load_record, store_record
from ..formulas.moments import add_sums, merge_moments
from ..formulas.structs import Address, Partials, Sums
from .kernel import kernel
from .sums import NO_MOMENTS, NO_SUMS, rounded_moments


@kernel()
def after_moments(
    first: int, last: int, partials: Partials, coefficients: Address, params: Any
) -> None:
    """Merge each channel's partial Moments in float64, and finalize the rounded total."""
    for channel in range(first, last):
        total = NO_MOMENTS
        for part in range(partials.parts):
            for entry in entries(partials, part, channel):
                total = merge_moments(total, load_record(partials.address, entry, total))
        store_record(coefficients, channel, finalizer(channel, rounded_moments(total), params))


@kernel()
def after_sums(
    first: int, last: int, partials: Partials, coefficients: Address, params: Any
) -> None:
    """Add up each channel's partial Sums in float64, and finalize the rounded total."""
    for channel in range(first, last):
        total = NO_SUMS
        for part in range(partials.parts):
            for entry in entries(partials, part, channel):
                total = add_sums(total, load_record(partials.address, entry, total))
        rounded = Sums(acc_t(total.dy), acc_t(total.dy_deviation))
        store_record(coefficients, channel, finalizer(channel, rounded, params))


@kernel()
def each_channel(first: int, last: int, coefficients: Address, params: Any) -> None:
    """Run a finalizer that needs no reduction."""
    for channel in range(first, last):
        store_record(coefficients, channel, finalizer(channel, params))


def entries(partials: Partials, part: int, channel: int) -> range:
    first = (part * partials.channels + channel) * partials.run
    return range(first, first + partials.run)
