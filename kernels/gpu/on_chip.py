"""Training in one launch for channels-first data: each element is read from memory once.

A row of the grid is a team. It takes one channel at a time, a piece for each block, and keeps it
in registers from the reduction to the output. Memory would idle while the blocks compare totals,
so each first asks the L2 cache for its piece of the team's next channel.
"""

from ..channels import (
    affine_parameters,
    backward_coefficients,
    batch_invstd,
    forward_coefficients,
    save_batch,
    saved_moments,
    saved_statistics,
    track,
    write_parameter_gradients,
)
from ..formulas import add_sums, merge_moments, no_moments, no_sums
from ..records import Gradients, Training
from .geometry import Planes
from .holes import (
    DEPTH,
    ITEMSIZE,
    Registers,
    cuda,
    load_vector_once,
    no_vector,
    prefetch,
    registers,
    strided,
)
from .reductions import team_reduce
from .tiles import (
    address_of,
    first_value,
    load_tile,
    locate_tile,
    nowhere,
    store_gradient,
    store_normalized,
    tile_moments,
    tile_sums,
)


def forward(x: int, y: int, mailbox: int, job: Training, planes: Planes) -> None:
    spots, xs = registers(DEPTH, nowhere()), registers(DEPTH, no_vector())
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        locate_tile(spots, planes, channel, cuda.blockIdx.x)
        load_tile(xs, x, planes, spots, load_vector_once)
        anchor = first_value(x, planes, channel)
        weight, bias = affine_parameters(channel, job)
        own = tile_moments(xs, spots, anchor)
        prefetch_next(x, planes, spots, channel)

        total = team_reduce(own, merge_moments, no_moments(), mailbox, channel)
        invstd = batch_invstd(total, job)
        coefficients = forward_coefficients(total.mean, total.mean_low, invstd, weight, bias)
        store_normalized(y, xs, spots, coefficients)
        if leads_team():
            save_batch(channel, job.saved, total, invstd, weight)
    if cuda.blockIdx.x == 0:
        track_team(planes, job)


def backward(x: int, dy: int, dx: int, mailbox: int, job: Gradients, planes: Planes) -> None:
    spots = registers(DEPTH, nowhere())
    xs, dys = registers(DEPTH, no_vector()), registers(DEPTH, no_vector())
    for channel in strided(cuda.blockIdx.y, planes.channels, cuda.gridDim.y):
        locate_tile(spots, planes, channel, cuda.blockIdx.x)
        load_tile(xs, x, planes, spots, load_vector_once)
        load_tile(dys, dy, planes, spots, load_vector_once)
        statistics = saved_statistics(channel, job.saved)
        own = tile_sums(xs, dys, spots, statistics[0])
        prefetch_next(x, planes, spots, channel)
        prefetch_next(dy, planes, spots, channel)

        total = team_reduce(own, add_sums, no_sums(), mailbox, channel)
        store_gradient(dx, xs, dys, spots, backward_coefficients(total, statistics, job))
        if leads_team():
            write_parameter_gradients(channel, total, statistics, job)


def leads_team() -> bool:
    return cuda.blockIdx.x == 0 and cuda.threadIdx.x == 0


def prefetch_next(tensor: int, planes: Planes, spots: Registers, channel: int) -> None:
    if channel + cuda.gridDim.y < planes.channels:
        moved = tensor + cuda.gridDim.y * planes.inner * ITEMSIZE
        for k in range(DEPTH):
            if spots[k].live:
                prefetch(address_of(moved, spots[k]))


def track_team(planes: Planes, job: Training) -> None:
    """Update the running statistics of all the team's channels; the leader's block calls.

    Done channel by channel, these dependent loads would hold up the whole team each time.
    """
    cuda.syncthreads()
    first = cuda.blockIdx.y + cuda.threadIdx.x * cuda.gridDim.y
    for channel in strided(first, planes.channels, cuda.blockDim.x * cuda.gridDim.y):
        track(channel, saved_moments(channel, job.saved), job.running)
