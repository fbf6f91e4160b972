"""Training in one launch for channels-last data and for small planes.

A column of the grid is a team, and takes one slab of whole channels at a time. It reads the slab
from the bottom up and writes it from the top down. The rows read first wait in shared memory, the
band read last in registers, and any between are read again, newest first, mostly from the L2 cache.
"""

from typing import Any

from ...formulas.batch_norm import (
    affine_parameters,
    backward_coefficients,
    batch_statistics,
    forward_coefficients,
    recompute,
    save_batch,
    saved_moments,
    saved_statistics,
    track,
    write_parameter_gradients,
)
from ...formulas.intrinsics import RESIDUAL
from ...formulas.moments import add_sums, merge_moments, no_coefficients, no_moments, no_sums
from ...formulas.structs import Coefficients, Fusion, Gradients, Moments, Sums, Training
from ..block.geometry import SLAB_CHANNELS, Slabs
from ..block.intrinsics import (
    BLOCK_LANES,
    DEPTH,
    WIDTH,
    Registers,
    cuda,
    load_vector,
    load_vector_once,
    narrow,
    no_vector,
    prefetch_parameters,
    registers,
    shared,
    stash,
    strided,
    unrolled,
    unstash,
)
from ..block.load_store import load_spot, load_tile, nowhere, store_gradients, store_outputs
from ..block.pdl import take_turn
from ..block.reduce import (
    Combine,
    reduce_columns,
    spread,
    team_reduce_columns,
    thread_in_block,
    threads_in_block,
)
from ..kernel import kernel
from .multipass import locate_channels
from .tiling import (
    add_band_moments,
    add_band_sums,
    locate_band,
    locate_columns,
    locate_route,
    prefetch_band,
)


@kernel(vectors=8, access=("vector",), reduces=Moments, loads_residual=True, dynamic_smem=True)
def forward(x: int, y: int, fusion: Fusion, job: Training, mailbox: int, slabs: Slabs) -> None:
    rows = slabs.rows
    spots, xs = registers(DEPTH, nowhere()), registers(DEPTH, no_vector())
    prefetch_band(x, locate_route(rows, cuda.blockIdx.x), rows.bands - 1)
    take_turn()
    for slab in strided(cuda.blockIdx.x, slabs.total, cuda.gridDim.x):
        route = locate_route(rows, slab)
        totals = registers(WIDTH, no_moments())
        for bands_below in strided(0, rows.bands, 1):
            band = rows.bands - 1 - bands_below
            locate_band(spots, route, band)
            load_band(xs, x, spots, band, slabs)
            add_band_moments(totals, xs, spots)
            keep_band(xs, spots, band, slabs, 0)
        channel = own_channel(slabs, slab)
        prefetch_parameters(job.running, max(channel, 0))
        weight, bias = affine_parameters(max(channel, 0), job)
        if RESIDUAL:
            prefetch_band(fusion.residual, route, 0)
            prefetch_band(fusion.residual, route, 1)

        total = channel_total(totals, merge_moments, no_moments(), mailbox, slabs, slab)
        statistics = batch_statistics(total, weight, bias, job)
        own = registers(WIDTH, no_coefficients())
        share_coefficients(own, forward_coefficients(statistics), slabs)
        if channel >= 0 and cuda.blockIdx.y == 0:
            save_batch(channel, job.saved, statistics, total)

        for band in strided(0, rows.bands, 1):
            locate_band(spots, route, band)
            if band:
                fetch_band(xs, x, spots, band, slabs, 0)
            if RESIDUAL:
                prefetch_band(fusion.residual, route, band + 2)
            store_outputs(y, xs, spots, own, fusion)
    if cuda.blockIdx.y == 0:  # left until now, so that its dependent loads hold up no team
        for slab in strided(cuda.blockIdx.x, slabs.total, cuda.gridDim.x):
            channel = own_channel(slabs, slab)
            if channel >= 0:
                track(channel, saved_moments(channel, job.saved), job.running)


@kernel(vectors=4, access=("vector",), reduces=Sums, dynamic_smem=True)
def backward(
    x: int, dy: int, dx: int, fusion: Fusion, job: Gradients, mailbox: int, slabs: Slabs
) -> None:
    rows, spots = slabs.rows, registers(DEPTH, nowhere())
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    prefetch_band(x, locate_route(rows, cuda.blockIdx.x), rows.bands - 1)
    prefetch_band(dy, locate_route(rows, cuda.blockIdx.x), rows.bands - 1)
    take_turn()
    for slab in strided(cuda.blockIdx.x, slabs.total, cuda.gridDim.x):
        channels, forward = registers(WIDTH, narrow(0)), registers(WIDTH, no_coefficients())
        locate_channels(channels, rows, slab)
        for j in unrolled(WIDTH):
            forward[j] = recompute(channels[j], job.saved.address, fusion)
        route = locate_route(rows, slab)
        totals = registers(WIDTH, no_sums())
        for bands_below in strided(0, rows.bands, 1):
            band = rows.bands - 1 - bands_below
            locate_band(spots, route, band)
            load_band(xs, x, spots, band, slabs)
            load_band(dys, dy, spots, band, slabs)
            add_band_sums(totals, xs, dys, spots, forward, fusion)
            keep_band(xs, spots, band, slabs, 0)
            keep_band(dys, spots, band, slabs, 1)
        channel = own_channel(slabs, slab)
        statistics = saved_statistics(max(channel, 0), job.saved)

        total = channel_total(totals, add_sums, no_sums(), mailbox, slabs, slab)
        own = registers(WIDTH, no_coefficients())
        share_coefficients(own, backward_coefficients(total, statistics, job), slabs)
        if channel >= 0 and cuda.blockIdx.y == 0:
            write_parameter_gradients(channel, total, statistics, job)

        for j in unrolled(WIDTH):  # the same values, but now they need no registers of their own
            forward[j] = Coefficients(own[j].centre, own[j].scale, forward[j].shift, own[j].slope)
        for band in strided(0, rows.bands, 1):
            locate_band(spots, route, band)
            if band:
                fetch_band(xs, x, spots, band, slabs, 0)
                fetch_band(dys, dy, spots, band, slabs, 1)
            store_gradients(dx, xs, dys, spots, own, forward, fusion)


def load_band(tile: Registers, tensor: int, spots: Registers, band: int, slabs: Slabs) -> None:
    """What will stay on the chip need take no room in the L2 cache."""
    if band == 0 or band * DEPTH >= first_held(slabs):
        load_tile(tile, tensor, spots, load_vector_once)
    else:
        load_tile(tile, tensor, spots, load_vector)


def first_held(slabs: Slabs) -> int:
    return narrow(slabs.rows.steps - slabs.held)


def shelf(slot: int, slabs: Slabs, tensor: int) -> int:
    """Where in shared memory this thread keeps a held step of x (tensor 0) or dy (1)."""
    return narrow((tensor * slabs.held + slot) * threads_in_block() + thread_in_block())


def keep_band(tile: Registers, spots: Registers, band: int, slabs: Slabs, tensor: int) -> None:
    for k in unrolled(DEPTH):
        slot = narrow(band * DEPTH + k - first_held(slabs))
        if slot >= 0 and spots[k].live:
            stash(shelf(slot, slabs, tensor), tile[k])


def fetch_band(
    tile: Registers, address: int, spots: Registers, band: int, slabs: Slabs, tensor: int
) -> None:
    for k in unrolled(DEPTH):
        slot = narrow(band * DEPTH + k - first_held(slabs))
        if slot >= 0 and spots[k].live:
            tile[k] = unstash(shelf(slot, slabs, tensor))
        else:
            tile[k] = load_spot(address, spots[k], load_vector_once)


def own_channel(slabs: Slabs, slab: int) -> int:
    """The block's first threads each look after a channel of the slab; the others get -1."""
    channel = narrow(slab * slabs.channels + thread_in_block())
    mine = thread_in_block() < slabs.channels and channel < slabs.rows.channels
    return channel if mine else narrow(-1)


def channel_total(
    totals: Registers, combine: Combine, empty: Any, mailbox: int, slabs: Slabs, slab: int
) -> Any:
    """From each thread's column totals to the team's total for its `own_channel`. All call."""
    board = shared(BLOCK_LANES, empty)
    half = narrow((cuda.blockDim.y + 1) // 2)
    upper, first_of_lower = cuda.threadIdx.y < half, narrow(half * cuda.blockDim.x)
    # The board has room for half of the threads, so the others hand over their totals first.
    if not upper:
        for j in unrolled(WIDTH):
            board[spread((thread_in_block() - first_of_lower) * WIDTH + j)] = totals[j]
    cuda.syncthreads()
    if cuda.threadIdx.y + half < cuda.blockDim.y:
        for j in unrolled(WIDTH):
            totals[j] = combine(totals[j], board[spread(thread_in_block() * WIDTH + j)])
    cuda.syncthreads()

    channels, repeats = registers(WIDTH, narrow(0)), registers(WIDTH, narrow(0))
    locate_columns(channels, repeats, cuda.threadIdx.x, slabs.rows.inner, slabs.channels)
    if upper:
        for j in unrolled(WIDTH):
            row = cuda.threadIdx.y * slabs.repeats + repeats[j]
            board[spread(row * slabs.channels + channels[j])] = totals[j]
    reduce_columns(board, narrow(half * slabs.repeats), narrow(slabs.channels), combine, empty)
    if cuda.gridDim.y > 1:
        team_reduce_columns(board, narrow(slabs.channels), combine, empty, mailbox, slab)
    return board[spread(thread_in_block())] if thread_in_block() < slabs.channels else empty


def share_coefficients(own: Registers, of_own_channel: Coefficients, slabs: Slabs) -> None:
    """Give each thread the coefficients of its columns. All call."""
    table = shared(SLAB_CHANNELS, of_own_channel)
    if thread_in_block() < slabs.channels:
        table[spread(thread_in_block())] = of_own_channel
    channels, unused = registers(WIDTH, narrow(0)), registers(WIDTH, narrow(0))
    locate_columns(channels, unused, cuda.threadIdx.x, slabs.rows.inner, slabs.channels)
    cuda.syncthreads()
    for j in unrolled(WIDTH):
        own[j] = table[spread(channels[j])]
