"""Runs the GPU kernels' own source on a CPU, one greenlet a thread.

It faults on what a GPU may let pass: an access outside an array or misaligned, a write to an input,
an access before the launch's turn, an index too wide for its type, a barrier that not all reach,
and a wait in a launch that is not cooperative.
"""

import random

from nbnorm.backends import Backend
from nbnorm.kernels.gpu import limits, passes
from nbnorm.kernels.gpu.policy import AUTOMATIC, Card
from nbnorm.kernels.gpu.variants import CLEAR_MAILBOX

from .machine import Machine
from .memory import Fault, Memory

__all__ = ["SMALL_CARD", "Fault", "Simulator"]

SMALL_CARD = Card(
    arch=90,
    multiprocessors=6,
    threads_per_sm=1024,
    blocks_per_sm=8,
    registers_per_sm=65536,
    shared_per_block=99 * 1024,
    l2_bytes=2**20,
    cooperative=True,
)


class Simulator(Backend):
    """The cuda back end, for host arrays. `launches` lists all that it has run."""

    name = "simulator"
    on_host = True

    def __init__(self, policy=AUTOMATIC, card=SMALL_CARD, seed=0):
        self.policy, self.card = policy, card
        self.launches = []
        self._random = random.Random(seed)

    def admit(self, outline):
        limits.admit(outline, self.policy)

    def forward(self, job):
        state = [job.running_mean, job.running_var, job.counter]
        self._read = [job.x, job.residual, job.weight, job.bias, *state]
        self._written = [job.y, job.statistics.array, *(state if job.training else [])]
        self._staged = len(job.place.temporaries)
        passes.forward(job, self, self.policy)

    def backward(self, job):
        self._read = [job.x, job.dy, job.statistics.array, job.reserve and job.reserve.bits]
        self._written = [job.dx, job.dresidual, job.dweight, job.dbias]
        self._staged = len(job.place.temporaries)
        passes.backward(job, self, self.policy)

    def engine(self, operands):
        """For `StepKernels`."""
        self._read = list(operands.arrays.values())
        self._written = [operands.arrays[operands.target]]
        self._staged = len(operands.place.temporaries)
        tensors = operands.tensors
        return passes.GpuPasses(operands.place, operands.layout, tensors, self, self.policy)

    def run(self, launches, place):
        scratch = place.temporaries[self._staged :]
        memory = Memory(self._read, self._written + scratch)
        for array in scratch:
            memory.poison(array.address, array.form.size)
        for launch in launches:
            Machine(launch, memory, self._random).run()
        self.launches += [launch for launch in launches if launch.variant != CLEAR_MAILBOX]
