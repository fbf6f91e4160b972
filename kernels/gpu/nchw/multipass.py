"""The four passes for NCHW data. No block waits for another, so they run at any size.

Blocks along x of the grid share a channel's pieces, and those along y share the channels. tiling.py
says what a piece and a tile are. To these passes, an instance of group norm is a channel.
"""

from ...formulas.batch_norm import forward_from_backward, recompute_forward
from ...formulas.intrinsics import acc_t, load_record, store_record
from ...formulas.moments import add_sums, merge_moments, no_coefficients, no_moments, no_sums
from ...formulas.structs import Address, Fusion, Moments, Partials, Sums
from ..block.geometry import Planes, Tensor
from ..block.intrinsics import (
    TILE_ELEMENTS,
    VEC_SIZE,
    VECS_PER_THREAD,
    cuda,
    ld_cg,
    ld_cs,
    no_vector,
    pdl_wait,
    range32,
    registers,
)
from ..block.load_store import load_tile, masked_out, prefetch_tile, store_gradients, store_outputs
from ..block.pdl import pdl_wait_then_release
from ..block.reduce import add, block_reduce, corrected, gap_from, needs_correcting
from ..kernel import kernel
from .tiling import first_value, locate_tile, tile_moments, tile_sums


@kernel(vectors=8, registers=80, reduces=Moments, fuses=False)
def moments(x: Tensor, partials: Partials, planes: Planes) -> None:
    """Partial (count, mean, M2) of each channel.

    A block owns some pieces of a channel, and a thread a tile of each. Reads x. Writes one Moments
    to `partials` for each channel and blockIdx.x.
    """
    refs, xs = registers(VECS_PER_THREAD, masked_out()), registers(VECS_PER_THREAD, no_vector())
    locate_tile(refs, planes, cuda.blockIdx.y, cuda.blockIdx.x)
    prefetch_tile(x, refs)
    pdl_wait_then_release()
    for channel in range32(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        anchor, own = first_value(x, planes, channel), no_moments()
        for piece in range32(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(refs, planes, channel, piece)
            load_tile(xs, x, refs, ld_cg)
            own = merge_moments(own, tile_moments(xs, refs, anchor))
        total = block_reduce(own, merge_moments, no_moments(), cuda.blockDim.x)
        if needs_correcting(total.size):
            gap = own.size * gap_from(own, total.mean)
            total = corrected(total, block_reduce(gap, add, acc_t(0), cuda.blockDim.x))
        if cuda.threadIdx.x == 0:
            store_record(partials.address, cuda.blockIdx.x * planes.channels + channel, total)


@kernel(vectors=4, registers=80, reduces=Sums)
def gradient_sums(
    x: Tensor, dy: Tensor, means: Address, fusion: Fusion, partials: Partials, planes: Planes
) -> None:
    """Partial sums of dz and dz * (x - mean), with dz the gradient at the activation's input.

    A block owns some pieces of a channel, and a thread a tile of each. Reads x, dy, `means` and any
    sign mask. Writes one Sums to `partials` for each channel and blockIdx.x.
    """
    refs = registers(VECS_PER_THREAD, masked_out())
    xs, dys = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    pdl_wait_then_release()
    for channel in range32(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        forward, total = recompute_forward(channel, means, fusion), no_sums()
        for piece in range32(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(refs, planes, channel, piece)
            load_tile(xs, x, refs, ld_cg)
            load_tile(dys, dy, refs, ld_cg)
            unused = registers(TILE_ELEMENTS, acc_t(0))
            total = add_sums(total, tile_sums(unused, xs, dys, refs, forward, fusion))
        total = block_reduce(total, add_sums, no_sums(), cuda.blockDim.x)
        if cuda.threadIdx.x == 0:
            store_record(partials.address, cuda.blockIdx.x * planes.channels + channel, total)


@kernel(vectors=4, registers=64, fused_registers=80, loads_residual=True)
def normalize(
    x: Tensor, y: Tensor, residual: Tensor, coefficients: Address, fusion: Fusion, planes: Planes
) -> None:
    """y = activation((x - centre) * scale + shift + residual).

    A block owns some pieces of a channel, and a thread a tile of each. Reads x, the coefficients
    and any residual. Writes y, and after a residual the sign mask.
    """
    refs, xs = registers(VECS_PER_THREAD, masked_out()), registers(VECS_PER_THREAD, no_vector())
    locate_tile(refs, planes, cuda.blockIdx.y, cuda.blockIdx.x)
    prefetch_tile(x, refs)
    pdl_wait()
    for channel in range32(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        coeffs = registers(VEC_SIZE, load_record(coefficients, channel, no_coefficients()))
        for piece in range32(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(refs, planes, channel, piece)
            load_tile(xs, x, refs, ld_cs)
            store_outputs(y, residual, xs, refs, coeffs, fusion)


@kernel(vectors=4, registers=80, fused_registers=128, grouped_access=("vector", "ragged", "scalar"))
def input_gradient(
    x: Tensor, dy: Tensor, dx: Tensor, coefficients: Address, fusion: Fusion, planes: Planes
) -> None:
    """dx = (dz - shift - (x - centre) * slope) * scale, with dz the gradient before the activation.

    A block owns some pieces of a channel, and a thread a tile of each. Reads x, dy, the
    coefficients and any sign mask. Writes dx, and dz as the residual's gradient.
    """
    refs = registers(VECS_PER_THREAD, masked_out())
    xs, dys = registers(VECS_PER_THREAD, no_vector()), registers(VECS_PER_THREAD, no_vector())
    pdl_wait()
    for channel in range32(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        coeffs = registers(VEC_SIZE, load_record(coefficients, channel, no_coefficients()))
        forward = registers(VEC_SIZE, forward_from_backward(coeffs[0], channel, fusion))
        for piece in range32(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(refs, planes, channel, piece)
            load_tile(xs, x, refs, ld_cs)
            load_tile(dys, dy, refs, ld_cs)
            store_gradients(dx, xs, dys, refs, coeffs, forward, fusion)
