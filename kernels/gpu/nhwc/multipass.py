"""The four passes for channels-last data and for small planes. No block waits for another.

A block takes one slab, and some of its rows.
"""

from typing import Any

from ...formulas.batch_norm import forward_beside, recompute
from ...formulas.intrinsics import load_record, store_record
from ...formulas.moments import add_sums, merge_moments, no_coefficients, no_moments, no_sums
from ...formulas.structs import Fusion, Moments, Partials, Sums
from ..block.geometry import Rows
from ..block.intrinsics import (
    BLOCK_LANES,
    DEPTH,
    WIDTH,
    Registers,
    await_previous,
    cuda,
    divide,
    load_vector,
    load_vector_once,
    narrow,
    no_vector,
    registers,
    shared,
    strided,
    unrolled,
)
from ..block.load_store import load_tile, nowhere, store_gradients, store_outputs
from ..block.pdl import take_turn
from ..block.reduce import Combine, reduce_columns, spread, thread_in_block
from ..kernel import kernel
from .tiling import (
    add_band_moments,
    add_band_sums,
    locate_band,
    locate_columns,
    locate_route,
    own_vector,
    prefetch_band,
)


@kernel(vectors=8, reduces=Moments, fuses=False)
def moments(x: int, partials: Partials, rows: Rows) -> None:
    spots, xs = registers(DEPTH, nowhere()), registers(DEPTH, no_vector())
    totals, route = registers(WIDTH, no_moments()), locate_route(rows, cuda.blockIdx.x)
    prefetch_band(x, route, 0)
    prefetch_band(x, route, 1)
    take_turn()
    for band in strided(0, rows.bands, 1):
        locate_band(spots, route, band)
        load_tile(xs, x, spots, load_vector)
        add_band_moments(totals, xs, spots)
    store_partials(totals, merge_moments, no_moments(), partials, rows)


@kernel(vectors=4, reduces=Sums)
def gradient_sums(
    x: int, dy: int, means: int, fusion: Fusion, partials: Partials, rows: Rows
) -> None:
    spots, channels = registers(DEPTH, nowhere()), registers(WIDTH, narrow(0))
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    totals, forward = registers(WIDTH, no_sums()), registers(WIDTH, no_coefficients())
    locate_channels(channels, rows, cuda.blockIdx.x)
    route = locate_route(rows, cuda.blockIdx.x)
    take_turn()
    for j in unrolled(WIDTH):
        forward[j] = recompute(channels[j], means, fusion)
    for band in strided(0, rows.bands, 1):
        locate_band(spots, route, band)
        load_tile(xs, x, spots, load_vector)
        load_tile(dys, dy, spots, load_vector)
        add_band_sums(totals, xs, dys, spots, forward, fusion)
    store_partials(totals, add_sums, no_sums(), partials, rows)


@kernel(vectors=8, loads_residual=True)
def normalize(x: int, y: int, coefficients: int, fusion: Fusion, rows: Rows) -> None:
    spots, xs = registers(DEPTH, nowhere()), registers(DEPTH, no_vector())
    channels, own = registers(WIDTH, narrow(0)), registers(WIDTH, no_coefficients())
    locate_channels(channels, rows, cuda.blockIdx.x)
    route = locate_route(rows, cuda.blockIdx.x)
    prefetch_band(x, route, 0)
    await_previous()
    for j in unrolled(WIDTH):
        own[j] = load_record(coefficients, channels[j], own[j])
    for band in strided(0, rows.bands, 1):
        locate_band(spots, route, band)
        load_tile(xs, x, spots, load_vector_once)
        store_outputs(y, xs, spots, own, fusion)


@kernel(vectors=4)
def input_gradient(x: int, dy: int, dx: int, coefficients: int, fusion: Fusion, rows: Rows) -> None:
    spots, channels = registers(DEPTH, nowhere()), registers(WIDTH, narrow(0))
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    own, forward = registers(WIDTH, no_coefficients()), registers(WIDTH, no_coefficients())
    locate_channels(channels, rows, cuda.blockIdx.x)
    route = locate_route(rows, cuda.blockIdx.x)
    prefetch_band(x, route, 0)
    prefetch_band(dy, route, 0)
    await_previous()
    for j in unrolled(WIDTH):
        own[j] = load_record(coefficients, channels[j], own[j])
        forward[j] = forward_beside(own[j], channels[j], fusion)
    for band in strided(0, rows.bands, 1):
        locate_band(spots, route, band)
        load_tile(xs, x, spots, load_vector_once)
        load_tile(dys, dy, spots, load_vector_once)
        store_gradients(dx, xs, dys, spots, own, forward, fusion)


def locate_channels(channels: Registers, rows: Rows, slab: int) -> None:
    unused = registers(WIDTH, narrow(0))
    locate_columns(channels, unused, own_vector(slab), rows.inner, rows.channels)


def store_partials(
    totals: Registers, combine: Combine, empty: Any, partials: Partials, rows: Rows
) -> None:
    """Reduce each of the block's columns, and store it as one part of its channel."""
    board, columns = shared(BLOCK_LANES, empty), narrow(cuda.blockDim.x * WIDTH)
    for j in unrolled(WIDTH):
        board[spread(thread_in_block() * WIDTH + j)] = totals[j]
    reduce_columns(board, cuda.blockDim.y, columns, combine, empty)
    for own in strided(thread_in_block(), columns, cuda.blockDim.x * cuda.blockDim.y):
        column = cuda.blockIdx.x * columns + own
        if column < rows.vectors * WIDTH:
            store_record(partials.address, partial_index(rows, column), board[spread(own)])


def partial_index(rows: Rows, column: int) -> int:
    own_parts = cuda.blockIdx.y * rows.vectors * WIDTH
    if rows.inner == 1:
        return own_parts + column
    plane, position = divide(column, rows.inner)
    sample, channel = divide(plane, rows.channels)
    return own_parts + (sample * rows.inner + position) * rows.channels + channel
