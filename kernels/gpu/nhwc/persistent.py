"""Training in one launch for NHWC data: persistent kernels, whose data waits on the chip.

tiling.py describes the matrix. A block group is the blocks with one blockIdx.x. It takes one
channel tile at a time, in three phases: reduce the rows, exchange the blocks' totals, write the
rows.

The grid has at most one block for each SM, and is launched cooperatively if a group has several, so
all are resident. A group's blocks take the same tiles in the same order, publish before they poll,
and never reuse a slot of `partials`. So none waits for ever.

A thread reduces its row tiles from the first to the last, and writes them from the last to the
first. on_chip.py says where they wait in between: a block takes all of an SM's registers and shared
memory for that. While the blocks exchange totals, the start of the next channel tile is prefetched.
"""

from typing import Any

from ...formulas.batch_norm import (
    affine_parameters,
    backward_coefficients,
    batch_statistics,
    finish_running,
    forward_coefficients,
    recompute_forward,
    save_batch,
    saved_statistics,
    start_running,
    write_parameter_gradients,
)
from ...formulas.intrinsics import RESIDUAL
from ...formulas.moments import no_coefficients, no_moments, no_sums
from ...formulas.structs import (
    STATISTICS_ROWS,
    Address,
    BackwardParams,
    Coefficients,
    Fusion,
    Moments,
    OldRunning,
    StatsPtr,
    Sums,
    TrainParams,
)
from ..block.exchange import exchange_column
from ..block.geometry import LOOKAHEAD, TILE_CHANNELS, ChannelTiles
from ..block.intrinsics import (
    ACC_BYTES,
    HELD_VECS,
    SMEM_RECORDS,
    VEC_SIZE,
    VECS_PER_THREAD,
    Registers,
    cuda,
    i32,
    no_vector,
    prefetch,
    prefetch_parameters,
    range32,
    registers,
    shared,
    unrolled,
)
from ..block.load_store import masked_out, store_gradients, store_outputs
from ..block.pdl import pdl_wait_then_release
from ..block.reduce import (
    TotalOf,
    reduce_columns,
    swizzle,
    thread_in_block,
    total_moments,
    total_sums,
)
from ..kernel import kernel
from .on_chip import DY, X, read_row_tile, reread_row_tile, start_copy
from .tiling import (
    add_tile_moments,
    add_tile_sums,
    locate_channels,
    locate_columns,
    locate_row_tile,
    locate_rows,
    prefetch_row_tile,
)


@kernel(
    vectors=8,
    access=("vector",),
    registers=255,
    reduces=Moments,
    dynamic_smem=True,
    persistent=True,
)
def forward(
    x: Address,
    y: Address,
    fusion: Fusion,
    params: TrainParams,
    partials: Address,
    tiling: ChannelTiles,
) -> None:
    """y = activation((x - mean) * invstd * weight + bias + residual), with the batch's statistics.

    A block owns a share of the rows of its group's channel tile. A thread owns VEC_SIZE columns of
    every few rows, and keeps Moments for each column; the block's first threads also finalize a
    channel each.

    Reads x, the weight, the bias and any residual. Writes y, the saved and the running statistics,
    and after a residual the sign mask. Blocks exchange Moments through `partials`, which starts
    cleared.
    """
    rows, refs = tiling.rows, registers(VECS_PER_THREAD, masked_out())
    xs = registers(VECS_PER_THREAD, no_vector())
    prefetch_channel_tile(x, tiling, cuda.blockIdx.x, 1)
    prefetch_parameters(params, max(own_channel(tiling, cuda.blockIdx.x), 0))
    pdl_wait_then_release()
    for channel_tile in range32(cuda.blockIdx.x, tiling.tile_count, cuda.gridDim.x):
        # Load the parameters first: a later load would queue behind the tensor's.
        channel, old = own_channel(tiling, channel_tile), OldRunning(0.0, 0.0, 0.0)
        saves = channel >= 0 and cuda.blockIdx.y == 0
        if saves:
            old = start_running(channel, params.running)
        weight, bias = affine_parameters(max(channel, 0), params)

        # Reduce.
        own_rows, held_xs = locate_rows(rows, channel_tile), registers(HELD_VECS, no_vector())
        totals = registers(VEC_SIZE, no_moments())
        for row_tile in range32(0, LOOKAHEAD, 1):
            start_copy(x, own_rows, row_tile, tiling, X)
        for row_tile in range32(0, rows.row_tiles, 1):
            locate_row_tile(refs, own_rows, row_tile)
            read_row_tile(xs, held_xs, x, own_rows, row_tile, tiling, X)
            add_tile_moments(totals, xs, refs)
        if RESIDUAL:
            for tiles_above in range32(0, min(LOOKAHEAD, rows.row_tiles), 1):
                prefetch_row_tile(fusion.residual, own_rows, rows.row_tiles - 1 - tiles_above)
        next_tile = i32(channel_tile + cuda.gridDim.x)
        if next_tile < tiling.tile_count:
            prefetch_channel_tile(x, tiling, next_tile, LOOKAHEAD)
            prefetch_parameters(params, max(own_channel(tiling, next_tile), 0))

        # Exchange.
        total = channel_total(totals, total_moments, no_moments(), partials, tiling, channel_tile)
        statistics = batch_statistics(total, weight, bias, params)
        coeffs = registers(VEC_SIZE, no_coefficients())
        share_coefficients(coeffs, forward_coefficients(statistics), tiling)
        if saves:
            save_batch(channel, params.saved, statistics, total)
            finish_running(channel, total, params.running, old)

        # Write.
        for tiles_above in range32(0, rows.row_tiles, 1):
            row_tile = i32(rows.row_tiles - 1 - tiles_above)
            locate_row_tile(refs, own_rows, row_tile)
            reread_row_tile(xs, held_xs, x, own_rows, row_tile, tiling, X)
            if RESIDUAL and row_tile >= LOOKAHEAD:
                prefetch_row_tile(fusion.residual, own_rows, row_tile - LOOKAHEAD)
            store_outputs(y, xs, refs, coeffs, fusion)


@kernel(
    vectors=4, access=("vector",), registers=255, reduces=Sums, dynamic_smem=True, persistent=True
)
def backward(
    x: Address,
    dy: Address,
    dx: Address,
    fusion: Fusion,
    params: BackwardParams,
    partials: Address,
    tiling: ChannelTiles,
) -> None:
    """dx, dweight and dbias. With dz the gradient at the activation's input, for each channel:

        dbias   = sum(dz)
        dweight = sum(dz * (x - mean)) * invstd
        dx      = (dz - dbias / count - (x - mean) * invstd * dweight / (count - ddof))
                  * weight * invstd

    A block owns a share of the rows of its group's channel tile. A thread owns VEC_SIZE columns of
    every few rows, and keeps both sums for each column; the block's first threads also finalize a
    channel each.

    Reads x, dy, the saved statistics and any sign mask. Writes dx, dweight, dbias, and dz as the
    residual's gradient. Blocks exchange Sums through `partials`, which starts cleared.
    """
    rows, refs = tiling.rows, registers(VECS_PER_THREAD, masked_out())
    xs, dys = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    prefetch_channel_tile(x, tiling, cuda.blockIdx.x, 1)
    prefetch_channel_tile(dy, tiling, cuda.blockIdx.x, 1)
    prefetch_statistics(params.saved, own_channel(tiling, cuda.blockIdx.x))
    pdl_wait_then_release()
    for channel_tile in range32(cuda.blockIdx.x, tiling.tile_count, cuda.gridDim.x):
        # Reduce.
        own_rows, totals = locate_rows(rows, channel_tile), registers(VEC_SIZE, no_sums())
        held_xs, held_dys = registers(HELD_VECS, no_vector()), registers(HELD_VECS, no_vector())
        for row_tile in range32(0, LOOKAHEAD, 1):
            start_copy(x, own_rows, row_tile, tiling, X)
            start_copy(dy, own_rows, row_tile, tiling, DY)
        channel = own_channel(tiling, channel_tile)
        statistics = saved_statistics(max(channel, 0), params.saved)
        channels, fwd_coeffs = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, no_coefficients())
        locate_channels(channels, rows, channel_tile)
        for j in unrolled(VEC_SIZE):
            fwd_coeffs[j] = recompute_forward(channels[j], params.saved.address, fusion)
        for row_tile in range32(0, rows.row_tiles, 1):
            locate_row_tile(refs, own_rows, row_tile)
            read_row_tile(xs, held_xs, x, own_rows, row_tile, tiling, X)
            read_row_tile(dys, held_dys, dy, own_rows, row_tile, tiling, DY)
            add_tile_sums(totals, xs, dys, refs, fwd_coeffs, fusion)
        next_tile = i32(channel_tile + cuda.gridDim.x)
        if next_tile < tiling.tile_count:
            prefetch_channel_tile(x, tiling, next_tile, LOOKAHEAD)
            prefetch_channel_tile(dy, tiling, next_tile, LOOKAHEAD)
            prefetch_statistics(params.saved, own_channel(tiling, next_tile))

        # Exchange.
        total = channel_total(totals, total_sums, no_sums(), partials, tiling, channel_tile)
        coeffs = registers(VEC_SIZE, no_coefficients())
        share_coefficients(coeffs, backward_coefficients(total, statistics, params), tiling)
        if channel >= 0 and cuda.blockIdx.y == 0:
            write_parameter_gradients(channel, total, statistics, params)

        # Write. Both sets hold the same centre and scale, and the forward's slope is unused. So
        # sharing them changes no result, but it frees registers.
        for j in unrolled(VEC_SIZE):
            fwd_coeffs[j] = Coefficients(
                coeffs[j].centre, coeffs[j].scale, fwd_coeffs[j].shift, coeffs[j].slope
            )
        for tiles_above in range32(0, rows.row_tiles, 1):
            row_tile = i32(rows.row_tiles - 1 - tiles_above)
            locate_row_tile(refs, own_rows, row_tile)
            reread_row_tile(xs, held_xs, x, own_rows, row_tile, tiling, X)
            reread_row_tile(dys, held_dys, dy, own_rows, row_tile, tiling, DY)
            store_gradients(dx, xs, dys, refs, coeffs, fwd_coeffs, fusion)


def prefetch_channel_tile(
    tensor: Address, tiling: ChannelTiles, channel_tile: int, row_tiles: int
) -> None:
    """Keeps memory busy while the block waits: for the kernel ahead, or for its group."""
    own_rows = locate_rows(tiling.rows, channel_tile)
    for row_tile in range32(0, row_tiles, 1):
        prefetch_row_tile(tensor, own_rows, row_tile)


def prefetch_statistics(saved: StatsPtr, channel: int) -> None:
    if channel >= 0:
        for row in unrolled(STATISTICS_ROWS):
            prefetch(saved.address + row * saved.pitch + channel * ACC_BYTES)


def own_channel(tiling: ChannelTiles, channel_tile: int) -> int:
    """The channel that this thread finalizes: one each for the block's first threads, else -1."""
    channel = i32(channel_tile * tiling.channels_per_tile + thread_in_block())
    mine = thread_in_block() < tiling.channels_per_tile and channel < tiling.rows.channels
    return channel if mine else i32(-1)


def channel_total(
    totals: Registers,
    total_of: TotalOf,
    empty: Any,
    partials: Address,
    tiling: ChannelTiles,
    channel_tile: int,
) -> Any:
    """From each thread's column totals to the group's total for its `own_channel`. All call.

    The totals make a matrix with a column for each channel, which is reduced in shared memory, and
    then across the group's blocks.
    """
    smem, columns = shared(SMEM_RECORDS, empty), i32(tiling.channels_per_tile)
    channels, repeats = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, i32(0))
    locate_columns(channels, repeats, cuda.threadIdx.x, tiling.rows.inner, columns)
    for j in unrolled(VEC_SIZE):
        row = cuda.threadIdx.y * tiling.columns_per_channel + repeats[j]
        smem[swizzle(row * columns + channels[j])] = totals[j]
    reduce_columns(
        smem, i32(cuda.blockDim.y * tiling.columns_per_channel), columns, total_of, empty
    )
    if thread_in_block() >= columns:
        return empty
    total = smem[swizzle(thread_in_block())]
    if cuda.gridDim.y == 1:
        return total
    first = i32(channel_tile * cuda.gridDim.y * columns + thread_in_block())
    return exchange_column(total, total_of, empty, partials, first, columns, i32(tiling.fan_in))


def share_coefficients(
    coeffs: Registers, of_own_channel: Coefficients, tiling: ChannelTiles
) -> None:
    """Broadcast each channel's coefficients to the threads that own its columns. All call."""
    table = shared(TILE_CHANNELS, of_own_channel)
    if thread_in_block() < tiling.channels_per_tile:
        table[swizzle(thread_in_block())] = of_own_channel
    channels, unused = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, i32(0))
    locate_columns(channels, unused, cuda.threadIdx.x, tiling.rows.inner, tiling.channels_per_tile)
    cuda.syncthreads()
    for j in unrolled(VEC_SIZE):
        coeffs[j] = table[swizzle(channels[j])]
