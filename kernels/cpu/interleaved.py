"""The four passes for channels-last data and small planes. Each does parts `first` to `last`.

The tensor is a matrix, each of whose columns belongs to one channel; its last row may be short.
The inner loops run along a strip of up to STRIP columns, with an array entry for each.
"""

import numpy as np

from ..channels import forward_beside, recompute
from ..formulas import no_coefficients
from ..records import Fusion, Partials, Sums
from ..target import load_record, real
from .geometry import STRIP, Parts
from .holes import stack_array
from .masks import FLAGS
from .planar import bounds
from .runs import (
    TABLE,
    entry,
    read_flags,
    set_entry,
    undo_activation,
    write_gradients,
    write_outputs,
)
from .sums import (
    NO_MOMENTS,
    NO_SUMS,
    add_gradient_sums,
    add_moments,
    clear_part,
    element,
    wide_element,
)

ROWS_PER_PIVOT = 4096  # bounds the cancellation when the first of them is an outlier


def moments(first: int, last: int, x: int, partials: Partials, parts: Parts) -> None:
    for part in range(first, last):
        clear_part(partials, part, NO_MOMENTS)
        start, end = bounds(parts, part, part + 1)
        for top in range(start, end, ROWS_PER_PIVOT * parts.width):
            stop = min(top + ROWS_PER_PIVOT * parts.width, end)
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
        index = part * parts.channels + channel_of(parts, left + j)
        add_moments(partials, index, pivot[j], size, total[j], squares[j])


def gradient_sums(
    first: int,
    last: int,
    x: int,
    dy: int,
    means: int,
    fusion: Fusion,
    partials: Partials,
    parts: Parts,
) -> None:
    forward, flags = stack_array(TABLE, real(0)), stack_array(FLAGS, np.uint8(0))
    total, weighted, slope = stack_array(STRIP, 0.0), stack_array(STRIP, 0.0), real(fusion.slope)
    for part in range(first, last):
        clear_part(partials, part, NO_SUMS)
        start, end = bounds(parts, part, part + 1)
        for left in range(0, parts.width, STRIP):
            columns = min(STRIP, parts.width - left)
            for j in range(columns):
                set_entry(forward, j, recompute(channel_of(parts, left + j), means, fusion))
                total[j], weighted[j] = 0.0, 0.0
            for row in range(start + left, end, parts.width):
                read_flags(flags, row, min(columns, end - row), fusion)
                for j in range(min(columns, end - row)):
                    value, gradient = element(x, row + j), element(dy, row + j)
                    dz = np.float64(undo_activation(value, gradient, flags, j, forward, slope))
                    total[j] += dz
                    weighted[j] += dz * (np.float64(value) - entry(forward, j).centre)
            for j in range(columns):
                index = part * parts.channels + channel_of(parts, left + j)
                add_gradient_sums(partials, index, Sums(total[j], weighted[j]))


def normalize(
    first: int, last: int, x: int, y: int, coefficients: int, fusion: Fusion, parts: Parts
) -> None:
    table = stack_array(TABLE, real(0))
    start, end = bounds(parts, first, last)
    for left in range(0, parts.width, STRIP):
        columns = min(STRIP, parts.width - left)
        for j in range(columns):
            own = load_record(coefficients, channel_of(parts, left + j), no_coefficients())
            set_entry(table, j, own)
        for row in range(start + left, end, parts.width):
            write_outputs(x, y, row, min(columns, end - row), table, fusion)


def input_gradient(
    first: int, last: int, x: int, dy: int, dx: int, coefficients: int, fusion: Fusion, parts: Parts
) -> None:
    table, forward = stack_array(TABLE, real(0)), stack_array(TABLE, real(0))
    start, end = bounds(parts, first, last)
    for left in range(0, parts.width, STRIP):
        columns = min(STRIP, parts.width - left)
        for j in range(columns):
            channel = channel_of(parts, left + j)
            own = load_record(coefficients, channel, no_coefficients())
            set_entry(table, j, own)
            set_entry(forward, j, forward_beside(own, channel, fusion))
        for row in range(start + left, end, parts.width):
            write_gradients(x, dy, dx, row, min(columns, end - row), table, forward, fusion)


def channel_of(parts: Parts, column: int) -> int:
    return column // parts.inner % parts.channels
