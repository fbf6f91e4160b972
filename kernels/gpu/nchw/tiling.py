"""Tiles of channels-first data: all of a tile belongs to one channel."""

from ...formulas.intrinsics import load_scalar, quotient, real
from ...formulas.moments import add_sums, moments_about, no_moments, no_sums, sums_of
from ...formulas.structs import Coefficients, Fusion, Moments, Real, Sums
from ..block.epilogue import first_lanes, undo_activation
from ..block.geometry import Planes
from ..block.intrinsics import (
    CODE,
    DEPTH,
    RAGGED,
    WIDTH,
    Registers,
    count_lanes,
    cuda,
    lane,
    multiply_shift,
    narrow,
    registers,
    unrolled,
    vector_index,
)
from ..block.load_store import CUT_SHORT, Spot, is_live, load_masks


def locate_tile(spots: Registers, planes: Planes, channel: int, piece: int) -> None:
    """Neighbouring threads take neighbouring slots, so that a warp's accesses coalesce."""
    for k in unrolled(DEPTH):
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
    vector = vector_index(first_vector + in_plane)
    if RAGGED and live and vector == vector_index(planes.whole_vectors):
        live = narrow(live | CUT_SHORT)
    return Spot(vector, live if slot < narrow(planes.channel_slots) else narrow(0))


def first_value(x: int, planes: Planes, channel: int) -> Real:
    return real(load_scalar(x, channel * planes.inner, CODE))


def tile_moments(xs: Registers, spots: Registers, anchor: Real) -> Moments:
    """Two passes over the registers: a rough mean, then the deviations from it.

    `anchor` is any value of the channel. It makes the rough mean of a constant channel exact. The
    mean of a quarter of the values is near enough: it costs the second pass at most two bits.
    """
    sampled = DEPTH if RAGGED else DEPTH // 4
    sample_size = live_lanes(spots, sampled)
    if not sample_size:
        return no_moments()
    total, _ = deviations(xs, spots, anchor, sampled)
    pivot = anchor + quotient(total, sample_size)
    total, squares = deviations(xs, spots, pivot, DEPTH)
    return moments_about(pivot, live_lanes(spots, DEPTH), total, squares)


def live_lanes(spots: Registers, vectors: int) -> Real:
    lanes = narrow(0)
    for k in unrolled(DEPTH):
        if k < vectors:
            lanes = narrow(lanes + count_lanes(spots[k].live & first_lanes(WIDTH)))
    return real(lanes)


def deviations(xs: Registers, spots: Registers, pivot: Real, vectors: int) -> tuple[Real, Real]:
    """The sums of (x - pivot) and of its square, over the tile's first `vectors`."""
    total = squares = real(0)
    for k in unrolled(DEPTH):
        if k < vectors and spots[k].live:
            for j in unrolled(WIDTH):
                if is_live(spots[k], j):
                    deviation = lane(xs[k], j) - pivot
                    total += deviation
                    squares += deviation * deviation
    return total, squares


def tile_sums(
    xs: Registers, dys: Registers, spots: Registers, channel: Coefficients, fusion: Fusion
) -> Sums:
    """`channel` is the forward's coefficients."""
    sums, forward = no_sums(), registers(WIDTH, channel)
    masks, dz = registers(DEPTH, narrow(0)), registers(WIDTH, real(0))
    load_masks(masks, spots, fusion)
    for k in unrolled(DEPTH):
        if spots[k].live:
            undo_activation(dz, xs[k], dys[k], masks[k], forward, fusion)
            for j in unrolled(WIDTH):
                if is_live(spots[k], j):
                    sums = add_sums(sums, sums_of(lane(xs[k], j), dz[j], channel.centre))
    return sums
