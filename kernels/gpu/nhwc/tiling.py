"""Tiles of the matrix that `Rows` describes: each lane of a tile is one column.

A thread owns WIDTH neighbouring columns, and a block's threads along x own a slab of them. Threads
and blocks along y take the rows in turn. One row for each is a step, and DEPTH steps are a band.
"""

from typing import NamedTuple

from ...formulas.intrinsics import real
from ...formulas.moments import add_sums, merge_moments, moments_about, no_moments, no_sums, sums_of
from ...formulas.structs import Fusion, Moments
from ..block.epilogue import first_lanes, undo_activation
from ..block.geometry import Rows
from ..block.intrinsics import (
    DEPTH,
    RAGGED,
    WIDTH,
    Registers,
    cuda,
    divide,
    lane,
    narrow,
    registers,
    unrolled,
    vector_index,
)
from ..block.load_store import CUT_SHORT, Spot, is_live, load_masks, nowhere, prefetch_tile


class Route(NamedTuple):
    """A thread's way down a slab."""

    first: int  # its first vector, counted from the start of the tensor
    stride: int
    steps: int
    last_live: int  # the lanes of its last vector


def own_vector(slab: int) -> int:
    """Which vector of each row this thread owns."""
    return narrow(slab * cuda.blockDim.x + cuda.threadIdx.x)


def locate_route(rows: Rows, slab: int) -> Route:
    stride = narrow(cuda.gridDim.y * cuda.blockDim.y) * rows.vectors
    row = narrow(cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y)
    first = row * rows.vectors + own_vector(slab)
    last = first + (rows.steps - 1) * stride  # only this step can reach the end of the tensor
    last_live = first_lanes(WIDTH) if last < rows.whole_vectors else narrow(0)
    if RAGGED and last == rows.whole_vectors:
        last_live = narrow(first_lanes(rows.last_lanes) | CUT_SHORT)
    steps = rows.steps - (0 if last_live else 1) if own_vector(slab) < rows.vectors else 0
    last_live = last_live or first_lanes(WIDTH)
    return Route(vector_index(first), vector_index(stride), narrow(steps), last_live)


def locate_band(spots: Registers, route: Route, band: int) -> None:
    left = narrow(route.steps - band * DEPTH)
    for k in unrolled(DEPTH):
        live = route.last_live if RAGGED and left == k + 1 else first_lanes(WIDTH)
        vector = route.first + (band * DEPTH + k) * route.stride
        spots[k] = Spot(vector_index(vector), live if k < left else narrow(0))


def prefetch_band(tensor: int, route: Route, band: int) -> None:
    spots = registers(DEPTH, nowhere())
    locate_band(spots, route, band)
    prefetch_tile(tensor, spots)


def locate_columns(
    channels: Registers, repeats: Registers, vector: int, inner: int, count: int
) -> None:
    """For each lane: which of `count` channels it belongs to, and which of its columns it is."""
    if narrow(inner) == 1 and count % WIDTH == 0:  # the usual case, which needs no walk
        sample, channel = divide(vector * WIDTH, count)
        for j in unrolled(WIDTH):
            channels[j], repeats[j] = narrow(channel + j), sample
        return
    plane, position = divide(vector * WIDTH, inner)
    sample, channel = divide(plane, count)
    for j in unrolled(WIDTH):
        channels[j], repeats[j] = channel, narrow(sample * inner + position)
        position = narrow(position + 1)
        if position == narrow(inner):
            position, channel = narrow(0), narrow(channel + 1)
        if channel == narrow(count):
            channel, sample = narrow(0), narrow(sample + 1)


def add_band_moments(totals: Registers, xs: Registers, spots: Registers) -> None:
    if not RAGGED and spots[DEPTH - 1].live:  # the usual case, which needs no masks
        for j in unrolled(WIDTH):
            totals[j] = merge_moments(totals[j], column_moments(xs, spots, j, True))
    elif spots[0].live:
        for j in unrolled(WIDTH):
            totals[j] = merge_moments(totals[j], column_moments(xs, spots, j, False))


def column_moments(xs: Registers, spots: Registers, j: int, full: bool) -> Moments:
    """One pass about the first value is enough for so few."""
    pivot, size, total, squares = lane(xs[0], j), real(1), real(0), real(0)
    for k in unrolled(DEPTH):
        if k and (full or (spots[k].live and is_live(spots[k], j))):
            deviation = lane(xs[k], j) - pivot
            size += real(1)
            total += deviation
            squares += deviation * deviation
    return moments_about(pivot, size, total, squares) if is_live(spots[0], j) else no_moments()


def add_band_sums(
    totals: Registers,
    xs: Registers,
    dys: Registers,
    spots: Registers,
    forward: Registers,
    fusion: Fusion,
) -> None:
    """The band is summed apart first, which keeps the chain of additions short."""
    masks, dz = registers(DEPTH, narrow(0)), registers(WIDTH, real(0))
    load_masks(masks, spots, fusion)
    sums = registers(WIDTH, no_sums())
    for k in unrolled(DEPTH):
        if spots[k].live:
            undo_activation(dz, xs[k], dys[k], masks[k], forward, fusion)
            for j in unrolled(WIDTH):
                if is_live(spots[k], j):
                    sums[j] = add_sums(sums[j], sums_of(lane(xs[k], j), dz[j], forward[j].centre))
    for j in unrolled(WIDTH):
        totals[j] = add_sums(totals[j], sums[j])
