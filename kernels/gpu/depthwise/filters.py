"""The filters and their gradient, between the caller's (channels, taps) and our (taps, channels).

A tap is one of a filter's SIZE * SIZE places. The forward saves each as a further row of the table
of statistics, in float32, and all the kernels read them there.
"""

from ...formulas.batch_norm import read, saved_value, write
from ...formulas.intrinsics import acc_t, store_record
from ...formulas.structs import TAPS, Acc, Address, Parameter, Partials, StatsPtr
from ..block.geometry import MOST_RECORDS
from ..block.intrinsics import (
    VEC_SIZE,
    Pixels,
    Registers,
    cuda,
    divmod_u32,
    shared,
    unrolled,
)
from ..block.pdl import pdl_wait_then_release
from ..block.reduce import reduce_columns, swizzle, thread_in_block
from ..kernel import kernel
from ..per_channel.finalize import own_parts
from .geometry import SIZE
from .walk import Strip

MOST_THREADS = 1024  # in a block of `add_up`: a layer of few channels has few sums, of many parts


@kernel()
def save(filters: Parameter, saved: StatsPtr, channels: int, taps: int) -> None:
    """A thread owns one tap of one channel. Reads `filters`. Writes their rows of `saved`."""
    tap, channel = divmod_u32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, channels)
    pdl_wait_then_release()
    if tap < taps:
        value = read(filters, channel * taps + tap, acc_t(0))
        store_record(saved.address + (TAPS + tap) * saved.pitch, channel, value)


@kernel(vectors=MOST_RECORDS - 1, registers=64)
def add_up(partials: Partials, dfilters: Parameter, channels: int, taps: int) -> None:
    """The filters' gradient, from (parts, taps, channels) partial sums.

    A block owns blockDim.x of the sums, and a thread some of one sum's parts. Reads `partials`.
    Writes `dfilters`.
    """
    index = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    tap, channel = divmod_u32(index, channels)
    smem = shared(MOST_THREADS, acc_t(0))
    pdl_wait_then_release()
    own = own_parts(partials, index, total_of, acc_t(0)) if tap < taps else acc_t(0)
    smem[swizzle(thread_in_block())] = own
    reduce_columns(smem, cuda.blockDim.y, cuda.blockDim.x, total_of, acc_t(0))
    if tap < taps and cuda.threadIdx.y == 0:
        write(dfilters, channel * taps + tap, smem[swizzle(cuda.threadIdx.x)])


def total_of(terms: Registers, count: int) -> Acc:
    total = terms[0]
    for k in unrolled(MOST_RECORDS):
        if 0 < k < count:
            total += terms[k]
    return total


def load_filters(filters: Pixels, saved: StatsPtr, strip: Strip) -> None:
    for ky in unrolled(SIZE):
        for kx in unrolled(SIZE):
            for j in unrolled(VEC_SIZE):
                filters[ky, kx, j] = saved_value(saved, TAPS + ky * SIZE + kx, strip.channel + j)


def store_partials(partials: Address, dfilters: Pixels, strip: Strip, channels: int) -> None:
    for ky in unrolled(SIZE):
        for kx in unrolled(SIZE):
            row = (strip.part * SIZE + ky) * SIZE + kx
            for j in unrolled(VEC_SIZE):
                store_record(partials, row * channels + strip.channel + j, dfilters[ky, kx, j])
