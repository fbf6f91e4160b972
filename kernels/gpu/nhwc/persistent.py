"""Training in one launch for NHWC data: persistent kernels, whose data waits on the chip.

tiling.py describes the matrix. A block group is the blocks with one blockIdx.x. It takes one
channel tile at a time, in three phases: reduce the rows, exchange the blocks' totals, write the
rows.

The grid has at most one block for each SM, and is launched cooperatively if a group has several, so
all are resident. A group's blocks take the same tiles in the same order, publish before they poll,
and never reuse a slot of `partials`. So none waits for ever.

A thread reads its row tiles from the last to the first, and writes them from the first to the last.
In between they wait here:

    row tile 0               in registers, since it was read last
    the last `cached_rows`   in dynamic shared memory
    any rows between         nowhere: they are read again, most recent first, mostly from L2
"""

from typing import Any

from ...formulas.batch_norm import (
    affine_parameters,
    backward_coefficients,
    batch_statistics,
    forward_coefficients,
    recompute_forward,
    save_batch,
    saved_moments,
    saved_statistics,
    update_running,
    write_parameter_gradients,
)
from ...formulas.intrinsics import RESIDUAL
from ...formulas.moments import add_sums, merge_moments, no_coefficients, no_moments, no_sums
from ...formulas.structs import (
    Address,
    BackwardParams,
    Coefficients,
    Fusion,
    Moments,
    Sums,
    TrainParams,
)
from ..block.geometry import TILE_CHANNELS, ChannelTiles
from ..block.intrinsics import (
    SMEM_RECORDS,
    VEC_SIZE,
    VECS_PER_THREAD,
    Registers,
    cuda,
    i32,
    ld_cg,
    ld_cs,
    ld_shared,
    no_vector,
    prefetch_parameters,
    range32,
    registers,
    shared,
    st_shared,
    unrolled,
)
from ..block.load_store import load_ref, load_tile, masked_out, store_gradients, store_outputs
from ..block.pdl import pdl_wait_then_release
from ..block.reduce import (
    Combine,
    group_reduce_columns,
    reduce_columns,
    swizzle,
    thread_in_block,
    threads_in_block,
)
from ..kernel import kernel
from .tiling import (
    add_tile_moments,
    add_tile_sums,
    locate_channels,
    locate_columns,
    locate_row_tile,
    locate_rows,
    prefetch_row_tile,
)

X, DY = 0, 1  # the tensors that are cached in shared memory, in order


@kernel(vectors=8, access=("vector",), reduces=Moments, loads_residual=True, dynamic_smem=True)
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
    rows = tiling.rows
    refs, xs = registers(VECS_PER_THREAD, masked_out()), registers(VECS_PER_THREAD, no_vector())
    prefetch_row_tile(x, locate_rows(rows, cuda.blockIdx.x), rows.row_tiles - 1)
    pdl_wait_then_release()
    for channel_tile in range32(cuda.blockIdx.x, tiling.tile_count, cuda.gridDim.x):
        own_rows = locate_rows(rows, channel_tile)
        totals = registers(VEC_SIZE, no_moments())
        for tiles_below in range32(0, rows.row_tiles, 1):
            row_tile = rows.row_tiles - 1 - tiles_below
            locate_row_tile(refs, own_rows, row_tile)
            load_row_tile(xs, x, refs, row_tile, tiling)
            add_tile_moments(totals, xs, refs)
            cache_row_tile(xs, refs, row_tile, tiling, X)
        channel = own_channel(tiling, channel_tile)
        prefetch_parameters(params.running, max(channel, 0))
        weight, bias = affine_parameters(max(channel, 0), params)
        if RESIDUAL:
            prefetch_row_tile(fusion.residual, own_rows, 0)
            prefetch_row_tile(fusion.residual, own_rows, 1)

        total = channel_total(totals, merge_moments, no_moments(), partials, tiling, channel_tile)
        statistics = batch_statistics(total, weight, bias, params)
        coeffs = registers(VEC_SIZE, no_coefficients())
        share_coefficients(coeffs, forward_coefficients(statistics), tiling)
        if channel >= 0 and cuda.blockIdx.y == 0:
            save_batch(channel, params.saved, statistics, total)

        for row_tile in range32(0, rows.row_tiles, 1):
            locate_row_tile(refs, own_rows, row_tile)
            if row_tile:  # tile 0 is still in registers
                reload_row_tile(xs, x, refs, row_tile, tiling, X)
            if RESIDUAL:
                prefetch_row_tile(fusion.residual, own_rows, row_tile + 2)
            store_outputs(y, xs, refs, coeffs, fusion)
    if cuda.blockIdx.y == 0:  # left until now, so that its dependent loads hold up no group
        for channel_tile in range32(cuda.blockIdx.x, tiling.tile_count, cuda.gridDim.x):
            channel = own_channel(tiling, channel_tile)
            if channel >= 0:
                update_running(channel, saved_moments(channel, params.saved), params.running)


@kernel(vectors=4, access=("vector",), reduces=Sums, dynamic_smem=True)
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
    prefetch_row_tile(x, locate_rows(rows, cuda.blockIdx.x), rows.row_tiles - 1)
    prefetch_row_tile(dy, locate_rows(rows, cuda.blockIdx.x), rows.row_tiles - 1)
    pdl_wait_then_release()
    for channel_tile in range32(cuda.blockIdx.x, tiling.tile_count, cuda.gridDim.x):
        channels, fwd_coeffs = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, no_coefficients())
        locate_channels(channels, rows, channel_tile)
        for j in unrolled(VEC_SIZE):
            fwd_coeffs[j] = recompute_forward(channels[j], params.saved.address, fusion)
        own_rows = locate_rows(rows, channel_tile)
        totals = registers(VEC_SIZE, no_sums())
        for tiles_below in range32(0, rows.row_tiles, 1):
            row_tile = rows.row_tiles - 1 - tiles_below
            locate_row_tile(refs, own_rows, row_tile)
            load_row_tile(xs, x, refs, row_tile, tiling)
            load_row_tile(dys, dy, refs, row_tile, tiling)
            add_tile_sums(totals, xs, dys, refs, fwd_coeffs, fusion)
            cache_row_tile(xs, refs, row_tile, tiling, X)
            cache_row_tile(dys, refs, row_tile, tiling, DY)
        channel = own_channel(tiling, channel_tile)
        statistics = saved_statistics(max(channel, 0), params.saved)

        total = channel_total(totals, add_sums, no_sums(), partials, tiling, channel_tile)
        coeffs = registers(VEC_SIZE, no_coefficients())
        share_coefficients(coeffs, backward_coefficients(total, statistics, params), tiling)
        if channel >= 0 and cuda.blockIdx.y == 0:
            write_parameter_gradients(channel, total, statistics, params)

        # Both sets hold the same centre and scale, and the forward's slope is unused. So this
        # changes no result, but it frees registers.
        for j in unrolled(VEC_SIZE):
            fwd_coeffs[j] = Coefficients(
                coeffs[j].centre, coeffs[j].scale, fwd_coeffs[j].shift, coeffs[j].slope
            )
        for row_tile in range32(0, rows.row_tiles, 1):
            locate_row_tile(refs, own_rows, row_tile)
            if row_tile:  # tile 0 is still in registers
                reload_row_tile(xs, x, refs, row_tile, tiling, X)
                reload_row_tile(dys, dy, refs, row_tile, tiling, DY)
            store_gradients(dx, xs, dys, refs, coeffs, fwd_coeffs, fusion)


def load_row_tile(
    tile: Registers, tensor: Address, refs: Registers, row_tile: int, tiling: ChannelTiles
) -> None:
    """Rows that will be read again are left in the L2 cache; those that stay on chip are not."""
    if row_tile == 0 or row_tile * VECS_PER_THREAD >= first_cached(tiling):
        load_tile(tile, tensor, refs, ld_cs)
    else:
        load_tile(tile, tensor, refs, ld_cg)


def first_cached(tiling: ChannelTiles) -> int:
    """The first of a thread's rows that wait in shared memory."""
    return i32(tiling.rows.iterations - tiling.cached_rows)


def smem_offset(slot: int, tiling: ChannelTiles, which: int) -> int:
    """Where, in vectors, this thread keeps its cached row number `slot` of X or DY."""
    return i32((which * tiling.cached_rows + slot) * threads_in_block() + thread_in_block())


def cache_row_tile(
    tile: Registers, refs: Registers, row_tile: int, tiling: ChannelTiles, which: int
) -> None:
    """Copy those of the tile's rows that have a slot in shared memory."""
    for k in unrolled(VECS_PER_THREAD):
        slot = i32(row_tile * VECS_PER_THREAD + k - first_cached(tiling))
        if slot >= 0 and refs[k].mask:
            st_shared(smem_offset(slot, tiling, which), tile[k])


def reload_row_tile(
    tile: Registers,
    tensor: Address,
    refs: Registers,
    row_tile: int,
    tiling: ChannelTiles,
    which: int,
) -> None:
    """From shared memory where a row was cached, and otherwise from the tensor."""
    for k in unrolled(VECS_PER_THREAD):
        slot = i32(row_tile * VECS_PER_THREAD + k - first_cached(tiling))
        if slot >= 0 and refs[k].mask:
            tile[k] = ld_shared(smem_offset(slot, tiling, which))
        else:
            tile[k] = load_ref(tensor, refs[k], ld_cs)


def own_channel(tiling: ChannelTiles, channel_tile: int) -> int:
    """The channel that this thread finalizes: one each for the block's first threads, else -1."""
    channel = i32(channel_tile * tiling.channels_per_tile + thread_in_block())
    mine = thread_in_block() < tiling.channels_per_tile and channel < tiling.rows.channels
    return channel if mine else i32(-1)


def channel_total(
    totals: Registers,
    combine: Combine,
    empty: Any,
    partials: Address,
    tiling: ChannelTiles,
    channel_tile: int,
) -> Any:
    """From each thread's column totals to the group's total for its `own_channel`. All call.

    Threads with threadIdx.y >= half hand their totals to the first half. That writes a matrix with
    a column for each channel, which is reduced in shared memory, and then across the group's
    blocks.
    """
    smem = shared(SMEM_RECORDS, empty)
    half = i32((cuda.blockDim.y + 1) // 2)
    first_half, second_half_start = cuda.threadIdx.y < half, i32(half * cuda.blockDim.x)
    # Shared memory has room for half of the threads' totals, hence the first step.
    if not first_half:
        for j in unrolled(VEC_SIZE):
            smem[swizzle((thread_in_block() - second_half_start) * VEC_SIZE + j)] = totals[j]
    cuda.syncthreads()
    if cuda.threadIdx.y + half < cuda.blockDim.y:
        for j in unrolled(VEC_SIZE):
            totals[j] = combine(totals[j], smem[swizzle(thread_in_block() * VEC_SIZE + j)])
    cuda.syncthreads()

    channels, repeats = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, i32(0))
    locate_columns(channels, repeats, cuda.threadIdx.x, tiling.rows.inner, tiling.channels_per_tile)
    if first_half:
        for j in unrolled(VEC_SIZE):
            row = cuda.threadIdx.y * tiling.columns_per_channel + repeats[j]
            smem[swizzle(row * tiling.channels_per_tile + channels[j])] = totals[j]
    reduce_columns(
        smem, i32(half * tiling.columns_per_channel), i32(tiling.channels_per_tile), combine, empty
    )
    if cuda.gridDim.y > 1:
        group_reduce_columns(
            smem, i32(tiling.channels_per_tile), combine, empty, partials, channel_tile
        )
    return (
        smem[swizzle(thread_in_block())] if thread_in_block() < tiling.channels_per_tile else empty
    )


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
