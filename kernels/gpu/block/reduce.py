"""Reductions over a warp and a block, always in the same order.

Each takes a record (Moments or Sums) and the function that combines two. A thread with nothing to
add passes the empty record; it must not skip the call.
"""

from collections.abc import Callable
from typing import Any

from ...formulas.intrinsics import acc_t, fast_div
from ...formulas.moments import add_sums, fast_two_sum
from ...formulas.structs import Acc, Moments, Sums
from .geometry import COLUMN_THREADS, MOST_RECORDS
from .intrinsics import (
    ITEMSIZE,
    VECS_PER_THREAD,
    WARP,
    Registers,
    Shared,
    cuda,
    i32,
    range32,
    registers,
    shared,
    shuffle_down,
    shuffle_xor,
    unrolled,
)

Combine = Callable[[Any, Any], Any]

TotalOf = Callable[[Registers, int], Any]

MOST_WARPS = 32
FEW_VALUES = 256  # the means of so few lie far apart, so their mean needs a correcting pass


def total_moments(records: Registers, count: int) -> Moments:
    """`merge_moments` of a thread's first `count` records at once, which is faster.

    It is the two-pass variance, with each record as one weighted value.
    """
    size = pivot = m2 = acc_t(0)
    for k in unrolled(MOST_RECORDS):
        if k < count:
            # The pivot is a large record's mean: a small one's may be that of an outlier alone.
            pivot = records[k].mean if records[k].size > size else pivot
            size += records[k].size
    offset = fast_div(total_gap(records, count, pivot), max(size, acc_t(1)))
    for k in unrolled(MOST_RECORDS):
        if k < count:
            deviation = gap_from(records[k], pivot) - offset
            m2 += records[k].m2 + records[k].size * deviation * deviation
    mean, mean_low = fast_two_sum(pivot, offset)
    if 0 < size <= FEW_VALUES:
        mean, mean_low = fast_two_sum(mean, fast_div(total_gap(records, count, mean), size))
    return Moments(size, mean, mean_low, m2)


def needs_correcting(count: Acc) -> bool:
    """Only in float32: 16-bit results hide the mean's rounding, and float64 has bits to spare."""
    return ITEMSIZE == 4 and count <= FEW_VALUES


def corrected(total: Moments, gap: Acc) -> Moments:
    """After a second pass, which found `gap`: the sum of (x - total.mean) over its values."""
    mean, mean_low = fast_two_sum(total.mean, fast_div(gap, max(total.size, acc_t(1))))
    return Moments(total.size, mean, mean_low, total.m2)


def gap_from(record: Moments, pivot: Acc) -> Acc:
    return (record.mean - pivot) + record.mean_low


def total_gap(records: Registers, count: int, pivot: Acc) -> Acc:
    """The sum of (x - pivot) over the records' values."""
    total = acc_t(0)
    for k in unrolled(MOST_RECORDS):
        if k < count:
            total += records[k].size * gap_from(records[k], pivot)
    return total


def add(a: Acc, b: Acc) -> Acc:
    """The `combine` of a plain sum."""
    return a + b


def total_sums(records: Registers, count: int) -> Sums:
    total = records[0]
    for k in unrolled(MOST_RECORDS):
        if 0 < k < count:
            total = add_sums(total, records[k])
    return total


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


def segment_reduce(record: Any, combine: Combine, threads: int) -> Any:
    """`block_reduce` for each `threads` neighbours, a power of two, in a block of one warp."""
    totals = shared(WARP, record)
    totals[cuda.threadIdx.x] = warp_reduce(record, combine, threads)
    cuda.syncthreads()
    total = totals[cuda.threadIdx.x & -threads]
    cuda.syncthreads()
    return total


def all_reduce_each(records: Registers, combine: Combine, threads: int) -> None:
    """Each of a tile's records becomes its total over `threads` neighbours. All threads call.

    Those are a power of two within a warp, or else the whole block. `combine` must be commutative,
    so that all get the same bits.
    """
    distance = i32(1)
    while distance < min(i32(threads), i32(WARP)):
        for k in unrolled(VECS_PER_THREAD):
            records[k] = combine(records[k], shuffle_xor(records[k], distance))
        distance = i32(distance * 2)
    if i32(threads) > WARP:
        all_reduce_warps(records, combine)


def all_reduce_warps(records: Registers, combine: Combine) -> None:
    """From each warp's totals to the block's. Thread k adds up those of record k."""
    by_warp, totals = shared(COLUMN_THREADS, records[0]), shared(VECS_PER_THREAD, records[0])
    thread = i32(cuda.threadIdx.x)
    if thread % WARP == 0:
        for k in unrolled(VECS_PER_THREAD):
            by_warp[thread // WARP * VECS_PER_THREAD + k] = records[k]
    cuda.syncthreads()
    if thread < VECS_PER_THREAD:
        total = by_warp[thread]
        for warp in unrolled(MOST_RECORDS):
            if 0 < warp * WARP < cuda.blockDim.x:
                total = combine(total, by_warp[warp * VECS_PER_THREAD + thread])
        totals[thread] = total
    cuda.syncthreads()
    for k in unrolled(VECS_PER_THREAD):
        records[k] = totals[k]


def reduce_columns(smem: Shared, height: int, columns: int, total_of: TotalOf, empty: Any) -> None:
    """Leave the column totals of `smem`, a matrix indexed through `swizzle`, in its first row.

    All threads of a 2-D block call. It has its own barriers before and after.
    """
    cuda.syncthreads()
    while height > 1:  # eight rows at a time: barriers cost more than merges
        kept, end = i32((height + 7) // 8), i32(height * columns)
        step = i32(kept * columns)
        for entry in range32(thread_in_block(), step, threads_in_block()):
            eight = registers(8, empty)
            for k in unrolled(8):
                if i32(entry + k * step) < end:
                    eight[k] = smem[swizzle(entry + k * step)]
            smem[swizzle(entry)] = total_of(eight, 8)
        cuda.syncthreads()
        height = kept


def swizzle(index: int) -> int:
    """Shuffles each eight entries, so that threads eight entries apart hit different banks."""
    index = i32(index)
    return i32(index ^ ((index >> 3) & 7))


def thread_in_block() -> int:
    return i32(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)


def threads_in_block() -> int:
    return i32(cuda.blockDim.x * cuda.blockDim.y)
