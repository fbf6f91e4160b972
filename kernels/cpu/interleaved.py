"""The four passes for channels-last data and small planes. Each does parts `first` to `last`.

The tensor is a matrix, each of whose columns belongs to one channel; its last row may be short.
The inner loops run along a strip of up to STRIP columns, with an array entry for each.
"""

from typing import Any

import numpy as np

from ..formulas import input_gradient as gradient_of
from ..formulas import no_coefficients, normalized
from ..records import Coefficients, Partials, Sums
from ..target import load_record, real
from .geometry import STRIP, Parts
from .holes import stack_array
from .planar import LONGEST_RUN, bounds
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


def moments(first: int, last: int, x: int, partials: Partials, parts: Parts) -> None:
    for part in range(first, last):
        clear_part(partials, part, NO_MOMENTS)
        start, end = bounds(parts, part, part + 1)
        for top in range(start, end, LONGEST_RUN * parts.width):
            stop = min(top + LONGEST_RUN * parts.width, end)
            for left in range(0, min(parts.width, stop - top), STRIP):
                strip_moments(x, partials, parts, part, left, top + left, stop)


def strip_moments(
    x: int, partials: Partials, parts: Parts, part: int, left: int, corner: int, stop: int
) -> None:
    pivot, total, squares = (
        stack_array(STRIP, 0.0),
        stack_array(STRIP, 0.0),
        stack_array(STRIP, 0.0),
    )
    columns = min(STRIP, parts.width - left, stop - corner)
    for j in range(columns):
        pivot[j], total[j], squares[j] = wide_element(x, corner + j), 0.0, 0.0
    for row in range(corner, stop, parts.width):
        for j in range(min(columns, stop - row)):
            deviation = wide_element(x, row + j) - pivot[j]
            total[j] += deviation
            squares[j] += deviation * deviation
    for j in range(columns):
        size = (stop - corner - j + parts.width - 1) // parts.width
        entry = part * parts.channels + channel_of(parts, left + j)
        add_moments(partials, entry, pivot[j], size, total[j], squares[j])


def gradient_sums(
    first: int, last: int, x: int, dy: int, means: int, partials: Partials, parts: Parts
) -> None:
    mean, total, weighted = (
        stack_array(STRIP, 0.0),
        stack_array(STRIP, 0.0),
        stack_array(STRIP, 0.0),
    )
    for part in range(first, last):
        clear_part(partials, part, NO_SUMS)
        start, end = bounds(parts, part, part + 1)
        for left in range(0, parts.width, STRIP):
            columns = min(STRIP, parts.width - left)
            for j in range(columns):
                mean[j] = np.float64(load_record(means, channel_of(parts, left + j), real(0)))
                total[j], weighted[j] = 0.0, 0.0
            for row in range(start + left, end, parts.width):
                for j in range(min(columns, end - row)):
                    gradient = wide_element(dy, row + j)
                    total[j] += gradient
                    weighted[j] += gradient * (wide_element(x, row + j) - mean[j])
            for j in range(columns):
                entry = part * parts.channels + channel_of(parts, left + j)
                add_gradient_sums(partials, entry, Sums(total[j], weighted[j]))


def normalize(first: int, last: int, x: int, y: int, coefficients: int, parts: Parts) -> None:
    table = stack_array(TABLE, real(0))
    start, end = bounds(parts, first, last)
    for left in range(0, parts.width, STRIP):
        columns = fill_table(table, coefficients, parts, left)
        for row in range(start + left, end, parts.width):
            for j in range(min(columns, end - row)):
                set_element(y, row + j, normalized(element(x, row + j), column_of(table, j)))


def input_gradient(
    first: int, last: int, x: int, dy: int, dx: int, coefficients: int, parts: Parts
) -> None:
    table = stack_array(TABLE, real(0))
    start, end = bounds(parts, first, last)
    for left in range(0, parts.width, STRIP):
        columns = fill_table(table, coefficients, parts, left)
        for row in range(start + left, end, parts.width):
            for j in range(min(columns, end - row)):
                value = gradient_of(element(x, row + j), element(dy, row + j), column_of(table, j))
                set_element(dx, row + j, value)


def channel_of(parts: Parts, column: int) -> int:
    return column // parts.inner % parts.channels


TABLE = 4 * STRIP  # a strip's Coefficients, field by field, so that each loads as a vector


def fill_table(table: Any, coefficients: int, parts: Parts, left: int) -> int:
    """Returns the number of columns in the strip."""
    columns = min(STRIP, parts.width - left)
    for j in range(columns):
        own = load_record(coefficients, channel_of(parts, left + j), no_coefficients())
        table[j], table[STRIP + j], table[2 * STRIP + j], table[3 * STRIP + j] = own
    return columns


def column_of(table: Any, j: int) -> Coefficients:
    return Coefficients(table[j], table[STRIP + j], table[2 * STRIP + j], table[3 * STRIP + j])
