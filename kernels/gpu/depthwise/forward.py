"""The convolution of the normalized and activated x. walk.py says how threads share the work."""

from ...formulas.intrinsics import acc_t, load_record
from ...formulas.moments import no_coefficients, normalized
from ...formulas.structs import Address, Fusion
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
from ..kernel import kernel
from .activation import activated
from .filters import load_filters
from .geometry import (
    AFTER,
    BEFORE,
    PAD,
    SIZE,
    STRIDE,
    WINDOW,
    X_PIXELS_IN_REACH,
    X_REACH,
    Y_COLUMNS,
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
def convolve(x: Address, y: Address, coefficients: Address, fusion: Fusion, walk: Walk) -> None:
    """y = convolution(activation((x - centre) * scale + shift)), with zeros as the padding.

    A thread owns a strip of y, and keeps the sums of the WINDOW rows that are in progress. Each
    step adds its rows of x to them, which completes the first. Reads x, the coefficients and the
    saved filters. Writes y.
    """
    strip, forward = locate_strip(walk), registers(VEC_SIZE, no_coefficients())
    filters, sums = pixels(SIZE, SIZE), pixels(WINDOW, Y_COLUMNS)
    xs, activations = registers(X_PIXELS_IN_REACH, no_vector()), pixels(STRIDE, X_REACH)
    pdl_wait()
    if strip.part >= walk.parts:
        return
    start, stop = i32(strip.first - AFTER), i32(strip.stop + BEFORE)
    source, target = x_row(x, walk, strip, start), y_row(y, walk, strip, strip.first)
    load_step(xs, source, strip, start, True)
    load_filters(filters, fusion.saved, strip)
    for j in unrolled(VEC_SIZE):
        forward[j] = load_record(coefficients, strip.channel + j, forward[j])
    for step in range32(start, stop, 1):
        is_padding = not exists(source)
        source = activate_step(activations, xs, source, forward, fusion)
        load_step(xs, source, strip, step + 1, i32(step + 1) < stop)  # for the next step
        move_down(sums)
        if STRIDE == 1 or not is_padding:  # at stride 1, a branch costs more than it saves
            add_step(sums, activations, filters)
        if i32(step - BEFORE) >= strip.first:
            store_first_row(target, sums)
            target = next_row(target)


def load_step(xs: Registers, row: Row, strip: Strip, step: int, wanted: bool) -> None:
    """What lies outside the image keeps its old value, which saves an instruction."""
    for within in unrolled(STRIDE):
        for column in unrolled(X_REACH):
            k = within * X_REACH + column
            xs[k] = load_pixel(row, column - PAD, wanted, xs[k])
        prefetch_below(row, strip, step)
        row = next_row(row)


def activate_step(
    activations: Pixels, xs: Registers, row: Row, forward: Registers, fusion: Fusion
) -> Row:
    """Returns the next step's first row."""
    for within in unrolled(STRIDE):
        for column in unrolled(X_REACH):
            inside = exists(row) & has_column(row, column - PAD)
            for j in unrolled(VEC_SIZE):
                z = normalized(element(xs[within * X_REACH + column], j), forward[j])
                activation = activated(z, fusion)
                activations[within, column, j] = activation if inside else acc_t(0)
        row = next_row(row)
    return row


def move_down(sums: Pixels) -> None:
    """Drop the row that is complete, and begin another."""
    for row in unrolled(WINDOW):
        for column in unrolled(Y_COLUMNS):
            for j in unrolled(VEC_SIZE):
                sums[row, column, j] = sums[row + 1, column, j] if row + 1 < WINDOW else acc_t(0)


def add_step(sums: Pixels, activations: Pixels, filters: Pixels) -> None:
    """Add each of the step's rows to each row of y that it meets."""
    for ky in unrolled(SIZE):
        within, row = joined_by(ky)
        for kx in unrolled(SIZE):
            for column in unrolled(Y_COLUMNS):
                for j in unrolled(VEC_SIZE):
                    activation = activations[within, column * STRIDE + kx, j]
                    sums[row, column, j] += filters[ky, kx, j] * activation


def store_first_row(row: Row, sums: Pixels) -> None:
    values = registers(VEC_SIZE, acc_t(0))
    for column in unrolled(Y_COLUMNS):
        for j in unrolled(VEC_SIZE):
            values[j] = sums[0, column, j]
        store_pixel(row, column, values)
