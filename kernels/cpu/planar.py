"""The four passes for channels-first data. Each does parts `first` to `last`, a run at a time.

A run is some neighbouring elements of one plane.
"""

import numpy as np

from ..formulas import input_gradient as gradient_of
from ..formulas import no_coefficients, normalized
from ..records import Partials, Sums
from ..target import load_record, real
from .geometry import STRIP, Parts
from .holes import add_in_any_order
from .sums import (
    NO_MOMENTS,
    NO_SUMS,
    add_gradient_sums,
    add_moments,
    clear_part,
    element,
    set_element,
    wide_element,
)

LONGEST_RUN = 4 * STRIP  # bounds the cancellation when a run's first value is an outlier


def moments(first: int, last: int, x: int, partials: Partials, parts: Parts) -> None:
    for part in range(first, last):
        clear_part(partials, part, NO_MOMENTS)
        start, end = bounds(parts, part, part + 1)
        while start < end:
            channel, stop = run_from(parts, start, end)
            pivot, total, squares = wide_element(x, start), 0.0, 0.0
            for i in range(start, stop):
                deviation = wide_element(x, i) - pivot
                total = add_in_any_order(total, deviation)
                squares = add_in_any_order(squares, deviation * deviation)
            entry = part * parts.channels + channel
            add_moments(partials, entry, pivot, stop - start, total, squares)
            start = stop


def gradient_sums(
    first: int, last: int, x: int, dy: int, means: int, partials: Partials, parts: Parts
) -> None:
    for part in range(first, last):
        clear_part(partials, part, NO_SUMS)
        start, end = bounds(parts, part, part + 1)
        while start < end:
            channel, stop = run_from(parts, start, end)
            mean, total, weighted = np.float64(load_record(means, channel, real(0))), 0.0, 0.0
            for i in range(start, stop):
                gradient = wide_element(dy, i)
                total = add_in_any_order(total, gradient)
                weighted = add_in_any_order(weighted, gradient * (wide_element(x, i) - mean))
            add_gradient_sums(partials, part * parts.channels + channel, Sums(total, weighted))
            start = stop


def normalize(first: int, last: int, x: int, y: int, coefficients: int, parts: Parts) -> None:
    start, end = bounds(parts, first, last)
    while start < end:
        channel, stop = run_from(parts, start, end)
        own = load_record(coefficients, channel, no_coefficients())
        for i in range(start, stop):
            set_element(y, i, normalized(element(x, i), own))
        start = stop


def input_gradient(
    first: int, last: int, x: int, dy: int, dx: int, coefficients: int, parts: Parts
) -> None:
    start, end = bounds(parts, first, last)
    while start < end:
        channel, stop = run_from(parts, start, end)
        own = load_record(coefficients, channel, no_coefficients())
        for i in range(start, stop):
            set_element(dx, i, gradient_of(element(x, i), element(dy, i), own))
        start = stop


def bounds(parts: Parts, first: int, last: int) -> tuple[int, int]:
    return first * parts.part_size, min(last * parts.part_size, parts.size)


def run_from(parts: Parts, start: int, end: int) -> tuple[int, int]:
    """The channel of element `start`, and where its run stops."""
    plane = start // parts.inner
    return plane % parts.channels, min((plane + 1) * parts.inner, start + LONGEST_RUN, end)
