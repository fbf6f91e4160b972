"""The four passes for NHWC data. No block waits for another, so they run at any size.

In each, a block owns one channel tile (blockIdx.x) and a share of its rows (blockIdx.y). tiling.py
describes the matrix. To these passes, an instance of group norm is a channel.
"""

from typing import Any

from ...formulas.batch_norm import forward_from_backward, recompute_forward
from ...formulas.intrinsics import load_record, store_record
from ...formulas.moments import no_coefficients, no_moments, no_sums
from ...formulas.structs import Address, Fusion, Moments, Partials, Sums
from ..block.geometry import Rows, Tensor
from ..block.intrinsics import (
    SMEM_RECORDS,
    VEC_SIZE,
    VECS_PER_THREAD,
    Registers,
    cuda,
    divmod_u32,
    i32,
    ld_cg,
    ld_cs,
    no_vector,
    pdl_wait,
    range32,
    registers,
    shared,
    unrolled,
)
from ..block.load_store import load_tile, masked_out, store_gradients, store_outputs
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
from .tiling import (
    add_tile_moments,
    add_tile_sums,
    locate_channels,
    locate_row_tile,
    locate_rows,
    prefetch_row_tile,
    sample_and_tile,
)


@kernel(vectors=8, reduces=Moments, fuses=False)
def moments(x: Tensor, partials: Partials, rows: Rows) -> None:
    """Partial (count, mean, M2) of each channel.

    A block owns some rows of a channel tile, and a thread VEC_SIZE columns of them. Reads x. Writes
    one Moments to `partials` for each column and blockIdx.y.
    """
    refs, xs = registers(VECS_PER_THREAD, masked_out()), registers(VECS_PER_THREAD, no_vector())
    totals, own_rows = registers(VEC_SIZE, no_moments()), locate_rows(rows, cuda.blockIdx.x)
    prefetch_row_tile(x, own_rows, 0)
    prefetch_row_tile(x, own_rows, 1)
    pdl_wait_then_release()
    for row_tile in range32(0, rows.row_tiles, 1):
        locate_row_tile(refs, own_rows, row_tile)
        load_tile(xs, x, refs, ld_cg)
        add_tile_moments(totals, xs, refs)
    store_partials(totals, total_moments, no_moments(), partials, rows)


@kernel(vectors=4, reduces=Sums)
def gradient_sums(
    x: Tensor, dy: Tensor, means: Address, fusion: Fusion, partials: Partials, rows: Rows
) -> None:
    """Partial sums of dz and dz * (x - mean), with dz the gradient at the activation's input.

    A block owns some rows of a channel tile, and a thread VEC_SIZE columns of them. Reads x, dy,
    `means` and any sign mask. Writes one Sums to `partials` for each column and blockIdx.y.
    """
    refs, channels = registers(VECS_PER_THREAD, masked_out()), registers(VEC_SIZE, i32(0))
    xs, dys = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    totals, forward = registers(VEC_SIZE, no_sums()), registers(VEC_SIZE, no_coefficients())
    locate_channels(channels, rows, cuda.blockIdx.x)
    own_rows = locate_rows(rows, cuda.blockIdx.x)
    pdl_wait_then_release()
    for j in unrolled(VEC_SIZE):
        forward[j] = recompute_forward(channels[j], means, fusion)
    for row_tile in range32(0, rows.row_tiles, 1):
        locate_row_tile(refs, own_rows, row_tile)
        load_tile(xs, x, refs, ld_cg)
        load_tile(dys, dy, refs, ld_cg)
        add_tile_sums(totals, xs, dys, refs, forward, fusion)
    store_partials(totals, total_sums, no_sums(), partials, rows)


@kernel(vectors=8, loads_residual=True)
def normalize(
    x: Tensor, y: Tensor, residual: Tensor, coefficients: Address, fusion: Fusion, rows: Rows
) -> None:
    """y = activation((x - centre) * scale + shift + residual).

    A block owns some rows of a channel tile, and a thread VEC_SIZE columns of them, whose
    coefficients stay in registers. Reads x, the coefficients and any residual. Writes y, and after
    a residual the sign mask.
    """
    refs, xs = registers(VECS_PER_THREAD, masked_out()), registers(VECS_PER_THREAD, no_vector())
    channels, coeffs = registers(VEC_SIZE, i32(0)), registers(VEC_SIZE, no_coefficients())
    locate_channels(channels, rows, cuda.blockIdx.x)
    own_rows = locate_rows(rows, cuda.blockIdx.x)
    prefetch_row_tile(x, own_rows, 0)
    pdl_wait()
    for j in unrolled(VEC_SIZE):
        coeffs[j] = load_record(coefficients, channels[j], coeffs[j])
    for row_tile in range32(0, rows.row_tiles, 1):
        locate_row_tile(refs, own_rows, row_tile)
        load_tile(xs, x, refs, ld_cs)
        store_outputs(y, residual, xs, refs, coeffs, fusion)


@kernel(vectors=4, grouped_access=("vector", "scalar"))
def input_gradient(
    x: Tensor, dy: Tensor, dx: Tensor, coefficients: Address, fusion: Fusion, rows: Rows
) -> None:
    """dx = (dz - shift - (x - centre) * slope) * scale, with dz the gradient before the activation.

    A block owns some rows of a channel tile, and a thread VEC_SIZE columns of them. Reads x, dy,
    the coefficients and any sign mask. Writes dx, and dz as the residual's gradient.
    """
    refs, channels = registers(VECS_PER_THREAD, masked_out()), registers(VEC_SIZE, i32(0))
    xs, dys = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    coeffs, forward = registers(VEC_SIZE, no_coefficients()), registers(VEC_SIZE, no_coefficients())
    locate_channels(channels, rows, cuda.blockIdx.x)
    own_rows = locate_rows(rows, cuda.blockIdx.x)
    prefetch_row_tile(x, own_rows, 0)
    prefetch_row_tile(dy, own_rows, 0)
    pdl_wait()
    for j in unrolled(VEC_SIZE):
        coeffs[j] = load_record(coefficients, channels[j], coeffs[j])
        forward[j] = forward_from_backward(coeffs[j], channels[j], fusion)
    for row_tile in range32(0, rows.row_tiles, 1):
        locate_row_tile(refs, own_rows, row_tile)
        load_tile(xs, x, refs, ld_cs)
        load_tile(dys, dy, refs, ld_cs)
        store_gradients(dx, xs, dys, refs, coeffs, forward, fusion)


def store_partials(
    totals: Registers, total_of: TotalOf, empty: Any, partials: Partials, rows: Rows
) -> None:
    """Reduce each of the block's columns, and store it as one part of its channel."""
    smem, columns = shared(SMEM_RECORDS, empty), i32(cuda.blockDim.x * VEC_SIZE)
    for j in unrolled(VEC_SIZE):
        smem[swizzle(thread_in_block() * VEC_SIZE + j)] = totals[j]
    reduce_columns(smem, cuda.blockDim.y, columns, total_of, empty)
    sample, tile = sample_and_tile(rows, cuda.blockIdx.x)
    for own in range32(thread_in_block(), columns, cuda.blockDim.x * cuda.blockDim.y):
        column = tile * columns + own
        if column < rows.vectors * VEC_SIZE:
            store_record(partials.address, partial_index(rows, sample, column), smem[swizzle(own)])


def partial_index(rows: Rows, sample: int, column: int) -> int:
    """`partials` is (parts, samples, channels). A channel has a part for each of its columns."""
    plane, position = divmod_u32(column, rows.inner)
    repeat, channel = divmod_u32(plane, rows.channels)
    earlier = cuda.blockIdx.y * rows.vectors * VEC_SIZE
    earlier += (repeat * rows.inner + position) * rows.channels
    return earlier * rows.samples + sample * rows.channels + channel
