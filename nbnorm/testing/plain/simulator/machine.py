"""Schedules a launch's threads: one block at a time, and each thread up to its next barrier."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from random import Random
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from ..findings import Fault, Line
from ..problem import KernelProblem, extents
from .memory import Moment, Watch

WARP = 32
BLOCK = -1  # in place of a warp's number


class Meeting(NamedTuple):
    """Threads that must all arrive before any goes on. As on a GPU, one that has ended counts."""

    warp: int  # or `BLOCK`
    lanes: int = 0  # a mask


class Arrival(NamedTuple):
    line: Line
    value: Any


@dataclass
class Block:
    number: int
    alive: dict[int, greenlet]
    barriers: int = 0
    meetings: dict[int, int] = field(default_factory=lambda: defaultdict(int))  # by warp
    waiting: dict[Meeting, dict[int, Arrival]] = field(default_factory=lambda: defaultdict(dict))
    shared: dict[Any, Any] = field(default_factory=dict)


class Machine:
    """Kernels hold on to its four indices, so they change in place."""

    def __init__(self, on_switch: Callable[[int], None]) -> None:
        self.threadIdx, self.blockIdx, self.blockDim, self.gridDim = (
            SimpleNamespace(x=0, y=0, z=0) for _ in range(4)
        )
        self._on_switch = on_switch
        self.thread, self.shared_bytes, self.watch = 0, 0, Watch(Moment(0, 0, 0, 0))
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
        arrivals[self.thread] = Arrival(Line(frame.f_code.co_filename, frame.f_lineno), value)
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
        meetings = block.meetings[thread // WARP]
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
                    block.meetings[meeting.warp] += 1
        if block.waiting and not ready:
            (one, first), (other, second), *_ = (min(a.items()) for a in block.waiting.values())
            detail = f"thread {one} waits here and thread {other} at {second.line}, for each other"
            raise Fault("hang", detail, first.line)
        return ready


def _require_one_barrier(arrivals: dict[int, Arrival]) -> None:
    one, first = min(arrivals.items())
    for other, second in arrivals.items():
        if second.line != first.line:
            detail = f"thread {one} waits at this one, and thread {other} at {second.line}"
            raise Fault("barrier", detail, first.line)


def _place(index: Any, number: int, size: Any) -> None:
    rest, index.x = divmod(number, size.x)
    index.z, index.y = divmod(rest, size.y)
