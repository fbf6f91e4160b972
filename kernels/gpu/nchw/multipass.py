"""The four passes for channels-first data. No block waits for another.

Blocks along x of the grid share a channel's pieces, and those along y share the channels.
"""

from ...formulas.batch_norm import forward_beside, recompute
from ...formulas.intrinsics import load_record, store_record
from ...formulas.moments import add_sums, merge_moments, no_coefficients, no_moments, no_sums
from ...formulas.structs import Fusion, Moments, Partials, Sums
from ..block.geometry import Planes
from ..block.intrinsics import (
    DEPTH,
    WIDTH,
    await_previous,
    cuda,
    load_vector,
    load_vector_once,
    no_vector,
    registers,
    strided,
)
from ..block.load_store import load_tile, nowhere, prefetch_tile, store_gradients, store_outputs
from ..block.pdl import take_turn
from ..block.reduce import block_reduce
from ..kernel import kernel
from .tiling import first_value, locate_tile, tile_moments, tile_sums


@kernel(vectors=8, registers=80, reduces=Moments, fuses=False)
def moments(x: int, partials: Partials, planes: Planes) -> None:
    spots, xs = registers(DEPTH, nowhere()), registers(DEPTH, no_vector())
    locate_tile(spots, planes, cuda.blockIdx.y, cuda.blockIdx.x)
    prefetch_tile(x, spots)
    take_turn()
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        anchor, total = first_value(x, planes, channel), no_moments()
        for piece in strided(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(spots, planes, channel, piece)
            load_tile(xs, x, spots, load_vector)
            total = merge_moments(total, tile_moments(xs, spots, anchor))
        total = block_reduce(total, merge_moments, no_moments(), cuda.blockDim.x)
        if cuda.threadIdx.x == 0:
            store_record(partials.address, cuda.blockIdx.x * planes.channels + channel, total)


@kernel(vectors=4, registers=80, reduces=Sums)
def gradient_sums(
    x: int, dy: int, means: int, fusion: Fusion, partials: Partials, planes: Planes
) -> None:
    spots = registers(DEPTH, nowhere())
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    take_turn()
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        forward, total = recompute(channel, means, fusion), no_sums()
        for piece in strided(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(spots, planes, channel, piece)
            load_tile(xs, x, spots, load_vector)
            load_tile(dys, dy, spots, load_vector)
            total = add_sums(total, tile_sums(xs, dys, spots, forward, fusion))
        total = block_reduce(total, add_sums, no_sums(), cuda.blockDim.x)
        if cuda.threadIdx.x == 0:
            store_record(partials.address, cuda.blockIdx.x * planes.channels + channel, total)


@kernel(vectors=4, registers=64, fused_registers=80, loads_residual=True)
def normalize(x: int, y: int, coefficients: int, fusion: Fusion, planes: Planes) -> None:
    spots, xs = registers(DEPTH, nowhere()), registers(DEPTH, no_vector())
    locate_tile(spots, planes, cuda.blockIdx.y, cuda.blockIdx.x)
    prefetch_tile(x, spots)
    await_previous()
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        own = registers(WIDTH, load_record(coefficients, channel, no_coefficients()))
        for piece in strided(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(spots, planes, channel, piece)
            load_tile(xs, x, spots, load_vector_once)
            store_outputs(y, xs, spots, own, fusion)


@kernel(vectors=4, registers=80, fused_registers=128)
def input_gradient(
    x: int, dy: int, dx: int, coefficients: int, fusion: Fusion, planes: Planes
) -> None:
    spots = registers(DEPTH, nowhere())
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    await_previous()
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        own = registers(WIDTH, load_record(coefficients, channel, no_coefficients()))
        forward = registers(WIDTH, forward_beside(own[0], channel, fusion))
        for piece in strided(cuda.blockIdx.x, planes.pieces, cuda.gridDim.x):
            locate_tile(spots, planes, channel, piece)
            load_tile(xs, x, spots, load_vector_once)
            load_tile(dys, dy, spots, load_vector_once)
            store_gradients(dx, xs, dys, spots, own, forward, fusion)
