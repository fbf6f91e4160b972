"""The backward, in two passes with batch norm's own finalizer between them.

Both need dz, the gradient at the activation's input. To work it out twice from x and dy moves fewer
bytes than to store it. In both, a thread owns a strip of x, and keeps a window on the rows of dy
that its step meets.
"""

from typing import NamedTuple

from ...formulas.batch_norm import forward_from_backward, recompute_forward
from ...formulas.intrinsics import acc_t, load_record, store_record
from ...formulas.moments import (
    add_sums,
    input_gradient,
    no_coefficients,
    no_sums,
    normalized,
    sums_of,
)
from ...formulas.structs import Address, Fusion, Partials
from ..block.intrinsics import (
    VEC_SIZE,
    Pixels,
    Registers,
    element,
    i32,
    no_vector,
    pdl_wait,
    pixels,
    range32,
    registers,
    unrolled,
)
from ..block.pdl import pdl_wait_then_release
from ..kernel import kernel
from .activation import activated, before_activation
from .filters import load_filters, store_partials
from .geometry import (
    AFTER,
    BEFORE,
    SIZE,
    STRIDE,
    WINDOW,
    X_COLUMNS,
    X_PIXELS,
    Y_COLUMNS,
    Y_REACH,
    Walk,
)
from .walk import (
    Row,
    Strip,
    exists,
    has_column,
    joined_by,
    load_pixel,
    locate_strip,
    next_row,
    prefetch_below,
    store_pixel,
    x_row,
    y_row,
)


@kernel()
def gradient_sums(x: Address, dy: Address, fusion: Fusion, partials: Partials, walk: Walk) -> None:
    """Partial sums of dz and dz * (x - mean).

    Reads x, dy and the saved table. Writes one Sums to `partials` for each strip and channel.
    """
    strip, filters, gradients = locate_strip(walk), pixels(SIZE, SIZE), pixels(STRIDE, X_COLUMNS)
    forward, totals = registers(VEC_SIZE, no_coefficients()), registers(VEC_SIZE, no_sums())
    inputs = Inputs(
        registers(X_PIXELS, no_vector()),
        registers(Y_REACH, no_vector()),
        pixels(STRIDE, X_COLUMNS),
        pixels(WINDOW, Y_REACH),
    )
    pdl_wait_then_release()
    if strip.part >= walk.parts:
        return
    rows = begin(inputs, x, dy, walk, strip)
    load_filters(filters, fusion.saved, strip)
    for j in unrolled(VEC_SIZE):
        forward[j] = recompute_forward(strip.channel + j, fusion.saved.address, fusion)
    for step in range32(strip.first, strip.stop, 1):
        row = rows.x
        rows = advance(inputs, rows, strip, step)
        if not exists(row):
            continue
        transposed_convolution(gradients, inputs.dy, filters)
        sums = registers(VEC_SIZE, no_sums())  # apart, which keeps the chain of additions short
        for within in unrolled(STRIDE):
            for column in unrolled(X_COLUMNS):
                inside = exists(row) & has_column(row, column)
                for j in unrolled(VEC_SIZE):
                    value = inputs.x[within, column, j]
                    z = normalized(value, forward[j])
                    dz = before_activation(gradients[within, column, j], z, fusion)
                    terms = sums_of(value, dz if inside else acc_t(0), forward[j].centre)
                    sums[j] = add_sums(sums[j], terms)
            row = next_row(row)
        for j in unrolled(VEC_SIZE):
            totals[j] = add_sums(totals[j], sums[j])
    for j in unrolled(VEC_SIZE):
        store_record(partials.address, strip.part * walk.channels + strip.channel + j, totals[j])


@kernel()
def differentiate(
    x: Address,
    dy: Address,
    dx: Address,
    coefficients: Address,
    fusion: Fusion,
    partials: Partials,
    walk: Walk,
) -> None:
    """dx, and partial sums of the filters' gradient.

    Those are made here since this pass moves more bytes than the first, which hides the arithmetic.
    Reads x, dy, the coefficients and the saved table. Writes dx, and to `partials` one sum for each
    strip, tap and channel.
    """
    strip, filters, dfilters = locate_strip(walk), pixels(SIZE, SIZE), pixels(SIZE, SIZE)
    forward, dxs = registers(VEC_SIZE, no_coefficients()), registers(VEC_SIZE, acc_t(0))
    backward = registers(VEC_SIZE, no_coefficients())
    gradients, activations = pixels(STRIDE, X_COLUMNS), pixels(STRIDE, X_COLUMNS)
    inputs = Inputs(
        registers(X_PIXELS, no_vector()),
        registers(Y_REACH, no_vector()),
        pixels(STRIDE, X_COLUMNS),
        pixels(WINDOW, Y_REACH),
    )
    pdl_wait()
    if strip.part >= walk.parts:
        return
    rows = begin(inputs, x, dy, walk, strip)
    load_filters(filters, fusion.saved, strip)
    for j in unrolled(VEC_SIZE):
        backward[j] = load_record(coefficients, strip.channel + j, backward[j])
        forward[j] = forward_from_backward(backward[j], strip.channel + j, fusion)
    for step in range32(strip.first, strip.stop, 1):
        row = in_another_tensor(rows.x, dx - x)
        rows = advance(inputs, rows, strip, step)
        if not exists(row):
            continue
        transposed_convolution(gradients, inputs.dy, filters)
        for within in unrolled(STRIDE):
            for column in unrolled(X_COLUMNS):
                inside = exists(row) & has_column(row, column)
                for j in unrolled(VEC_SIZE):
                    value = inputs.x[within, column, j]
                    z = normalized(value, forward[j])
                    dz = before_activation(gradients[within, column, j], z, fusion)
                    dxs[j] = input_gradient(value, dz, backward[j], forward[j])
                    activation = activated(z, fusion)
                    activations[within, column, j] = activation if inside else acc_t(0)
                store_pixel(row, column, dxs)
            row = next_row(row)
        add_to_filters(dfilters, inputs.dy, activations)
    store_partials(partials.address, dfilters, strip, walk.channels)


class Inputs(NamedTuple):
    """What a thread holds of x and dy."""

    coming_x: Registers  # the next step's, as they were loaded
    coming_dy: Registers
    x: Pixels  # this step's
    dy: Pixels  # the window


class Rows(NamedTuple):
    """Where the loads that are in flight began."""

    x: Row
    dy: Row


def in_another_tensor(row: Row, distance: int) -> Row:
    return Row(row.images, row.address + distance, row.number, row.start, row.stop, row.ahead)


def begin(inputs: Inputs, x: Address, dy: Address, walk: Walk, strip: Strip) -> Rows:
    """Fill all of the window but its last row, and start the first step's loads."""
    row = y_row(dy, walk, strip, strip.first - BEFORE)
    for r in unrolled(WINDOW):
        if r < WINDOW - 1:
            load_dy(inputs.coming_dy, row, True)
            move_down(inputs.dy, inputs.coming_dy)
            row = next_row(row)
    rows = Rows(x_row(x, walk, strip, strip.first), row)
    load_step(inputs, rows, strip, strip.first)
    return rows


def advance(inputs: Inputs, rows: Rows, strip: Strip, step: int) -> Rows:
    """Take in the step's x and dy, and start the next step's loads."""
    move_down(inputs.dy, inputs.coming_dy)
    row = rows.x
    for within in unrolled(STRIDE):
        for column in unrolled(X_COLUMNS):
            vector = inputs.coming_x[within * X_COLUMNS + column]
            for j in unrolled(VEC_SIZE):
                inputs.x[within, column, j] = element(vector, j)
        row = next_row(row)
    rows = Rows(row, next_row(rows.dy))
    load_step(inputs, rows, strip, step + 1)
    return rows


def load_step(inputs: Inputs, rows: Rows, strip: Strip, step: int) -> None:
    row, wanted = rows.x, i32(step) < strip.stop
    load_dy(inputs.coming_dy, rows.dy, wanted)
    prefetch_below(rows.dy, strip, step + AFTER)
    for within in unrolled(STRIDE):
        for column in unrolled(X_COLUMNS):
            vector = load_pixel(row, column, wanted, no_vector())
            inputs.coming_x[within * X_COLUMNS + column] = vector
        prefetch_below(row, strip, step)
        row = next_row(row)


def load_dy(dys: Registers, row: Row, wanted: bool) -> None:
    for column in unrolled(Y_REACH):
        dys[column] = load_pixel(row, column - BEFORE, wanted, no_vector())


def move_down(window: Pixels, dys: Registers) -> None:
    for row in unrolled(WINDOW):
        for column in unrolled(Y_REACH):
            for j in unrolled(VEC_SIZE):
                if row + 1 < WINDOW:
                    window[row, column, j] = window[row + 1, column, j]
                else:
                    window[row, column, j] = element(dys[column], j)


def transposed_convolution(gradients: Pixels, window: Pixels, filters: Pixels) -> None:
    """The gradient at the activation's output, for each of the step's pixels."""
    for within in unrolled(STRIDE):
        for column in unrolled(X_COLUMNS):
            for j in unrolled(VEC_SIZE):
                gradients[within, column, j] = acc_t(0)
    for ky in unrolled(SIZE):
        within, row = joined_by(ky)
        for kx in unrolled(SIZE):
            x_column, y_column = joined_by(kx)
            for k in unrolled(Y_COLUMNS):
                for j in unrolled(VEC_SIZE):
                    term = filters[ky, kx, j] * window[row, y_column + k, j]
                    gradients[within, x_column + k * STRIDE, j] += term


def add_to_filters(dfilters: Pixels, window: Pixels, activations: Pixels) -> None:
    """The step's terms of the filters' gradient. The same pixels meet through the same taps."""
    for ky in unrolled(SIZE):
        within, row = joined_by(ky)
        for kx in unrolled(SIZE):
            x_column, y_column = joined_by(kx)
            for k in unrolled(Y_COLUMNS):
                for j in unrolled(VEC_SIZE):
                    activation = activations[within, x_column + k * STRIDE, j]
                    dfilters[ky, kx, j] += activation * window[row, y_column + k, j]
