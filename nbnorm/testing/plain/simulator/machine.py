"""Schedules a launch's threads: one block at a time, and each thread up to its next barrier."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import prod
from random import Random
from traceback import walk_stack
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from ..findings import Fault, Line
from ..problem import KernelProblem, extents
from .memory import NO_MEETINGS, WARP, Moment, Watch

BLOCK = -1  # in place of a warp's number


class Meeting(NamedTuple):
    """Threads that must all arrive before any goes on. As on a GPU, one that has ended counts."""

    warp: int  # or `BLOCK`
    lanes: int = 0  # a mask


class Arrival(NamedTuple):
    frame: FrameType  # it stays where it is while its thread waits
    value: Any


@dataclass
class Block:
    number: int
    alive: dict[int, greenlet]
    barriers: int = 0
    meetings: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by thread: see `Moment`
    waiting: dict[Meeting, dict[int, Arrival]] = field(default_factory=lambda: defaultdict(dict))
    shared: dict[Any, Any] = field(default_factory=dict)


class Machine:
    """Kernels hold on to its four indices, so they change in place."""

    def __init__(self, on_switch: Callable[[int], None]) -> None:
        self.threadIdx, self.blockIdx, self.blockDim, self.gridDim = (
            SimpleNamespace(x=0, y=0, z=0) for _ in range(4)
        )
        self._on_switch = on_switch
        self.thread, self.shared_bytes, self.watch = 0, 0, Watch()
        self.switches = 0  # to a thread, so far
        self.block = Block(0, {})

    def run(self, call: Callable[[], Any], problem: KernelProblem, watch: Watch, seed: int) -> None:
        """The seed chooses the order of the blocks and of the threads."""
        grid, size = extents(problem.blocks), extents(problem.threads)
        self.gridDim.x, self.gridDim.y, self.gridDim.z = grid
        self.blockDim.x, self.blockDim.y, self.blockDim.z = size
        self.shared_bytes, self.watch, random = problem.shared_bytes, watch, Random(seed)
        self._scheduler = getcurrent()
        for number in random.sample(range(prod(grid)), prod(grid)):
            _place(self.blockIdx, number, self.gridDim)
            self.block = Block(number, {thread: greenlet(call) for thread in range(prod(size))})
            ready = list(self.block.alive)
            while ready:
                random.shuffle(ready)
                for thread in ready:
                    self._resume(thread)
                ready = self._released()

    def meet(self, meeting: Meeting, frame: FrameType, value: Any = None) -> dict[int, Arrival]:
        """Waits for the others. Returns what each thread has brought."""
        arrivals = self.block.waiting[meeting]
        arrivals[self.thread] = Arrival(frame, value)
        self._scheduler.switch()
        return arrivals

    def members(self, meeting: Meeting) -> list[int]:
        if meeting.warp == BLOCK:
            return list(self.block.alive)
        threads = (WARP * meeting.warp + lane for lane in range(WARP) if meeting.lanes >> lane & 1)
        return [thread for thread in threads if thread in self.block.alive]

    def _resume(self, thread: int) -> None:
        block, self.thread = self.block, thread
        _place(self.threadIdx, thread, self.blockDim)
        self._on_switch(thread)
        self.switches += 1
        meetings = block.meetings.get(thread, NO_MEETINGS)
        self.watch.now = Moment(block.number, thread, block.barriers, meetings)
        block.alive[thread].switch()
        if block.alive[thread].dead:
            del block.alive[thread]

    def _released(self) -> list[int]:
        """Every thread now waits or has ended. These may go on."""
        block, ready = self.block, list[int]()
        for meeting, arrivals in list(block.waiting.items()):
            if all(thread in arrivals for thread in self.members(meeting)):
                ready += block.waiting.pop(meeting)
                if meeting.warp == BLOCK:
                    _require_one_barrier(arrivals)
                    block.barriers += 1
                else:
                    block.meetings |= dict.fromkeys(arrivals, _after_meeting(block, arrivals))
        if block.waiting and not ready:
            (one, first), (other, second), *_ = (min(a.items()) for a in block.waiting.values())
            here, there = _parting(first.frame, second.frame)
            detail = f"thread {one} waits here and thread {other} at {there}, for each other"
            raise Fault("hang", detail, here)
        return ready


def _after_meeting(block: Block, threads: Iterable[int]) -> tuple[int, ...]:
    """Each now knows of all that any of them did or knew."""
    known = {block.meetings.get(thread, NO_MEETINGS) for thread in threads}
    counts = [max(lane) for lane in zip(*known, strict=True)]
    for thread in threads:
        counts[thread % WARP] += 1
    return tuple(counts)


def _require_one_barrier(arrivals: dict[int, Arrival]) -> None:
    """A device function is inlined, so each call of it has barriers of its own."""
    one = min(arrivals)
    path = _path(arrivals[one].frame)
    for other, arrival in arrivals.items():
        if _path(arrival.frame) != path:
            here, there = _parting(arrivals[one].frame, arrival.frame)
            detail = f"thread {one} reaches one from here, and thread {other} from {there}"
            raise Fault("barrier", detail, here)


def _path(frame: FrameType | None) -> list[int]:
    places = []
    while frame:
        places.append(frame.f_lasti)
        frame = frame.f_back
    return places


def _parting(first: FrameType, second: FrameType) -> tuple[Line, Line]:
    """The outermost lines at which two threads differ."""
    one, other = (
        [Line(each.f_code.co_filename, number) for each, number in walk_stack(frame)][::-1]
        for frame in (first, second)
    )
    return next(((a, b) for a, b in zip(one, other, strict=False) if a != b), (one[-1], other[-1]))


def _place(index: Any, number: int, size: Any) -> None:
    rest, index.x = divmod(number, size.x)
    index.z, index.y = divmod(rest, size.y)
