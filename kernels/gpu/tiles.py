"""A tile is the DEPTH vectors of one channel that a thread of a planar kernel holds in registers.

Every access is an aligned vector, even where planes are not. A 7x7 plane is covered by the vectors
that it touches, and a mask says which of their lanes are its own.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..formulas import add_sums, moments_about, no_moments, no_sums, sums_of
from ..records import Coefficients, Moments, Real, Sums
from ..target import load_scalar, quotient, real
from .geometry import Planes
from .holes import (
    CODE,
    DEPTH,
    RAGGED,
    VECTOR_SIZE,
    WIDTH,
    Registers,
    Vector,
    count_lanes,
    cuda,
    lane,
    load_lanes,
    multiply_shift,
    narrow,
    no_vector,
    registers,
    store_lanes,
    store_vector,
    vector_index,
)
from .vectors import first_lanes, gradient_vector, normalized_vector

Load = Callable[[int], Vector]


class Spot(NamedTuple):
    """Where one vector of a tile lies."""

    vector: int  # counted from the start of the tensor
    live: int  # the lanes that belong to the channel: none, past its end


def nowhere() -> Spot:
    return Spot(vector_index(0), narrow(0))


def locate_tile(spots: Registers, planes: Planes, channel: int, piece: int) -> None:
    """Neighbouring threads take neighbouring slots, so that a warp's accesses coalesce."""
    for k in range(DEPTH):
        slot = narrow((piece * DEPTH + k) * cuda.blockDim.x + cuda.threadIdx.x)
        spots[k] = locate(planes, channel, slot)


def locate(planes: Planes, channel: int, slot: int) -> Spot:
    sample = multiply_shift(slot, planes.multiplier, planes.shift)
    plane = vector_index(sample * planes.channels + channel)
    in_plane = narrow(slot - sample * planes.slots)
    first_vector, live = plane * planes.slots, first_lanes(WIDTH)
    if RAGGED:
        start = plane * narrow(planes.inner)
        first_vector = start // WIDTH
        position = narrow(in_plane * WIDTH - start % WIDTH)  # of lane 0 in the plane
        live = narrow(first_lanes(planes.inner - position) & ~first_lanes(-position))
    inside = slot < narrow(planes.channel_slots)
    return Spot(vector_index(first_vector + in_plane), live if inside else narrow(0))


def address_of(tensor: int, spot: Spot) -> int:
    return tensor + spot.vector * VECTOR_SIZE


def is_live(spot: Spot, j: int) -> bool:
    """For a spot that has some live lanes."""
    return not RAGGED or spot.live & (1 << j) != 0


def load_tile(tile: Registers, tensor: int, planes: Planes, spots: Registers, load: Load) -> None:
    for k in range(DEPTH):
        spot = spots[k]
        tile[k] = no_vector()
        if RAGGED and spot.vector == vector_index(planes.whole_vectors):  # the tensor ends in it
            tile[k] = load_lanes(address_of(tensor, spot), spot.live)
        elif spot.live:
            tile[k] = load(address_of(tensor, spot))


def store_spot(tensor: int, spot: Spot, vector: Vector) -> None:
    if RAGGED and spot.live != first_lanes(WIDTH):
        store_lanes(address_of(tensor, spot), vector, spot.live)
    else:
        store_vector(address_of(tensor, spot), vector)


def first_value(x: int, planes: Planes, channel: int) -> Real:
    return real(load_scalar(x, channel * planes.inner, CODE))


def tile_moments(xs: Registers, spots: Registers, anchor: Real) -> Moments:
    """Two passes over the registers: a rough mean, then the deviations from it.

    `anchor` is any value of the channel. It makes the rough mean of a constant channel exact.
    """
    lanes = narrow(0)
    for k in range(DEPTH):
        lanes = narrow(lanes + count_lanes(spots[k].live))
    if not lanes:
        return no_moments()
    size = real(lanes)
    total, _ = deviations(xs, spots, anchor)
    pivot = anchor + quotient(total, size)
    total, squares = deviations(xs, spots, pivot)
    return moments_about(pivot, size, total, squares)


def deviations(xs: Registers, spots: Registers, pivot: Real) -> tuple[Real, Real]:
    """The sums of (x - pivot) and of its square."""
    total = squares = real(0)
    for k in range(DEPTH):
        if spots[k].live:
            for j in range(WIDTH):
                if is_live(spots[k], j):
                    deviation = lane(xs[k], j) - pivot
                    total += deviation
                    squares += deviation * deviation
    return total, squares


def tile_sums(xs: Registers, dys: Registers, spots: Registers, mean: Real) -> Sums:
    sums = no_sums()
    for k in range(DEPTH):
        if spots[k].live:
            for j in range(WIDTH):
                if is_live(spots[k], j):
                    sums = add_sums(sums, sums_of(lane(xs[k], j), lane(dys[k], j), mean))
    return sums


def store_normalized(y: int, xs: Registers, spots: Registers, channel: Coefficients) -> None:
    coefficients = registers(WIDTH, channel)
    for k in range(DEPTH):
        if spots[k].live:
            store_spot(y, spots[k], normalized_vector(xs[k], coefficients))


def store_gradient(
    dx: int, xs: Registers, dys: Registers, spots: Registers, channel: Coefficients
) -> None:
    coefficients = registers(WIDTH, channel)
    for k in range(DEPTH):
        if spots[k].live:
            store_spot(dx, spots[k], gradient_vector(xs[k], dys[k], coefficients))
