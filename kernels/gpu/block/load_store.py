"""A tile is the DEPTH vectors that a thread holds at a time. This loads and stores tiles.

Every access is an aligned vector, even where the data is not. A 7x7 plane is covered by the vectors
that it touches, and a mask says which of their lanes are its own.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...formulas.intrinsics import RESIDUAL, real
from ...formulas.structs import Fusion
from .epilogue import first_lanes, gradient_vector, output_vector, undo_activation
from .geometry import VECTOR_BYTES
from .intrinsics import (
    DEPTH,
    ITEMSIZE,
    RAGGED,
    VECTOR_SIZE,
    WIDTH,
    Registers,
    Vector,
    load_byte,
    load_lanes,
    load_vector_once,
    narrow,
    no_vector,
    pack,
    prefetch,
    registers,
    store_bits,
    store_byte,
    store_lanes,
    store_vector,
    unrolled,
    vector_index,
)

Load = Callable[[int], Vector]

CUT_SHORT = 1 << 8  # in `Spot.live`: the tensor ends inside this vector


class Spot(NamedTuple):
    """Where one vector of a tile lies."""

    vector: int  # counted from the start of the tensor
    live: int  # the lanes that are this thread's; 0 if the tile has no such vector


def nowhere() -> Spot:
    return Spot(vector_index(0), narrow(0))


def address_of(tensor: int, spot: Spot) -> int:
    return tensor + spot.vector * VECTOR_SIZE


def is_live(spot: Spot, j: int) -> bool:
    """For a spot that has some live lanes."""
    return not RAGGED or spot.live & (1 << j) != 0


def is_whole(spot: Spot) -> bool:
    """For a spot that has some live lanes."""
    return not RAGGED or spot.live == first_lanes(WIDTH)


def load_spot(tensor: int, spot: Spot, load: Load) -> Vector:
    """Zeros, for a spot that is nowhere."""
    if RAGGED and spot.live & CUT_SHORT:
        return load_lanes(address_of(tensor, spot), spot.live)
    return load(address_of(tensor, spot)) if spot.live else no_vector()


def store_spot(tensor: int, spot: Spot, vector: Vector) -> None:
    if is_whole(spot):
        store_vector(address_of(tensor, spot), vector)
    else:
        store_lanes(address_of(tensor, spot), vector, spot.live)


def load_tile(tile: Registers, tensor: int, spots: Registers, load: Load) -> None:
    for k in unrolled(DEPTH):
        tile[k] = load_spot(tensor, spots[k], load)


def prefetch_tile(tensor: int, spots: Registers) -> None:
    for k in unrolled(DEPTH):
        if spots[k].live:
            prefetch(address_of(tensor, spots[k]))


def store_outputs(
    y: int, xs: Registers, spots: Registers, coefficients: Registers, fusion: Fusion
) -> None:
    residuals = registers(DEPTH, no_vector())
    if RESIDUAL:
        load_tile(residuals, fusion.residual, spots, load_vector_once)
    for k in unrolled(DEPTH):
        if spots[k].live:
            output, passed = output_vector(xs[k], residuals[k], coefficients, fusion)
            store_spot(y, spots[k], output)
            if RESIDUAL and fusion.mask:
                store_mask(fusion.mask, spots[k], passed)


def store_gradients(
    dx: int,
    xs: Registers,
    dys: Registers,
    spots: Registers,
    coefficients: Registers,
    forward: Registers,
    fusion: Fusion,
) -> None:
    masks, dz = registers(DEPTH, narrow(0)), registers(WIDTH, real(0))
    load_masks(masks, spots, fusion)
    for k in unrolled(DEPTH):
        if spots[k].live:
            undo_activation(dz, xs[k], dys[k], masks[k], forward, fusion)
            store_spot(dx, spots[k], gradient_vector(xs[k], dz, coefficients))
            if RESIDUAL:
                store_spot(fusion.residual, spots[k], pack(dz))


# The mask that a forward with a residual leaves has a byte for every 16 bytes of the tensor, and
# in it a bit for each element. That holds for every plan, so the backward may take another.


def store_mask(mask: int, spot: Spot, passed: int) -> None:
    byte, bit = mask_position(spot)
    if WIDTH > 1 and is_whole(spot):
        store_byte(mask + byte, passed)
    else:  # other threads have the rest of the byte
        store_bits(mask + byte, passed << bit, (spot.live & first_lanes(WIDTH)) << bit)


def load_masks(masks: Registers, spots: Registers, fusion: Fusion) -> None:
    for k in unrolled(DEPTH):
        if RESIDUAL and fusion.mask and spots[k].live:
            byte, bit = mask_position(spots[k])
            masks[k] = narrow(load_byte(fusion.mask + byte) >> bit)


def mask_position(spot: Spot) -> tuple[int, int]:
    offset = address_of(0, spot)
    return offset // VECTOR_BYTES, offset % VECTOR_BYTES // ITEMSIZE
