"""Training in one launch for channels-first data: each element is read from memory once.

A row of the grid is a team. It takes one channel at a time, a piece for each block, and keeps it
in registers from the reduction to the output. Memory would idle while the blocks compare totals,
so each first asks the L2 cache for its piece of the team's next channel.
"""

from ...formulas.batch_norm import (
    affine_parameters,
    backward_coefficients,
    batch_statistics,
    forward_coefficients,
    save_batch,
    saved_moments,
    saved_statistics,
    track,
    write_parameter_gradients,
)
from ...formulas.intrinsics import RESIDUAL
from ...formulas.moments import add_sums, merge_moments, no_moments, no_sums
from ...formulas.structs import Fusion, Gradients, Moments, Sums, Training
from ..block.geometry import Planes
from ..block.intrinsics import (
    DEPTH,
    ITEMSIZE,
    WIDTH,
    Registers,
    cuda,
    load_vector_once,
    no_vector,
    prefetch_parameters,
    registers,
    strided,
)
from ..block.load_store import load_tile, nowhere, prefetch_tile, store_gradients, store_outputs
from ..block.pdl import take_turn
from ..block.reduce import team_reduce
from ..kernel import kernel
from .tiling import first_value, locate_tile, tile_moments, tile_sums


@kernel(
    vectors=16,
    access=("vector", "ragged"),
    unfused_access=("vector", "ragged"),
    reduces=Moments,
    loads_residual=True,
)
def forward(x: int, y: int, fusion: Fusion, job: Training, mailbox: int, planes: Planes) -> None:
    spots, xs = registers(DEPTH, nowhere()), registers(DEPTH, no_vector())
    locate_tile(spots, planes, cuda.blockIdx.y, cuda.blockIdx.x)
    prefetch_tile(x, spots)
    take_turn()
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        locate_tile(spots, planes, channel, cuda.blockIdx.x)
        load_tile(xs, x, spots, load_vector_once)
        anchor = first_value(x, planes, channel)
        weight, bias = affine_parameters(channel, job)
        own = tile_moments(xs, spots, anchor)
        if RESIDUAL:
            prefetch_tile(fusion.residual, spots)
        prefetch_next(x, planes, spots, channel)

        total = team_reduce(own, merge_moments, no_moments(), mailbox, channel)
        statistics = batch_statistics(total, weight, bias, job)
        if leads_team():
            prefetch_parameters(job.running, channel)
            save_batch(channel, job.saved, statistics, total)
        store_outputs(y, xs, spots, registers(WIDTH, forward_coefficients(statistics)), fusion)
    if cuda.blockIdx.x == 0:
        track_team(planes, job)


@kernel(vectors=8, access=("vector", "ragged"), unfused_access=("vector", "ragged"), reduces=Sums)
def backward(
    x: int, dy: int, dx: int, fusion: Fusion, job: Gradients, mailbox: int, planes: Planes
) -> None:
    spots = registers(DEPTH, nowhere())
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    locate_tile(spots, planes, cuda.blockIdx.y, cuda.blockIdx.x)
    prefetch_tile(x, spots)
    prefetch_tile(dy, spots)
    take_turn()
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        locate_tile(spots, planes, channel, cuda.blockIdx.x)
        load_tile(xs, x, spots, load_vector_once)
        load_tile(dys, dy, spots, load_vector_once)
        statistics = saved_statistics(channel, job.saved)
        forward = registers(WIDTH, forward_coefficients(statistics))
        own = tile_sums(xs, dys, spots, forward[0], fusion)
        prefetch_next(x, planes, spots, channel)
        prefetch_next(dy, planes, spots, channel)

        total = team_reduce(own, add_sums, no_sums(), mailbox, channel)
        if leads_team():
            write_parameter_gradients(channel, total, statistics, job)
        coefficients = registers(WIDTH, backward_coefficients(total, statistics, job))
        store_gradients(dx, xs, dys, spots, coefficients, forward, fusion)


def leads_team() -> bool:
    return cuda.blockIdx.x == 0 and cuda.threadIdx.x == 0


def prefetch_next(tensor: int, planes: Planes, spots: Registers, channel: int) -> None:
    if channel + cuda.gridDim.y < planes.channels:
        prefetch_tile(tensor + cuda.gridDim.y * planes.inner * ITEMSIZE, spots)


def track_team(planes: Planes, job: Training) -> None:
    """Update the running statistics of all the team's channels; the leader's block calls.

    Done channel by channel, these dependent loads would hold up the whole team each time.
    """
    cuda.syncthreads()
    first = cuda.blockIdx.y + cuda.threadIdx.x * cuda.gridDim.y
    for channel in strided(first, planes.channels, cuda.blockDim.x * cuda.gridDim.y):
        track(channel, saved_moments(channel, job.saved), job.running)
