"""Reductions over a warp, a block and a team of blocks, always in the same order.

Each takes a record (Moments or Sums) and the function that combines two. A thread with nothing
to add passes the empty record; it must not skip the call.
"""

from collections.abc import Callable
from typing import Any

from .intrinsics import (
    BLOCK_LANES,
    POLLS,
    WARP,
    Registers,
    Shared,
    cuda,
    divide,
    narrow,
    peek,
    post,
    registers,
    shared,
    shuffle_down,
    strided,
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
    distance = narrow(1)
    while distance < threads:
        record = combine(record, shuffle_down(record, distance))
        distance = narrow(distance * 2)
    return record


def block_reduce(record: Any, combine: Combine, empty: Any, threads: int) -> Any:
    """The total over the block's first `threads` threads; the others pass `empty`.

    All threads of a 1-D block of whole warps call, and all get the total. It may be called again
    with no barrier in between.
    """
    warp_totals, total = shared(MOST_WARPS, empty), shared(1, empty)
    thread, warps = cuda.threadIdx.x, narrow((threads + WARP - 1) // WARP)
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


def team_reduce(record: Any, combine: Combine, empty: Any, mailbox: int, channel: int) -> Any:
    """The total over all threads of the blocks in one row of the grid. All call, and all get it.

    Blocks wait for one another here, so a row of more than one needs a cooperative launch.
    `mailbox` has a record for each channel and block of a row, and each channel is reduced once.
    """
    record = block_reduce(record, combine, empty, cuda.blockDim.x)
    members = cuda.gridDim.x
    if members == 1:
        return record
    if cuda.threadIdx.x == 0:
        post(mailbox, channel * members + cuda.blockIdx.x, record)
    # Every block adds up the same records in the same order, so they agree to the bit.
    record, member = empty, cuda.threadIdx.x
    while member < members:
        record = combine(record, wait_for(mailbox, channel * members + member, empty))
        member = narrow(member + cuda.blockDim.x)
    return block_reduce(record, combine, empty, min(members, cuda.blockDim.x))


def wait_for(mailbox: int, index: int, like: Any) -> Any:
    while True:
        record, arrived = peek(mailbox, index, like)
        if arrived:
            return record


def reduce_columns(board: Shared, height: int, columns: int, combine: Combine, empty: Any) -> None:
    """Leave the column totals of `board`, a matrix indexed through `spread`, in its first row.

    All threads of a 2-D block call. It has its own barriers before and after.
    """
    cuda.syncthreads()
    while height > 1:  # four rows at a time: barriers cost more than merges
        kept, end = narrow((height + 3) // 4), narrow(height * columns)
        step = narrow(kept * columns)
        for entry in strided(thread_in_block(), step, threads_in_block()):
            four = registers(4, empty)
            for k in unrolled(4):
                if narrow(entry + k * step) < end:
                    four[k] = board[spread(entry + k * step)]
            board[spread(entry)] = reduce_registers(four, 4, combine)
        cuda.syncthreads()
        height = kept


def team_reduce_columns(
    board: Shared, columns: int, combine: Combine, empty: Any, mailbox: int, slab: int
) -> None:
    """Turn the first row of `board` into its total over the blocks in one column of the grid.

    All threads call, and there are at least `columns` of them. It needs a cooperative launch, and a
    `mailbox` with a row for each slab and block of the team. It ends with a barrier.
    """
    members, thread = cuda.gridDim.y, thread_in_block()
    first = slab * members * columns
    if thread < columns:
        post(mailbox, first + cuda.blockIdx.y * columns + thread, board[spread(thread)])
    height = min(divide(min(threads_in_block(), BLOCK_LANES), columns)[0], members)
    step, end = narrow(height * columns), narrow(members * columns)
    if thread < step:
        total, batch = empty, registers(POLLS, empty)
        for entry in strided(thread, end, POLLS * step):
            wait_for_all(batch, mailbox, first + entry, step, narrow(end - entry), empty)
            total = combine(total, reduce_registers(batch, POLLS, combine))
        board[spread(thread)] = total
    reduce_columns(board, narrow(height), columns, combine, empty)


def wait_for_all(
    batch: Registers, mailbox: int, first: int, step: int, reach: int, empty: Any
) -> None:
    """The records at `first` plus multiples of `step` below `reach`, all asked for at once."""
    complete = narrow(0)
    while not complete:
        complete = narrow(1)
        for k in unrolled(POLLS):
            batch[k] = empty
            if narrow(k * step) < reach:
                batch[k], arrived = peek(mailbox, first + narrow(k * step), empty)
                complete = narrow(complete & arrived)


def spread(index: int) -> int:
    """Shuffles each eight entries, so that threads eight entries apart hit different banks."""
    index = narrow(index)
    return narrow(index ^ ((index >> 3) & 7))


def thread_in_block() -> int:
    return narrow(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)


def threads_in_block() -> int:
    return narrow(cuda.blockDim.x * cuda.blockDim.y)
