"""The four passes for NHWC data and small planes. Each does items `first` to `last`.

A sample is a matrix, each of whose columns belongs to one channel; its last row may be short.
An item is one block of columns in one part. The inner loops run along a strip of up to STRIP
columns, with an array entry for each. A strip holds whole planes, and what is the same for all
of a plane's columns is done once.
"""

from typing import Any

import numpy as np

from ..formulas.batch_norm import forward_from_backward, recompute_forward
from ..formulas.intrinsics import acc_t, load_record
from ..formulas.moments import moments_about, no_coefficients
from ..formulas.structs import Address, Coefficients, Fusion, Partials, Sums
from .epilogue import (
    TABLE,
    activation_backward,
    entry,
    read_flags,
    set_entry,
    write_gradients,
    write_outputs,
)
from .geometry import STRIP, Part, Parts, part_at
from .intrinsics import add_in_any_order, stack_array
from .kernel import kernel
from .masks import FLAGS
from .sums import (
    NO_MOMENTS,
    NO_SUMS,
    add_gradient_sums,
    add_moments,
    clear_part,
    element,
    record_of,
    wide_element,
)

VALUES_PER_PIVOT = 4096  # bounds the cancellation when the first of them is an outlier


@kernel(by_column=True)
def moments(first: int, last: int, x: Address, partials: Partials, parts: Parts) -> None:
    """Partial (count, mean, M2) of each channel, from x to `partials`, for a range of items."""
    span = VALUES_PER_PIVOT // parts.inner * parts.width
    for item in range(first, last):
        part, start, end, low, high = block_of(parts, item)
        clear_block(partials, parts, part, low, high, NO_MOMENTS)
        for top in range(start, end, span):
            stop = min(top + span, end)
            right = min(high, stop - top)
            for left in range(low, right, strip_width(parts)):
                columns = min(strip_width(parts), right - left)
                strip_moments(x, partials, parts, part, left, columns, top + left, stop)


def strip_moments(
    x: Address,
    partials: Partials,
    parts: Parts,
    part: Part,
    left: int,
    columns: int,
    corner: int,
    stop: int,
) -> None:
    pivot, total, squares = (
        stack_array(STRIP, 0.0),
        stack_array(STRIP, 0.0),
        stack_array(STRIP, 0.0),
    )
    for j in range(0, columns, parts.inner):
        fill(pivot, j, parts.inner, wide_element(x, corner + j))
    for j in range(columns):
        total[j], squares[j] = 0.0, 0.0
    for row in range(corner, stop, parts.width):
        for j in range(min(columns, stop - row)):
            deviation = wide_element(x, row + j) - pivot[j]
            total[j] += deviation
            squares[j] += deviation * deviation
    rows, in_last_row = divmod(stop - corner, parts.width)
    channel = channel_of(parts, left)
    for j in range(0, columns, parts.inner):
        size = (rows + (j < in_last_row)) * parts.inner
        plane_total, plane_squares = plane_sums(total, squares, j, parts.inner)
        index = record_of(partials, part, channel)
        more = moments_about(pivot[j], np.float64(size), plane_total, plane_squares)
        add_moments(partials, index, more)
        channel = next_channel(parts, channel)


@kernel(by_column=True)
def gradient_sums(
    first: int,
    last: int,
    x: Address,
    dy: Address,
    means: Address,
    fusion: Fusion,
    partials: Partials,
    parts: Parts,
) -> None:
    """Partial sums of dz and dz * (x - mean), from x and dy to `partials`, for a range of items."""
    forward, flags = stack_array(TABLE, acc_t(0)), stack_array(FLAGS, np.uint8(0))
    total, weighted, slope = stack_array(STRIP, 0.0), stack_array(STRIP, 0.0), acc_t(fusion.slope)
    for item in range(first, last):
        part, start, end, low, high = block_of(parts, item)
        clear_block(partials, parts, part, low, high, NO_SUMS)
        for left in range(low, high, strip_width(parts)):
            columns, channel = min(strip_width(parts), high - left), channel_of(parts, left)
            for j in range(0, columns, parts.inner):
                own = recompute_forward(part.instance + channel, means, fusion)
                set_plane(forward, j, parts.inner, own)
                channel = next_channel(parts, channel)
            for j in range(columns):
                total[j], weighted[j] = 0.0, 0.0
            for row in range(start + left, end, parts.width):
                read_flags(flags, row, min(columns, end - row), fusion)
                for j in range(min(columns, end - row)):
                    value, gradient = element(x, row + j), element(dy, row + j)
                    dz = np.float64(activation_backward(value, gradient, flags, j, forward, slope))
                    total[j] += dz
                    weighted[j] += dz * (np.float64(value) - entry(forward, j).centre)
            channel = channel_of(parts, left)
            for j in range(0, columns, parts.inner):
                sums = Sums(*plane_sums(total, weighted, j, parts.inner))
                add_gradient_sums(partials, record_of(partials, part, channel), sums)
                channel = next_channel(parts, channel)


@kernel(by_column=True)
def normalize(
    first: int,
    last: int,
    x: Address,
    y: Address,
    coefficients: Address,
    fusion: Fusion,
    parts: Parts,
) -> None:
    """y = activation((x - centre) * scale + shift + residual), for a range of items."""
    table = stack_array(TABLE, acc_t(0))
    for item in range(first, last):
        part, start, end, low, high = block_of(parts, item)
        for left in range(low, high, strip_width(parts)):
            columns, channel = min(strip_width(parts), high - left), channel_of(parts, left)
            for j in range(0, columns, parts.inner):
                own = load_record(coefficients, part.instance + channel, no_coefficients())
                set_plane(table, j, parts.inner, own)
                channel = next_channel(parts, channel)
            for row in range(start + left, end, parts.width):
                write_outputs(x, y, row, min(columns, end - row), table, fusion)


@kernel(by_column=True)
def input_gradient(
    first: int,
    last: int,
    x: Address,
    dy: Address,
    dx: Address,
    coefficients: Address,
    fusion: Fusion,
    parts: Parts,
) -> None:
    """dx = (dz - shift - (x - centre) * slope) * scale, for a range of items."""
    table, forward = stack_array(TABLE, acc_t(0)), stack_array(TABLE, acc_t(0))
    for item in range(first, last):
        part, start, end, low, high = block_of(parts, item)
        for left in range(low, high, strip_width(parts)):
            columns, channel = min(strip_width(parts), high - left), channel_of(parts, left)
            for j in range(0, columns, parts.inner):
                instance = part.instance + channel
                own = load_record(coefficients, instance, no_coefficients())
                set_plane(table, j, parts.inner, own)
                set_plane(forward, j, parts.inner, forward_from_backward(own, instance, fusion))
                channel = next_channel(parts, channel)
            for row in range(start + left, end, parts.width):
                write_gradients(x, dy, dx, row, min(columns, end - row), table, forward, fusion)


def block_of(parts: Parts, item: int) -> tuple[Part, int, int, int, int]:
    """An item's part, that part's range of elements, and the item's range of columns."""
    number, block = divmod(item, (parts.width + parts.block_width - 1) // parts.block_width)
    part, low = part_at(parts, number), block * parts.block_width
    return part, part.start, part.end, low, min(low + parts.block_width, parts.width)


def clear_block(
    partials: Partials, parts: Parts, part: Part, low: int, high: int, empty: Any
) -> None:
    clear_part(partials, part, low // parts.inner, min(high // parts.inner, parts.channels), empty)


def strip_width(parts: Parts) -> int:
    return STRIP // parts.inner * parts.inner


def channel_of(parts: Parts, column: int) -> int:
    return column // parts.inner % parts.channels


def next_channel(parts: Parts, channel: int) -> int:
    return channel + 1 if channel + 1 < parts.channels else 0


def fill(array: Any, first: int, length: int, value: float) -> None:
    for j in range(length):
        array[first + j] = value


def set_plane(table: Any, first: int, length: int, coefficients: Coefficients) -> None:
    for j in range(length):
        set_entry(table, first + j, coefficients)


def plane_sums(a: Any, b: Any, first: int, length: int) -> tuple[float, float]:
    sum_a, sum_b = a[first], b[first]
    for j in range(first + 1, first + length):
        sum_a, sum_b = add_in_any_order(sum_a, a[j]), add_in_any_order(sum_b, b[j])
    return sum_a, sum_b
