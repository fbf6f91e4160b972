"""How threads share the matrix that `Rows` describes. For NHWC data it is (N * H * W, C).

    channel tile   blockDim.x vectors side by side; a thread owns one vector, or VEC_SIZE columns
    iteration      one row for each thread along y of the block and of the grid, in turn
    row tile       VECS_PER_THREAD iterations: what a thread loads before it uses any of it

So a warp reads neighbouring vectors, and a thread's columns never change channel. If each sample
is a matrix of its own, channel tiles are numbered through all of them.

A sample that is no whole number of vectors begins and ends inside rows, which it shares with its
neighbours. The ragged variants for groups mask their elements out.
"""

from typing import NamedTuple

from ...formulas.intrinsics import GROUPED, acc_t, fast_div
from ...formulas.moments import (
    add_deviation,
    add_sums,
    extend_moments,
    no_deviations,
    no_sums,
    sums_of,
)
from ...formulas.structs import Acc, Deviations, Fusion, Moments
from ..block.epilogue import activation_backward, first_elements
from ..block.geometry import Rows, Tensor
from ..block.intrinsics import (
    ITEMSIZE,
    RAGGED,
    SAMPLED,
    VEC_SIZE,
    VECS_PER_THREAD,
    Registers,
    cuda,
    divmod_u32,
    element,
    i32,
    registers,
    unrolled,
    vector_index,
)
from ..block.load_store import CUT_SHORT, VectorRef, in_mask, load_signs, masked_out, prefetch_tile


class RowRange(NamedTuple):
    """The vectors that a thread owns in a channel tile: one in every few rows."""

    first: int  # its first row, counted through the samples
    stride: int
    vectors: int  # in a row
    own: int  # of those
    iterations: int
    last_mask: int  # the elements of its last vector
    # If samples share rows: the elements of the sample before its first vector, and from there on.
    before: int
    after: int


def sample_and_tile(rows: Rows, channel_tile: int) -> tuple[int, int]:
    """A channel tile's sample, and its number within that."""
    if SAMPLED and rows.samples > 1:
        sample, tile = divmod_u32(channel_tile, rows.tiles)
        return i32(sample), i32(tile)
    return i32(0), i32(channel_tile)


def own_vector(tile: int) -> int:
    """Which vector of each row this thread owns."""
    return i32(tile * cuda.blockDim.x + cuda.threadIdx.x)


def locate_rows(rows: Rows, channel_tile: int) -> RowRange:
    sample, tile = sample_and_tile(rows, channel_tile)
    own, stride = own_vector(tile), i32(cuda.gridDim.y * cuda.blockDim.y)
    row = i32(cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y)
    if RAGGED and GROUPED:
        return locate_shared_rows(rows, sample, row, own, stride)
    # Only its last vector can pass the end of the matrix.
    last = (row + (rows.iterations - 1) * stride) * rows.vectors + own
    last_mask = first_elements(VEC_SIZE) if last < rows.whole_vectors else i32(0)
    if RAGGED and last == rows.whole_vectors:
        last_mask = i32(first_elements(rows.tail) | CUT_SHORT)
    iterations = rows.iterations - (0 if last_mask else 1) if own < rows.vectors else 0
    first, last_mask = row + sample * rows.height, last_mask or first_elements(VEC_SIZE)
    vectors, iterations = i32(rows.vectors), i32(iterations)
    return RowRange(
        vector_index(first), stride, vectors, own, iterations, last_mask, i32(0), i32(0)
    )


def locate_shared_rows(rows: Rows, sample: int, row: int, own: int, stride: int) -> RowRange:
    size, vectors = rows.whole_vectors * VEC_SIZE + rows.tail, i32(rows.vectors)
    start_vector = vector_index(sample * size // VEC_SIZE)
    first = vector_index(start_vector // vector_index(vectors) + row)
    before = i32((first * vectors + own) * VEC_SIZE - sample * size)
    iterations = i32(rows.iterations if own < vectors else 0)
    return RowRange(first, stride, vectors, own, iterations, i32(0), before, i32(size - before))


def locate_row_tile(refs: Registers, own_rows: RowRange, row_tile: int) -> None:
    left = i32(own_rows.iterations - row_tile * VECS_PER_THREAD)
    own, length = vector_index(own_rows.own), vector_index(own_rows.vectors)
    for k in unrolled(VECS_PER_THREAD):
        mask = own_rows.last_mask if RAGGED and left == k + 1 else first_elements(VEC_SIZE)
        down = (row_tile * VECS_PER_THREAD + k) * own_rows.stride
        if RAGGED and GROUPED:
            moved = down * own_rows.vectors * VEC_SIZE
            earlier = first_elements(-own_rows.before - moved)
            mask = i32(first_elements(own_rows.after - moved) & ~earlier)
        row = vector_index(own_rows.first + down)
        refs[k] = VectorRef(own, row, length, mask if k < left else i32(0))


def prefetch_row_tile(tensor: Tensor, own_rows: RowRange, row_tile: int) -> None:
    refs = registers(VECS_PER_THREAD, masked_out())
    locate_row_tile(refs, own_rows, row_tile)
    prefetch_tile(tensor, refs)


def locate_channels(channels: Registers, rows: Rows, channel_tile: int) -> None:
    """The channel of each of this thread's columns, numbered through the samples."""
    unused, (sample, tile) = registers(VEC_SIZE, i32(0)), sample_and_tile(rows, channel_tile)
    locate_columns(channels, unused, own_vector(tile), rows.inner, rows.channels)
    for j in unrolled(VEC_SIZE):
        channels[j] = i32(channels[j] + sample * rows.channels)


def locate_columns(
    channels: Registers, repeats: Registers, vector: int, inner: int, count: int
) -> None:
    """For each element of a vector: its channel, of `count`, and which of that channel's columns it
    is.
    """
    if i32(inner) == 1 and count % VEC_SIZE == 0:  # the usual case, which needs no walk
        sample, channel = divmod_u32(vector * VEC_SIZE, count)
        for j in unrolled(VEC_SIZE):
            channels[j], repeats[j] = i32(channel + j), sample
        return
    plane, position = divmod_u32(vector * VEC_SIZE, inner)
    sample, channel = divmod_u32(plane, count)
    for j in unrolled(VEC_SIZE):
        channels[j], repeats[j] = channel, i32(sample * inner + position)
        position = i32(position + 1)
        if position == i32(inner):
            position, channel = i32(0), i32(channel + 1)
        if channel == i32(count):
            channel, sample = i32(0), i32(sample + 1)


def add_tile_moments(totals: Registers, xs: Registers, refs: Registers) -> None:
    if not RAGGED and refs[VECS_PER_THREAD - 1].mask:  # the usual case, which needs no masks
        for j in unrolled(VEC_SIZE):
            totals[j] = add_column(totals[j], xs, refs, j, True)
    elif refs[0].mask or (RAGGED and GROUPED):
        for j in unrolled(VEC_SIZE):
            totals[j] = add_column(totals[j], xs, refs, j, False)


def add_column(so_far: Moments, xs: Registers, refs: Registers, j: int, full: bool) -> Moments:
    """Welford's update, a row tile at a time: the deviations are from the mean so far."""
    # For every tile, since a branch would keep the columns' arithmetic from overlapping.
    first = first_pivot(xs, refs, j, full)
    pivot = so_far.mean if so_far.size else first
    size, sums = column_deviations(xs, refs, j, full, pivot)
    return extend_moments(so_far, pivot, size, sums) if not RAGGED or size else so_far


def first_pivot(xs: Registers, refs: Registers, j: int, full: bool) -> Acc:
    """The first row tile's pivot: its first value (shifted data) or, in float32, its rough mean.

    Deviations from one value are larger, and only float32 results can show their rounding.
    """
    # If the first row is masked out, the column starts a row later, or is empty.
    first = element(xs[0], j) if in_mask(refs[0], j) else element(xs[1], j)
    if ITEMSIZE != 4:
        return first
    size, sums = column_deviations(xs, refs, j, full, first)
    return first + fast_div(sums.total, max(size, acc_t(1)))


def column_deviations(
    xs: Registers, refs: Registers, j: int, full: bool, pivot: Acc
) -> tuple[Acc, Deviations]:
    """How many values the row tile has in column j, and their deviations."""
    size, sums = acc_t(0), no_deviations()
    for k in unrolled(VECS_PER_THREAD):
        if full or (refs[k].mask and in_mask(refs[k], j)):
            size += acc_t(1)
            sums = add_deviation(sums, element(xs[k], j), pivot)
    return size, sums


def add_tile_sums(
    totals: Registers,
    xs: Registers,
    dys: Registers,
    refs: Registers,
    forward: Registers,
    fusion: Fusion,
) -> None:
    """The row tile is summed apart first, which keeps the chain of additions short."""
    signs, dz = registers(VECS_PER_THREAD, i32(0)), registers(VEC_SIZE, acc_t(0))
    load_signs(signs, refs, fusion)
    sums = registers(VEC_SIZE, no_sums())
    for k in unrolled(VECS_PER_THREAD):
        if refs[k].mask:
            activation_backward(dz, xs[k], dys[k], signs[k], forward, fusion)
            for j in unrolled(VEC_SIZE):
                if in_mask(refs[k], j):
                    x = element(xs[k], j)
                    sums[j] = add_sums(sums[j], sums_of(x, dz[j], forward[j].centre))
    for j in unrolled(VEC_SIZE):
        totals[j] = add_sums(totals[j], sums[j])
