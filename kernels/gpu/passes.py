"""Batch norm as a list of launches: one where the data fits on the chip, else the four passes."""

from __future__ import annotations

from typing import Any

from ..arrays import Array
from ..forms import Layout
from ..passes import (
    Passes,
    Step,
    backward_fusion,
    forward_fusion,
    fused_by,
    gradients_of,
    queue_backward,
    queue_count,
    queue_forward,
    training_of,
)
from ..places import Place
from ..problem import Backward, Forward
from ..records import Coefficients, Fusion, Moments, Partials, Sums
from .geometry import COLUMN_THREADS, VECTOR_BYTES
from .launch import Launcher
from .packed import Launch
from .plan import plan_finish, plan_one_launch, plan_pass
from .policy import Policy, Shape
from .variants import CLEAR_MAILBOX, step_variant


def forward(job: Forward, launcher: Launcher, policy: Policy) -> None:
    passes = GpuPasses(job.place, job.layout, (job.x, job.y, job.residual), launcher, policy)
    tensors, fusion = (job.x.address, job.y.address), forward_fusion(job)
    if not (
        job.training and passes.one_launch("forward", Moments, tensors, fusion, training_of(job))
    ):
        queue_forward(passes, job, fusion)
    queue_count(passes, job.counter, job.momentum)
    passes.run()


def backward(job: Backward, launcher: Launcher, policy: Policy) -> None:
    passes = GpuPasses(
        job.place, job.layout, (job.x, job.dy, job.dx, job.dresidual), launcher, policy
    )
    tensors, fusion = (job.x.address, job.dy.address, job.dx.address), backward_fusion(job)
    if not (
        job.training and passes.one_launch("backward", Sums, tensors, fusion, gradients_of(job))
    ):
        queue_backward(passes, job, fusion)
    passes.run()


class GpuPasses(Passes):
    """For the given tensors, whose alignment decides the kernels."""

    def __init__(
        self,
        place: Place,
        layout: Layout,
        tensors: tuple[Array | None, ...],
        launcher: Launcher,
        policy: Policy,
    ) -> None:
        self._aligned = True
        for tensor in tensors:
            if tensor is not None and tensor.address % VECTOR_BYTES:
                self._aligned = False
        self._place, self._layout, self._dtype = place, layout, layout.working.dtype
        self._launcher, self._card, self._policy = launcher, launcher.card, policy
        self._launches: list[Launch] = []
        self.partials_dtype = self._dtype.real

    def one_launch(
        self, kernel: str, record: Any, tensors: tuple[int, ...], fusion: Fusion, job: Any
    ) -> bool:
        """Queue the kernel that does the whole job, if the shape has one."""
        sweep = plan_one_launch(kernel, self._shape(fusion), self._card, self._policy)
        if sweep is None:
            return False
        variant, grid, block, geometry, records, shared_bytes = sweep
        mailbox = self._cleared_mailbox(self._bytes(record, records)) if records else 0
        arguments = (*tensors, fusion, job, mailbox, geometry)
        self._launches.append(Launch(variant, grid, block, arguments, shared_bytes, records > 0))
        return True

    def finish(self, step: Step, partials: Partials, job: Any) -> int:
        grid, block = plan_finish(partials.parts, partials.channels)
        return self._step(step, grid, block, partials, partials.channels, job)

    def each_channel(self, step: Step, count: int, job: Any) -> int:
        grid = -(-count // COLUMN_THREADS), 1
        return self._step(step, grid, (min(count, COLUMN_THREADS), 1), count, count, job)

    def run(self) -> None:
        self._launcher.run(self._launches, self._place)

    def _cleared_mailbox(self, nbytes: int) -> int:
        address, words = self._place.scratch(nbytes), nbytes // 8
        grid = min(-(-words // (4 * COLUMN_THREADS)), self._card.multiprocessors), 1
        self._launches.append(Launch(CLEAR_MAILBOX, grid, (COLUMN_THREADS, 1), (address, words)))
        return address

    def _shape(self, fusion: Fusion) -> Shape:
        layout = self._layout
        sizes = layout.outer, layout.channels, layout.inner
        return Shape(*sizes, self._dtype, self._aligned, fused_by(fusion))

    def _reduce(self, kernel: str, record: Any, fusion: Fusion, *inputs: Any) -> Partials:
        records = plan_pass(kernel, self._shape(fusion), self._card, self._policy).records
        address, channels = self._place.scratch(self._bytes(record, records)), self._layout.channels
        partials = Partials(address, records // channels, channels)
        self._sweep(kernel, fusion, *inputs, partials)
        return partials

    def _sweep(self, kernel: str, fusion: Fusion, *arguments: Any) -> None:
        sweep = plan_pass(kernel, self._shape(fusion), self._card, self._policy)
        launch = Launch(sweep.variant, sweep.grid, sweep.block, (*arguments, sweep.geometry))
        self._launches.append(launch)

    def _step(
        self,
        step: Step,
        grid: tuple[int, int],
        block: tuple[int, int],
        over: Any,
        count: int,
        job: Any,
    ) -> int:
        coefficients = self._place.scratch(self._bytes(Coefficients, count))
        variant = step_variant(step, self._dtype)
        self._launches.append(Launch(variant, grid, block, (over, coefficients, job)))
        return coefficients

    def _bytes(self, record: Any, count: int) -> int:
        return count * len(record._fields) * self._dtype.real.itemsize
