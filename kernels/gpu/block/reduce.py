"""Reductions over a warp, a block and a block group, always in the same order.

Each takes a record (Moments or Sums) and the function that combines two. A thread with nothing to
add passes the empty record; it must not skip the call.

A block group is one row or column of the grid. Each of its blocks publishes its total to
`partials`, in global memory, and polls for the others'. That takes no atomics, fences or grid
barrier.
"""

from collections.abc import Callable
from typing import Any

from ...formulas.structs import Address
from .intrinsics import (
    POLLS,
    SMEM_RECORDS,
    WARP,
    Registers,
    Shared,
    cuda,
    divmod_u32,
    i32,
    poll,
    publish,
    range32,
    registers,
    shared,
    shuffle_down,
    unrolled,
)

Combine = Callable[[Any, Any], Any]

MOST_WARPS = 32


def reduce_registers(records: Registers, count: int, combine: Combine) -> Any:
    """The total of a thread's 4 or 8 records, in pairs, so that the merges can overlap."""
    total = combine(combine(records[0], records[1]), combine(records[2], records[3]))
    if count == 4:
        return total
    return combine(total, combine(combine(records[4], records[5]), combine(records[6], records[7])))


def warp_reduce(record: Any, combine: Combine, threads: int) -> Any:
    """All 32 threads call, those from `threads` on with an empty record. Thread 0 gets the sum."""
    distance = i32(1)
    while distance < threads:
        record = combine(record, shuffle_down(record, distance))
        distance = i32(distance * 2)
    return record


def block_reduce(record: Any, combine: Combine, empty: Any, threads: int) -> Any:
    """The total over the block's first `threads` threads; the others pass `empty`.

    All threads of a 1-D block of whole warps call, and all get the total. It may be called again
    with no barrier in between.
    """
    warp_totals, total = shared(MOST_WARPS, empty), shared(1, empty)
    thread, warps = cuda.threadIdx.x, i32((threads + WARP - 1) // WARP)
    if thread < warps * WARP:
        record = warp_reduce(record, combine, min(threads, WARP))
        if thread % WARP == 0:
            warp_totals[thread // WARP] = record
    cuda.syncthreads()
    if thread < WARP:
        record = warp_reduce(warp_totals[thread] if thread < warps else empty, combine, warps)
        if thread == 0:
            total[0] = record
    cuda.syncthreads()
    return total[0]


def group_reduce(record: Any, combine: Combine, empty: Any, partials: Address, channel: int) -> Any:
    """The total over all threads of the blocks in one row of the grid. All call, and all get it.

    Blocks wait for one another here, so a row of more than one needs a cooperative launch.
    `partials` has a record for each channel and block of a row, and each channel is reduced once.
    """
    record = block_reduce(record, combine, empty, cuda.blockDim.x)
    blocks_in_group = cuda.gridDim.x
    if blocks_in_group == 1:
        return record
    if cuda.threadIdx.x == 0:
        publish(partials, channel * blocks_in_group + cuda.blockIdx.x, record)
    # Every block adds up the same records in the same order, so they agree to the bit.
    record, block = empty, cuda.threadIdx.x
    while block < blocks_in_group:
        record = combine(record, wait_for(partials, channel * blocks_in_group + block, empty))
        block = i32(block + cuda.blockDim.x)
    return block_reduce(record, combine, empty, min(blocks_in_group, cuda.blockDim.x))


def wait_for(partials: Address, index: int, like: Any) -> Any:
    while True:
        record, arrived = poll(partials, index, like)
        if arrived:
            return record


def reduce_columns(smem: Shared, height: int, columns: int, combine: Combine, empty: Any) -> None:
    """Leave the column totals of `smem`, a matrix indexed through `swizzle`, in its first row.

    All threads of a 2-D block call. It has its own barriers before and after.
    """
    cuda.syncthreads()
    while height > 1:  # four rows at a time: barriers cost more than merges
        kept, end = i32((height + 3) // 4), i32(height * columns)
        step = i32(kept * columns)
        for entry in range32(thread_in_block(), step, threads_in_block()):
            four = registers(4, empty)
            for k in unrolled(4):
                if i32(entry + k * step) < end:
                    four[k] = smem[swizzle(entry + k * step)]
            smem[swizzle(entry)] = reduce_registers(four, 4, combine)
        cuda.syncthreads()
        height = kept


def group_reduce_columns(
    smem: Shared, columns: int, combine: Combine, empty: Any, partials: Address, channel_tile: int
) -> None:
    """Turn the first row of `smem` into its total over the blocks in one column of the grid.

    All threads call, and there are at least `columns` of them. It needs a cooperative launch.
    `partials` is (channel tiles, blocks in a group, columns). It ends with a barrier.
    """
    blocks_in_group, thread = cuda.gridDim.y, thread_in_block()
    first = channel_tile * blocks_in_group * columns
    if thread < columns:
        publish(partials, first + cuda.blockIdx.y * columns + thread, smem[swizzle(thread)])
    height = min(divmod_u32(min(threads_in_block(), SMEM_RECORDS), columns)[0], blocks_in_group)
    step, end = i32(height * columns), i32(blocks_in_group * columns)
    if thread < step:
        total, batch = empty, registers(POLLS, empty)
        for entry in range32(thread, end, POLLS * step):
            wait_for_all(batch, partials, first + entry, step, i32(end - entry), empty)
            total = combine(total, reduce_registers(batch, POLLS, combine))
        smem[swizzle(thread)] = total
    reduce_columns(smem, i32(height), columns, combine, empty)


def wait_for_all(
    batch: Registers, partials: Address, first: int, step: int, reach: int, empty: Any
) -> None:
    """The records at `first` plus multiples of `step` below `reach`, all asked for at once."""
    complete = i32(0)
    while not complete:
        complete = i32(1)
        for k in unrolled(POLLS):
            batch[k] = empty
            if i32(k * step) < reach:
                batch[k], arrived = poll(partials, first + i32(k * step), empty)
                complete = i32(complete & arrived)


def swizzle(index: int) -> int:
    """Shuffles each eight entries, so that threads eight entries apart hit different banks."""
    index = i32(index)
    return i32(index ^ ((index >> 3) & 7))


def thread_in_block() -> int:
    return i32(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)


def threads_in_block() -> int:
    return i32(cuda.blockDim.x * cuda.blockDim.y)
