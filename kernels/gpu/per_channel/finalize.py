"""The small kernels that run a step from `channels` once for each channel."""

from typing import Any

from ...formulas.intrinsics import load_record, step, store_record
from ...formulas.moments import add_sums, merge_moments, no_moments, no_sums
from ...formulas.structs import Partials
from ..block.geometry import COLUMN_THREADS
from ..block.intrinsics import (
    DEPTH,
    await_previous,
    cuda,
    let_next_start,
    prefetch_parameters,
    registers,
    shared,
    strided,
    unrolled,
)
from ..block.pdl import take_turn
from ..block.reduce import Combine, reduce_columns, reduce_registers, spread, thread_in_block
from ..kernel import kernel


@kernel()
def after_moments(partials: Partials, coefficients: int, job: Any) -> None:
    finish(partials, merge_moments, no_moments(), coefficients, job)


@kernel()
def after_sums(partials: Partials, coefficients: int, job: Any) -> None:
    finish(partials, add_sums, no_sums(), coefficients, job)


@kernel()
def each_channel(channels: int, coefficients: int, job: Any) -> None:
    channel = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    take_turn()
    if channel < channels:
        store_record(coefficients, channel, step(channel, job))


def finish(partials: Partials, combine: Combine, empty: Any, coefficients: int, job: Any) -> None:
    """Threads along x take a channel each, and those along y share its parts."""
    channel = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    inside = channel < partials.channels
    board = shared(COLUMN_THREADS, empty)
    let_next_start()
    prefetch_parameters(job, min(channel, partials.channels - 1))
    await_previous()
    own = own_parts(partials, channel, combine, empty) if inside else empty
    board[spread(thread_in_block())] = own
    reduce_columns(board, cuda.blockDim.y, cuda.blockDim.x, combine, empty)
    if inside and cuda.threadIdx.y == 0:
        store_record(coefficients, channel, step(channel, board[spread(cuda.threadIdx.x)], job))


def own_parts(partials: Partials, channel: int, combine: Combine, empty: Any) -> Any:
    total, batch = empty, registers(DEPTH, empty)
    for first in strided(cuda.threadIdx.y * DEPTH, partials.parts, cuda.blockDim.y * DEPTH):
        for k in unrolled(DEPTH):  # all the loads first, so that they are in flight together
            batch[k] = empty
            if first + k < partials.parts:
                index = (first + k) * partials.channels + channel
                batch[k] = load_record(partials.address, index, empty)
        total = combine(total, reduce_registers(batch, DEPTH, combine))
    return total
