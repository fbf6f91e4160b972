"""The kernels that run a finalizer, such as `batch_norm.train`, once for each channel."""

from typing import Any

from ...formulas.intrinsics import finalizer, load_record, store_record
from ...formulas.moments import no_moments, no_sums
from ...formulas.structs import Address, Partials
from ..block.geometry import COLUMN_THREADS, MOST_RECORDS
from ..block.intrinsics import (
    VECS_PER_THREAD,
    cuda,
    divmod_u32,
    i32,
    pdl_launch_dependents,
    pdl_wait,
    prefetch_parameters,
    range32,
    registers,
    shared,
    unrolled,
)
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


@kernel()
def after_moments(partials: Partials, coefficients: Address, params: Any) -> None:
    """Merge each channel's partial Moments, and finalize the total.

    A block owns blockDim.x channels, and a thread some of one channel's parts. Reads `partials`.
    Writes `coefficients`, and what the finalizer does.
    """
    reduce_and_finalize(partials, total_moments, no_moments(), coefficients, params)


@kernel()
def after_sums(partials: Partials, coefficients: Address, params: Any) -> None:
    """Add up each channel's partial Sums, and finalize the total.

    A block owns blockDim.x channels, and a thread some of one channel's parts. Reads `partials`.
    Writes `coefficients`, and what the finalizer does.
    """
    reduce_and_finalize(partials, total_sums, no_sums(), coefficients, params)


@kernel()
def each_channel(channels: int, coefficients: Address, params: Any) -> None:
    """Run a finalizer that needs no reduction.

    A thread owns a channel. Reads `params`' arrays. Writes `coefficients`, and what the finalizer
    does.
    """
    channel = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    pdl_wait_then_release()
    if channel < channels:
        store_record(coefficients, channel, finalizer(channel, params))


def reduce_and_finalize(
    partials: Partials, total_of: TotalOf, empty: Any, coefficients: Address, params: Any
) -> None:
    """Threads along x take a channel each, and those along y share its parts."""
    channel = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    inside = channel < partials.channels
    smem = shared(COLUMN_THREADS, empty)
    pdl_launch_dependents()
    prefetch_parameters(params, min(channel, partials.channels - 1))
    pdl_wait()
    own = own_parts(partials, channel, total_of, empty) if inside else empty
    smem[swizzle(thread_in_block())] = own
    reduce_columns(smem, cuda.blockDim.y, cuda.blockDim.x, total_of, empty)
    if inside and cuda.threadIdx.y == 0:
        total = smem[swizzle(cuda.threadIdx.x)]
        store_record(coefficients, channel, finalizer(channel, total, params))


def own_parts(partials: Partials, channel: int, total_of: TotalOf, empty: Any) -> Any:
    total, batch = empty, registers(MOST_RECORDS, empty)
    records = i32(partials.parts * partials.run)
    for first in range32(
        cuda.threadIdx.y * VECS_PER_THREAD, records, cuda.blockDim.y * VECS_PER_THREAD
    ):
        for k in unrolled(VECS_PER_THREAD):  # all the loads first, to have them in flight together
            batch[k] = empty
            if first + k < records:
                part, in_run = divmod_u32(first + k, partials.run)
                index = (part * partials.channels + channel) * partials.run + in_run
                batch[k] = load_record(partials.address, index, empty)
        batch[VECS_PER_THREAD] = total
        total = total_of(batch, VECS_PER_THREAD + 1)
    return total
