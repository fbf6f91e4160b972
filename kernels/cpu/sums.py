"""What the CPU's reducing passes share. They sum in float64, which costs a CPU little."""

from typing import Any

import numpy as np

from ..formulas.intrinsics import acc_t, load_record, store_record
from ..formulas.moments import add_sums, merge_moments, moments_about
from ..formulas.structs import Acc, Address, Moments, Partials, Sums
from .geometry import Part
from .intrinsics import CODE, add_in_any_order, load_input, store_output

NO_MOMENTS = Moments(0.0, 0.0, 0.0, 0.0)
NO_SUMS = Sums(0.0, 0.0)


def element(tensor: Address, index: int) -> Acc:
    return load_input(tensor, index, CODE)


def set_element(tensor: Address, index: int, value: Acc) -> None:
    store_output(tensor, index, CODE, value)


def wide_element(tensor: Address, index: int) -> Any:
    return np.float64(element(tensor, index))


def moments_of_run(x: Address, start: int, stop: int) -> Moments:
    """Of neighbouring elements, summed about the first."""
    pivot, total, squares = wide_element(x, start), 0.0, 0.0
    for i in range(start, stop):
        deviation = wide_element(x, i) - pivot
        total = add_in_any_order(total, deviation)
        squares = add_in_any_order(squares, deviation * deviation)
    return moments_about(pivot, np.float64(stop - start), total, squares)


def rounded_moments(total: Moments) -> Moments:
    """From float64 to the arithmetic's type."""
    mean = acc_t(total.mean)
    mean_low = acc_t((total.mean - mean) + total.mean_low)
    return Moments(acc_t(total.size), mean, mean_low, acc_t(total.m2))


def record_of(partials: Partials, part: Part, channel: int) -> int:
    return part.place * partials.channels + part.instance + channel


def clear_part(partials: Partials, part: Part, first: int, last: int, empty: Any) -> None:
    for channel in range(first, last):
        store_record(partials.address, record_of(partials, part, channel), empty)


def add_moments(partials: Partials, entry: int, more: Moments) -> None:
    so_far = load_record(partials.address, entry, more)
    store_record(partials.address, entry, merge_moments(so_far, more))


def add_gradient_sums(partials: Partials, entry: int, more: Sums) -> None:
    so_far = load_record(partials.address, entry, more)
    store_record(partials.address, entry, add_sums(so_far, more))
