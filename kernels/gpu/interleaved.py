"""The four passes for channels-last data, and for planes too small to fill vectors.

A thread owns WIDTH neighbouring columns of the matrix that `Rows` describes and walks down them.
Along x, threads and blocks share the columns. Along y, threads share a band of rows and blocks
share the bands. The elementwise passes go upwards: the bottom is what the L2 cache still holds.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..formulas import (
    add_sums,
    merge_moments,
    moments_about,
    no_coefficients,
    no_moments,
    no_sums,
    sums_of,
)
from ..records import Moments, Partials, Real, Sums
from ..target import load_record, real, store_record
from .geometry import Rows
from .holes import (
    BLOCK_LANES,
    DEPTH,
    ITEMSIZE,
    WIDTH,
    Registers,
    Vector,
    cuda,
    divide,
    lane,
    load_lanes,
    load_vector,
    load_vector_once,
    narrow,
    no_vector,
    registers,
    shared,
    store_lanes,
    store_vector,
    strided,
)
from .reductions import Combine, reduce_columns, thread_in_block
from .vectors import first_lanes, gradient_vector, normalized_vector


def moments(x: int, partials: Partials, rows: Rows) -> None:
    totals, xs = registers(WIDTH, no_moments()), registers(DEPTH, no_vector())
    for band in strided(cuda.blockIdx.y, rows.bands, cuda.gridDim.y):
        strip = locate_strip(rows, band)
        if strip.length:
            load_strip(xs, x, strip, load_vector)
            for j in range(WIDTH):
                totals[j] = merge_moments(totals[j], column_moments(xs, strip, j))
    offset, live = locate_tail(rows)
    if live:
        last = load_lanes(x + offset, live)
        for j in range(WIDTH):
            if live & (1 << j):
                alone = Moments(real(1), lane(last, j), real(0), real(0))
                totals[j] = merge_moments(totals[j], alone)
    store_partials(totals, merge_moments, partials, rows)


def gradient_sums(x: int, dy: int, means: int, partials: Partials, rows: Rows) -> None:
    totals, mean = registers(WIDTH, no_sums()), registers(WIDTH, real(0))
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    load_by_column(mean, means, rows)
    for band in strided(cuda.blockIdx.y, rows.bands, cuda.gridDim.y):
        strip = locate_strip(rows, band)
        if strip.length:
            load_strip(xs, x, strip, load_vector)
            load_strip(dys, dy, strip, load_vector)
            for j in range(WIDTH):
                totals[j] = add_sums(totals[j], column_sums(xs, dys, strip, j, mean[j]))
    offset, live = locate_tail(rows)
    if live:  # a lane past the end has dy = 0
        last_x, last_dy = load_lanes(x + offset, live), load_lanes(dy + offset, live)
        for j in range(WIDTH):
            totals[j] = add_sums(totals[j], sums_of(lane(last_x, j), lane(last_dy, j), mean[j]))
    store_partials(totals, add_sums, partials, rows)


def normalize(x: int, y: int, coefficients: int, rows: Rows) -> None:
    own, xs = registers(WIDTH, no_coefficients()), registers(DEPTH, no_vector())
    load_by_column(own, coefficients, rows)
    for bands_after in strided(cuda.blockIdx.y, rows.bands, cuda.gridDim.y):
        band = rows.bands - 1 - bands_after
        strip = locate_strip(rows, band)
        if strip.length:
            load_strip(xs, x, strip, load_vector_once)
            for k in range(DEPTH):
                if k < strip.length:
                    store_vector(y + row_offset(strip, k), normalized_vector(xs[k], own))
    offset, live = locate_tail(rows)
    if live:
        store_lanes(y + offset, normalized_vector(load_lanes(x + offset, live), own), live)


def input_gradient(x: int, dy: int, dx: int, coefficients: int, rows: Rows) -> None:
    own = registers(WIDTH, no_coefficients())
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    load_by_column(own, coefficients, rows)
    for bands_after in strided(cuda.blockIdx.y, rows.bands, cuda.gridDim.y):
        band = rows.bands - 1 - bands_after
        strip = locate_strip(rows, band)
        if strip.length:
            load_strip(xs, x, strip, load_vector_once)
            load_strip(dys, dy, strip, load_vector_once)
            for k in range(DEPTH):
                if k < strip.length:
                    store_vector(dx + row_offset(strip, k), gradient_vector(xs[k], dys[k], own))
    offset, live = locate_tail(rows)
    if live:
        last = gradient_vector(load_lanes(x + offset, live), load_lanes(dy + offset, live), own)
        store_lanes(dx + offset, last, live)


class Strip(NamedTuple):
    """A thread's share of a band: `length` vectors, `step` bytes apart."""

    offset: int
    step: int
    length: int


def first_column() -> int:
    return narrow((cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * WIDTH)


def locate_strip(rows: Rows, band: int) -> Strip:
    stack = cuda.blockDim.y
    row = band * stack * DEPTH + cuda.threadIdx.y
    length = DEPTH if first_column() < rows.width else 0
    if length and row + stack * (DEPTH - 1) >= rows.rows:
        length, _ = divide(rows.rows - row + stack - 1, stack)
    offset = (row * rows.width + first_column()) * ITEMSIZE
    return Strip(offset, stack * rows.width * ITEMSIZE, narrow(length))


def locate_tail(rows: Rows) -> tuple[int, int]:
    """The offset and live lanes of this thread's vector of the short last row, if it has one."""
    chosen = cuda.blockIdx.y == 0 and cuda.threadIdx.y == 0
    live = first_lanes(rows.tail - first_column()) if chosen else 0
    return (rows.rows * rows.width + first_column()) * ITEMSIZE, narrow(live)


def row_offset(strip: Strip, k: int) -> int:
    return strip.offset + k * strip.step


def load_strip(tile: Registers, tensor: int, strip: Strip, load: Callable[[int], Vector]) -> None:
    """A short strip is filled up with copies of its first row."""
    for k in range(DEPTH):
        tile[k] = load(tensor + (row_offset(strip, k) if k < strip.length else strip.offset))


def column_moments(xs: Registers, strip: Strip, j: int) -> Moments:
    """One pass is enough for so few values. With the first as pivot, its copies add nothing."""
    pivot, total, squares = lane(xs[0], j), real(0), real(0)
    for k in range(1, DEPTH):
        deviation = lane(xs[k], j) - pivot
        total += deviation
        squares += deviation * deviation
    return moments_about(pivot, real(strip.length), total, squares)


def column_sums(xs: Registers, dys: Registers, strip: Strip, j: int, mean: Real) -> Sums:
    sums = sums_of(lane(xs[0], j), lane(dys[0], j), mean)
    for k in range(1, DEPTH):
        if k < strip.length:
            sums = add_sums(sums, sums_of(lane(xs[k], j), lane(dys[k], j), mean))
    return sums


def load_by_column(records: Registers, per_channel: int, rows: Rows) -> None:
    """For each of the thread's columns, load the record of its channel."""
    plane, position = divide(first_column(), rows.inner)
    _, channel = divide(plane, rows.channels)
    for j in range(WIDTH):
        records[j] = load_record(per_channel, channel, records[j])
        position = narrow(position + 1)
        if position == narrow(rows.inner):
            position = narrow(0)
            channel = narrow(channel + 1 if narrow(channel + 1) < narrow(rows.channels) else 0)


def store_partials(totals: Registers, combine: Combine, partials: Partials, rows: Rows) -> None:
    """Reduce each of the block's columns, and store it as one part of its channel."""
    board = shared(BLOCK_LANES, totals[0])
    columns = narrow(cuda.blockDim.x * WIDTH)
    for j in range(WIDTH):  # lane by lane, so that neighbouring threads hit different banks
        board[cuda.threadIdx.y * columns + j * cuda.blockDim.x + cuda.threadIdx.x] = totals[j]
    reduce_columns(board, columns, combine)
    for own in strided(thread_in_block(), columns, cuda.blockDim.x * cuda.blockDim.y):
        column = cuda.blockIdx.x * columns + own
        if column < rows.width:
            total = board[own % WIDTH * cuda.blockDim.x + own // WIDTH]
            store_record(partials.address, partial_index(rows, column), total)


def partial_index(rows: Rows, column: int) -> int:
    plane, position = divide(column, rows.inner)
    sample, channel = divide(plane, rows.channels)
    return cuda.blockIdx.y * rows.width + (sample * rows.inner + position) * rows.channels + channel
