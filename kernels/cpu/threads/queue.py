"""How threads share a kernel's items without the GIL: a work-stealing queue in memory.

It is a header and then a range of items for each worker; worker 0 is the caller. A worker empties
its own range first, so that it meets the same memory in each pass, and then helps with the others.
Whoever has claimed an item may read the header: it cannot change until that item is done.
"""

from typing import NamedTuple

from ..intrinsics import atomic_add, atomic_read, atomic_swap, call
from ..kernel import kernel

LINE = 128  # bytes: threads that write to different ranges do not share a cache line
BUSY, UNDONE, ENTRY, ARGUMENTS, COUNT, GRAIN = range(0, 48, 8)  # in the header
UNCLAIMED, END, ASLEEP, LOCK = range(0, 32, 8)  # in a worker's range
PATIENCE = 1500  # yields before a worker sleeps: 0.9 ms on an EPYC, enough to span two calls


class WorkQueue(NamedTuple):
    """Its address and size, and the addresses of the C functions that threads wait with."""

    address: int
    workers: int
    acquire: int
    release: int
    give_way: int


@kernel()
def lead(queue: WorkQueue, entry: int, arguments: int, count: int, grain: int) -> None:
    """Have `entry(first, last, arguments)` cover `count`, in items of `grain`."""
    header, items = queue.address, (count + grain - 1) // grain
    if atomic_swap(header + BUSY, 1):  # another caller has the workers
        call(entry, (0, count, arguments))
        return
    atomic_swap(header + ENTRY, entry)
    atomic_swap(header + ARGUMENTS, arguments)
    atomic_swap(header + COUNT, count)
    atomic_swap(header + GRAIN, grain)
    atomic_swap(header + UNDONE, items)
    used = min(queue.workers, items)
    for worker in range(used):
        first, end = items * worker // used, items * (worker + 1) // used
        atomic_swap(range_of(queue, worker) + END, end)
        atomic_swap(range_of(queue, worker) + UNCLAIMED, end - first)
    work(queue, 0)
    while atomic_read(header + UNDONE):
        call(queue.give_way, ())
    atomic_swap(header + BUSY, 0)


@kernel()
def serve(queue: WorkQueue, worker: int) -> None:
    """A worker's whole life. If it falls asleep just as work comes, the others do its share."""
    own_range = range_of(queue, worker)
    while True:
        work(queue, worker)
        waited = 0
        while waited < PATIENCE and atomic_read(own_range + UNCLAIMED) <= 0:
            call(queue.give_way, ())
            waited += 1
        if waited == PATIENCE:
            atomic_swap(own_range + ASLEEP, 1)
            call(queue.acquire, (atomic_read(own_range + LOCK), 1))


def work(queue: WorkQueue, worker: int) -> None:
    wake_two(queue)
    header = queue.address
    for offset in range(queue.workers):
        own_range = range_of(queue, (worker + offset) % queue.workers)
        while atomic_read(own_range + UNCLAIMED) > 0:
            unclaimed = atomic_add(own_range + UNCLAIMED, -1)
            if unclaimed > 0:
                grain = atomic_read(header + GRAIN)
                first = (atomic_read(own_range + END) - unclaimed) * grain
                last = min(first + grain, atomic_read(header + COUNT))
                call(atomic_read(header + ENTRY), (first, last, atomic_read(header + ARGUMENTS)))
                atomic_add(header + UNDONE, -1)


def wake_two(queue: WorkQueue) -> None:
    """Each of them wakes two more, so no thread pays for waking all."""
    woken = 0
    for worker in range(1, queue.workers):
        own_range = range_of(queue, worker)
        needed = atomic_read(own_range + ASLEEP) and atomic_read(own_range + UNCLAIMED) > 0
        if needed and atomic_swap(own_range + ASLEEP, 0):
            call(queue.release, (atomic_read(own_range + LOCK),))
            woken += 1
            if woken == 2:
                break


def range_of(queue: WorkQueue, worker: int) -> int:
    return queue.address + (1 + worker) * LINE
