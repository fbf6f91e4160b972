"""Schedules the threads of one launch, in a shuffled order."""

from collections import defaultdict
from itertools import product
from types import SimpleNamespace

import numpy as np
from greenlet import getcurrent, greenlet

from nbnorm.kernels.jit.specialize import Specializer

from .memory import Fault
from .twins import twins

WARP = 32


def _dim(pair):
    return SimpleNamespace(x=pair[0], y=pair[1])


def _indices(pair):
    return [_dim((x, y)) for y, x in product(range(pair[1]), range(pair[0]))]


class Meeting:
    """Threads that must all arrive before any goes on: a block or a warp."""

    def __init__(self, size):
        self.size, self.waiting, self.brought = size, [], {}


class Block:
    def __init__(self, index, size):
        self.index, self.barrier = index, Meeting(size)
        self.warps = defaultdict(lambda: Meeting(WARP))
        self.shared, self.ready, self.polling, self.alive = {}, [], [], size


class Machine:
    """Also stands for `numba.cuda` in the kernel."""

    def __init__(self, launch, memory, random):
        self.launch, self.memory, self._random = launch, memory, random
        self.gridDim, self.blockDim = _dim(launch.grid), _dim(launch.block)
        bindings = {**launch.variant.constants(), **twins(self), "cuda": self}
        self._kernel = Specializer(bindings, lambda function: function).copy(
            launch.variant.kernel.source
        )

    def run(self):
        (grid_x, grid_y), (block_x, block_y) = self.launch.grid, self.launch.block
        if not (0 < grid_x < 2**31 and 0 < grid_y < 2**16 and 0 < block_x * block_y <= 1024):
            raise Fault(f"no GPU launches {self.launch.grid} blocks of {self.launch.block}")
        self._scheduler = getcurrent()
        indices = _indices(self.launch.grid)
        self._random.shuffle(indices)
        # Only a cooperative launch promises that blocks are alive together.
        for together in [indices] if self.launch.cooperative else [[index] for index in indices]:
            self._run_blocks([self._start(index) for index in together])

    def syncthreads(self):
        self._meet(self.block.barrier)

    def exchange(self, value):
        """What each thread of the warp has brought, by lane; and this thread's lane."""
        warp, lane = divmod(self.thread.number, WARP)
        meeting = self.block.warps[warp]
        brought = meeting.brought
        brought[lane] = value
        self._meet(meeting)
        return brought, lane

    def pdl_wait(self):
        self.thread.unordered = self.memory.unordered = False

    def wait_for_partials(self):
        self.block.polling.append(self.thread)
        self._scheduler.switch()

    def announce_partials(self):
        for block in self._blocks:
            block.ready += block.polling
            block.polling = []

    def _meet(self, meeting):
        meeting.waiting.append(self.thread)
        if len(meeting.waiting) == meeting.size:
            self.block.ready += meeting.waiting
            meeting.waiting, meeting.brought = [], {}
        self._scheduler.switch()

    def _run_thread(self):
        with np.errstate(all="ignore"):
            self._kernel(*self.launch.arguments)

    def _start(self, index):
        indices = _indices(self.launch.block)
        block = Block(index, len(indices))
        for number, thread_index in enumerate(indices):
            thread = greenlet(self._run_thread)
            thread.number, thread.index = number, thread_index
            thread.unordered = True
            thread.copies = [[]]  # asynchronous ones in flight, by group; the last is open
            block.ready.append(thread)
        return block

    def _run_blocks(self, blocks):
        self._blocks = blocks
        while runnable := [block for block in blocks if block.ready]:
            block = self.block = self._random.choice(runnable)
            self.blockIdx, ready = block.index, block.ready
            for _ in range(self._random.choice([10, 100, 10000])):  # some blocks get far ahead
                if not ready:
                    break
                chosen = self._random.randrange(len(ready))
                ready[chosen], ready[-1] = ready[-1], ready[chosen]
                thread = self.thread = ready.pop()
                self.threadIdx, self.memory.unordered = thread.index, thread.unordered
                thread.switch()
                block.alive -= thread.dead
        if any(block.alive for block in blocks):
            raise Fault(f"{self.launch.variant.name} hangs")
