"""How threads share a kernel's items without the GIL, through a board in memory.

The board is a header and then a lane for each thread; lane 0 is the caller's. A thread empties its
own lane first, so that it meets the same memory in each pass, and then helps with the others.
Whoever has claimed an item may read the header: it cannot change until that item is done.
"""

from typing import NamedTuple

from ..intrinsics import atomic_add, atomic_read, atomic_swap, call
from ..kernel import kernel

LINE = 128  # bytes: threads that write to different lanes do not share a cache line
BUSY, UNDONE, ENTRY, ARGUMENTS, COUNT, GRAIN = range(0, 48, 8)  # in the header
UNCLAIMED, END, ASLEEP, LOCK = range(0, 32, 8)  # in a lane
PATIENCE = 1500  # yields before a worker sleeps: 0.9 ms on an EPYC, enough to span two calls


class Board(NamedTuple):
    """Its address and size, and the addresses of the C functions that threads wait with."""

    address: int
    lanes: int
    acquire: int
    release: int
    give_way: int


@kernel()
def lead(board: Board, entry: int, arguments: int, count: int, grain: int) -> None:
    """Have `entry(first, last, arguments)` cover `count`, in items of `grain`."""
    header, items = board.address, (count + grain - 1) // grain
    if atomic_swap(header + BUSY, 1):  # another caller has the workers
        call(entry, (0, count, arguments))
        return
    atomic_swap(header + ENTRY, entry)
    atomic_swap(header + ARGUMENTS, arguments)
    atomic_swap(header + COUNT, count)
    atomic_swap(header + GRAIN, grain)
    atomic_swap(header + UNDONE, items)
    used = min(board.lanes, items)
    for seat in range(used):
        first, end = items * seat // used, items * (seat + 1) // used
        atomic_swap(lane_of(board, seat) + END, end)
        atomic_swap(lane_of(board, seat) + UNCLAIMED, end - first)
    work(board, 0)
    while atomic_read(header + UNDONE):
        call(board.give_way, ())
    atomic_swap(header + BUSY, 0)


@kernel()
def serve(board: Board, seat: int) -> None:
    """A worker's whole life. If it falls asleep just as work comes, the others do its share."""
    lane = lane_of(board, seat)
    while True:
        work(board, seat)
        waited = 0
        while waited < PATIENCE and atomic_read(lane + UNCLAIMED) <= 0:
            call(board.give_way, ())
            waited += 1
        if waited == PATIENCE:
            atomic_swap(lane + ASLEEP, 1)
            call(board.acquire, (atomic_read(lane + LOCK), 1))


def work(board: Board, seat: int) -> None:
    wake_two(board)
    header = board.address
    for offset in range(board.lanes):
        lane = lane_of(board, (seat + offset) % board.lanes)
        while atomic_read(lane + UNCLAIMED) > 0:
            unclaimed = atomic_add(lane + UNCLAIMED, -1)
            if unclaimed > 0:
                grain = atomic_read(header + GRAIN)
                first = (atomic_read(lane + END) - unclaimed) * grain
                last = min(first + grain, atomic_read(header + COUNT))
                call(atomic_read(header + ENTRY), (first, last, atomic_read(header + ARGUMENTS)))
                atomic_add(header + UNDONE, -1)


def wake_two(board: Board) -> None:
    """Each of them wakes two more, so no thread pays for waking all."""
    woken = 0
    for seat in range(1, board.lanes):
        lane = lane_of(board, seat)
        needed = atomic_read(lane + ASLEEP) and atomic_read(lane + UNCLAIMED) > 0
        if needed and atomic_swap(lane + ASLEEP, 0):
            call(board.release, (atomic_read(lane + LOCK),))
            woken += 1
            if woken == 2:
                break


def lane_of(board: Board, seat: int) -> int:
    return board.address + (1 + seat) * LINE
