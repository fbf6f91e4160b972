"""How threads share the images. They use no shared memory, and never wait for one another.

    strip   a few columns. A thread owns VEC_SIZE channels of one, and walks down it
    step    one row of y, and the STRIDE rows of x that begin at STRIDE times that row
    band    the steps that a thread takes

The samples are stacked into one tall image, with AFTER empty steps below each as the padding. So a
band can begin and end anywhere, and all threads have the same work however small a sample is.
Neighbouring threads own neighbouring channels, so a warp reads a pixel's bytes together.
"""

from typing import NamedTuple

from ...formulas.structs import Address
from ..block.intrinsics import (
    ITEMSIZE,
    VEC_SIZE,
    Registers,
    Vector,
    cuda,
    divmod_u32,
    i32,
    ld_ca,
    pack,
    prefetch,
    st_cs,
)
from .geometry import AFTER, PAD, STRIDE, WINDOW, X_COLUMNS, Y_COLUMNS, Images, Walk

STEPS_AHEAD = 2  # of its loads, a thread prefetches into the L2 cache


class Strip(NamedTuple):
    """What a thread owns."""

    part: int  # the strip's number, through all the bands
    channel: int  # its first
    across: int  # the strips to its left
    first: int  # step
    stop: int


class Row(NamedTuple):
    """Where a thread has got to in a tensor. Columns count from the first of its strip."""

    images: Images
    address: Address  # of column 0; in the padding, that of the next row that exists
    number: int  # within its sample
    start: int  # the image's first column
    stop: int
    ahead: int  # bytes from `address` to what the thread prefetches


def locate_strip(walk: Walk) -> Strip:
    thread = i32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    part, lane = divmod_u32(thread, walk.lanes)
    band, across = divmod_u32(part, walk.strips)
    first = i32(band * walk.band_steps)
    stop = i32(min(first + walk.band_steps, walk.steps))
    return Strip(i32(part), i32(lane * VEC_SIZE), i32(across), first, stop)


def x_row(x: Address, walk: Walk, strip: Strip, step: int) -> Row:
    """The step's first row in x or dx."""
    return locate_row(x, walk.x, strip, step * STRIDE, X_COLUMNS, STEPS_AHEAD * STRIDE)


def y_row(y: Address, walk: Walk, strip: Strip, step: int) -> Row:
    """The step's row in y or dy."""
    return locate_row(y, walk.y, strip, step, Y_COLUMNS, STEPS_AHEAD)


def locate_row(
    tensor: Address, images: Images, strip: Strip, row: int, columns: int, rows_ahead: int
) -> Row:
    """`row` counts through the tall image, and may lie in the padding above it."""
    next_sample, number = divmod_u32(row + images.padded_height, images.padded_height)
    above = (next_sample - 1) * images.height + min(number, images.height)
    column, within_pixel = strip.across * columns, strip.channel * ITEMSIZE
    address = tensor + above * images.row_bytes + column * images.pixel_bytes + within_pixel
    # A strip's bytes in a row are contiguous, so one address for each thread covers them.
    ahead = rows_ahead * images.row_bytes + within_pixel * (columns - 1)
    return Row(images, address, i32(number), i32(-column), i32(images.width - column), ahead)


def next_row(row: Row) -> Row:
    address = row.address + row.images.row_bytes if exists(row) else row.address
    number = i32(row.number + 1)
    number = i32(0) if number == i32(row.images.padded_height) else number
    return Row(row.images, address, number, row.start, row.stop, row.ahead)


def exists(row: Row) -> bool:
    """It is not padding."""
    return row.number < i32(row.images.height)


def has_column(row: Row, column: int) -> bool:
    """`column` is a constant, so at most one comparison is left of this."""
    return i32(column) >= row.start if column < 0 else column == 0 or i32(column) < row.stop


def load_pixel(row: Row, column: int, wanted: bool, otherwise: Vector) -> Vector:
    address = row.address + column * row.images.pixel_bytes
    return ld_ca(address) if wanted & exists(row) & has_column(row, column) else otherwise


def store_pixel(row: Row, column: int, values: Registers) -> None:
    vector = pack(values)
    if exists(row) & has_column(row, column):
        st_cs(row.address + column * row.images.pixel_bytes, vector)


def prefetch_below(row: Row, strip: Strip, step: int) -> None:
    if i32(step + STEPS_AHEAD) < strip.stop:
        prefetch(row.address + row.ahead)


def joined_by(tap: int) -> tuple[int, int]:
    """The row of a step's x and the row of its window on y that meet through a filter's row.

    The same holds for the first columns that meet through a filter's column.
    """
    rows_of_y, within = divmod_u32(tap - PAD + AFTER * STRIDE, STRIDE)
    return within, WINDOW - 1 - rows_of_y
